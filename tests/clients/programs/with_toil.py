"""A job has a child, whose first attempt is killed together with its Slurm job."""

import json
import os
import subprocess
import time
from pathlib import Path

from toil.common import Toil
from toil.job import Job

SIZE = {"memory": "1G", "disk": "10M"}


def parent(job, folder):
    return job.addChildFn(child, folder, cores=2, **SIZE).rv()


def child(folder):
    if not (first := Path(folder, "first")).exists():
        first.write_text(os.environ["SLURM_JOB_ID"])
        subprocess.run(["scancel", os.environ["SLURM_JOB_ID"]], check=True)
        time.sleep(600)
    return {"cores": os.environ["SLURM_CPUS_PER_TASK"], "job": os.environ["SLURM_JOB_ID"]}


if __name__ == "__main__":
    with Toil(Job.Runner.getDefaultArgumentParser().parse_args()) as toil:
        Path("report.json").write_text(json.dumps(toil.start(Job.wrapJobFn(parent, os.getcwd(), cores=1, **SIZE))))
