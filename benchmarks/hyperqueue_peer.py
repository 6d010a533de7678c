"""HyperQueue, through its Python package and without a journal. It needs `pip install hyperqueue`, `unshare` and `ip`.

Its server listens on every interface, so it runs in a network namespace of its own, together with this file as its
client. That reads a line for each piece of work, and answers with the seconds that the work took.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from run import SLOTS, TRUE, seconds

_ISOLATED = "unshare", "--map-root-user", "--net", "--uts", "sh", "-c"
_SET_UP = 'ip link set lo up && hostname localhost && exec "$@"', "-"


@contextmanager
def private_hyperqueue() -> Iterator[Callable[[int, int], float]]:
    """Gives the seconds that so many jobs of so many tasks each take, from the first submit to the last result."""
    words = [*_ISOLATED, *_SET_UP, sys.executable, __file__]
    quiet = os.environ | {"RUST_LOG": "error"}
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=quiet, text=True) as peer:

        def run(jobs: int, tasks: int) -> float:
            print(jobs, tasks, file=peer.stdin, flush=True)
            return float(peer.stdout.readline() or sys.exit("HyperQueue has stopped."))

        run(1, 1)  # Its worker is up once that has run.
        yield run


def serve() -> None:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    def job_of(tasks: int) -> Job:
        job = Job()
        for index in range(tasks):
            job.program([TRUE, str(index)] if tasks > 1 else [TRUE], stdout=None, stderr=None)
        return job

    def insist(jobs: dict[int, dict[str, int]]) -> None:
        if not all(job["completed"] for job in jobs.values()):
            raise BlockingIOError

    def run(jobs: int, tasks: int) -> None:
        """The package's own wait looks only once a second, which would count against HyperQueue."""
        ids = [client.submit(job_of(tasks)).id for _ in range(jobs)]
        while True:
            with suppress(BlockingIOError):
                assert not client.connection.wait_for_jobs(ids, insist), "a task failed"
                return
            time.sleep(0.05 if jobs * tasks > 1 else 0.0005)

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Its server prints a table.
    with tempfile.TemporaryDirectory() as folder, LocalCluster(folder, WorkerConfig(cores=SLOTS)) as cluster:
        client = cluster.client()
        for line in sys.stdin:
            print(seconds(partial(run, *map(int, line.split()))), file=answers, flush=True)


if __name__ == "__main__":
    serve()
