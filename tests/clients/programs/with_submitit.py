"""Calls, a map, a call on two nodes, three ways to end badly, and two checkpoints, all at once."""

import json
import os
import signal
import time
from pathlib import Path

import submitit


class Resumable(submitit.helpers.Checkpointable):
    """It waits to be interrupted, and returns when it has been started again with what it knew."""

    def __init__(self):
        self.starts = 0

    def __call__(self, name):
        self.starts += 1
        if self.starts == 1:
            wait(name)
        return self.starts, os.environ["SLURM_RESTART_COUNT"]


def wait(name):
    Path(name).touch()
    time.sleep(600)


def place():
    found = submitit.JobEnvironment()
    return found.global_rank, found.local_rank, found.node, found.num_tasks, found.hostnames


def executor(**parameters):
    made = submitit.AutoExecutor(folder="logs")
    made.update_parameters(**parameters)
    return made


def when_begun(name):
    while not Path(name).exists():
        time.sleep(0.1)


def ending(job):
    while not job.done(force_check=True) or job.get_info(mode="force")["State"] in ("RUNNING", "COMPLETING"):
        time.sleep(0.5)
    return job.state


timed_out = executor(timeout_min=1, slurm_signal_delay_s=40).submit(Resumable(), "timed-out")
preempted = executor().submit(Resumable(), "preempted")
canceled = executor().submit(wait, "canceled")
killed = executor().submit(lambda: os.kill(os.getpid(), signal.SIGKILL))
raised = executor().submit(divmod, 1, 0)
gpus = executor(gpus_per_node=2, mem_gb=1).submit(os.getenv, "SLURM_GPUS_ON_NODE")
mapped = executor(slurm_array_parallelism=2).map_array(pow, [1, 2, 3], [2, 2, 2])
spread = executor(nodes=2, tasks_per_node=2).submit(place)
when_begun("preempted")
preempted._interrupt(timeout=False)  # Its own way to rehearse a preemption.
when_begun("canceled")
canceled.cancel()
report = {
    "mapped": [job.result() for job in mapped],
    "spread": spread.results(),
    "gpus": gpus.result(),
    "raised": str(raised.exception()),
    "resumed": [preempted.result(), timed_out.result()],
    "states": [ending(job) for job in (mapped[0], preempted, timed_out, raised, killed, canceled)],
}
Path("report.json").write_text(json.dumps(report))
