import json
import time
from datetime import timedelta
from pathlib import Path

from simple_slurm import Slurm

slurm = Slurm(job_name="a,b", time=timedelta(minutes=2), cpus_per_task=2, gres=["gpu:1"], ignore_pbs=True)
job = slurm.sbatch("srun sh -c 'trap \"touch told; exit\" TERM; touch began; sleep 600 & wait'")
while not Path("began").exists():
    time.sleep(0.1)
slurm.squeue.update_squeue()
row = slurm.squeue.jobs[job]
slurm.scancel.signal_job(job)
while not Path("told").exists():
    time.sleep(0.1)

array = Slurm(array=range(3, 5), output=f"element-{Slurm.JOB_ARRAY_ID}", wait=True)
array.sbatch("echo", Slurm.SLURM_ARRAY_TASK_ID)
slurm.scancel.cancel_job(Slurm(job_name="canceled").sbatch("sleep 600"))
try:
    status = Slurm(ntasks=2).srun("sh -c 'exit 3'")
except Exception as error:
    status = error.returncode
Path("report.json").write_text(json.dumps({"row": row, "status": status}))
