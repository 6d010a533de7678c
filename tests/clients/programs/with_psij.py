import json
from datetime import timedelta
from pathlib import Path

from psij import Job, JobAttributes, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.slurm import SlurmExecutorConfig


def submit(name, line, **more):
    job = Job(JobSpec(name=name, executable="/bin/sh", arguments=["-c", line], stdout_path=Path(name), **more))
    executor.submit(job)
    return job


def outcome(job):
    status, output = job.wait(), job.spec.stdout_path
    return str(status.state), status.exit_code, sorted(output.read_text().split()) if output.exists() else []


config = SlurmExecutorConfig(queue_polling_interval=1, initial_queue_polling_delay=1)
executor = JobExecutor.get_instance("slurm", config=config)
four = ResourceSpecV1(node_count=2, processes_per_node=2, memory=2**29)
jobs = [
    submit("bare", "echo ${ONLY_HERE:-unset}", inherit_environment=False),
    submit("fails", "exit 3", attributes=JobAttributes(duration=timedelta(minutes=2), account="lab")),
    submit("spread", "echo $SLURMD_NODENAME", launcher="srun", resources=four),
    submit("gpus", "echo $SLURM_GPUS_ON_NODE", resources=ResourceSpecV1(process_count=1, gpu_cores_per_process=2)),
    submit("killed", "scancel $SLURM_JOB_ID; sleep 600"),
    canceled := submit("canceled", "sleep 600"),
]
canceled.wait(target_states=[JobState.ACTIVE])
canceled.cancel()
Path("report.json").write_text(json.dumps({job.spec.name: outcome(job) for job in jobs}))
