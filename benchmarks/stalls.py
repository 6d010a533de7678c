"""Measures how long the dearest requests that the limits allow keep the head from everything else.

While each is made, another client makes a small change, again and again. The figure is
its longest wait. Usage: stalls.py [NAME...]
"""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from run import TRUE, print_heading, report, throw_away_cluster

from packhorse import JobSpec, Sweep, TaskSpec
from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.model import api
from packhorse.model.api.job_batches import MAX_BATCH_JOBS, NewJobs
from packhorse.model.arrays import MAX_ELEMENTS, IndexRange
from packhorse.model.spec.states import Condition
from packhorse.model.spec.values import MAX_LISTED, MAX_SUBTASKS, MAX_TASKS_PER_JOB
from packhorse.scheduler.handlers.job_controls import MAX_PASSED

TARGET_SECONDS = 0.5
TASK, HELD = TaskSpec([TRUE]), api.NewJob(tasks=[TaskSpec([TRUE])], hold=True)
Watch = Callable[[str, Callable[[], object]], None]


def connect() -> Client:
    return Client(LocalEndpoint(Home()))


def probe(pipe: Connection) -> None:
    """Answers each message with the longest wait since the last. It is a process, so our own work does not delay it."""
    client, longest = connect(), 0.0
    while True:
        began = time.perf_counter()
        client.set_variables({"PROBE": str(began)})
        longest = max(longest, time.perf_counter() - began)
        if pipe.poll(0.005):
            pipe.recv()
            pipe.send(longest)
            longest = 0


@contextmanager
def watching() -> Iterator[Watch]:
    ours, theirs = multiprocessing.Pipe()
    prober = multiprocessing.Process(target=probe, args=[theirs], daemon=True)
    prober.start()

    def longest_wait() -> float:
        ours.send(None)
        return ours.recv()

    def watch(title: str, request: Callable[[], object]) -> None:
        longest_wait()
        request()
        time.sleep(0.1)  # Placement may go on after the reply.
        report(title, "", "", longest_wait(), "<=", TARGET_SECONDS, " s")

    try:
        yield watch
    finally:
        prober.kill()


def life_of(client: Client, watch: Watch, title: str, job: api.NewJob) -> None:
    """The job is held, so that only the requests themselves are measured."""
    receipts = []
    watch(f"{title}: submit", lambda: receipts.append(client.create_job(job)))
    job_id = receipts[0].array_id or receipts[0].job_id
    elements = [(receipts[0].job_id, job_id)]

    def post(verb: str, body: api.Request) -> Callable[[], object]:
        return lambda: client.change("POST", f"/jobs/{job_id}/{verb}", body)

    watch("  modify", lambda: client.modify_job(job_id, api.JobChange(spec={"runtime": 99}, elements=elements)))
    watch("  cancel", post("cancel", api.JobStop(elements=elements)))
    watch("  requeue", post("requeue", api.JobRequeue(hold=True, elements=elements)))
    watch("  cancel only that id", post("cancel", api.JobStop()))
    if job.array:
        client.stop_job(job_id - 1, "cancel", api.JobStop(elements=elements))
    watch("  purge", lambda: client.purge(0))


def arrays(client: Client, watch: Watch) -> None:
    whole = api.Array(indices=[IndexRange(1, MAX_ELEMENTS)])
    life_of(client, watch, "Array of 1,000,000", api.NewJob(tasks=[TASK], hold=True, array=whole))
    scattered = api.Array(indices=[IndexRange(200 * part, 200 * part + 99) for part in range(MAX_LISTED)])
    life_of(client, watch, "10,000 ranges of 100 tasks", api.NewJob(tasks=[TASK] * 100, hold=True, array=scattered))


def sweeps(client: Client, watch: Watch) -> None:
    task = TaskSpec([TRUE, "{}"], sweep=Sweep(1, MAX_SUBTASKS), inputs=[f"{each:050}" for each in range(MAX_SUBTASKS)])
    life_of(client, watch, "1,000,000 inputs, 53 MB", api.NewJob(tasks=[task], hold=True))


def tasks(client: Client, watch: Watch) -> None:
    for count in (MAX_TASKS_PER_JOB // 10, MAX_TASKS_PER_JOB):
        life_of(client, watch, f"{count:,} tasks", api.NewJob(tasks=[TASK] * count, hold=True))


def submit_many(client: Client, job: api.NewJob, count: int) -> list[int]:
    batches = (NewJobs(jobs=[job] * MAX_BATCH_JOBS) for _ in range(count // MAX_BATCH_JOBS))
    return [job_id for batch in batches for job_id in client.change("POST", "/jobs/batch", batch).job_ids]


def dependencies(client: Client, watch: Watch) -> None:
    parents: list[int] = []
    watch("The largest lists of jobs: submit", lambda: parents.extend(submit_many(client, HELD, MAX_LISTED)))
    spec = JobSpec(parent_jobs=tuple(parents))
    watch("A job with 10,000 parents: submit", lambda: client.create_job(api.NewJob(spec=spec, tasks=[TASK])))
    spec = JobSpec(parent_jobs=(parents[0],), parent_conditions={parents[0]: Condition.ENDED})
    submit_many(client, api.NewJob(spec=spec, tasks=[TASK], hold=True), MAX_LISTED)
    watch("A job with 10,000 children: cancel", lambda: client.stop_job(parents[0], "cancel", api.JobStop()))


def long_queue(client: Client, watch: Watch) -> None:
    client.take_offline(client.nodes()[0].name, api.NodeOutage())
    last = submit_many(client, api.NewJob(tasks=[TASK]), 100_000)[MAX_PASSED]
    watch("100,000 queued: set a parameter", lambda: client.set_parameters({"FairShare": "true"}))
    watch(f"  move a job past {MAX_PASSED:,}", lambda: client.act_on_job(last, "top"))
    watch("  bring a node online", lambda: client.bring_online(client.nodes()[0].name))


CASES = {each.__name__: each for each in (arrays, sweeps, tasks, dependencies, long_queue)}

if __name__ == "__main__":
    print_heading()
    for name in sys.argv[1:] or CASES:
        with throw_away_cluster(), watching() as watcher:
            CASES[name](connect(), watcher)
