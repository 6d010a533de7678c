"""What `sacct`'s questions cost the head as its history grows, and what a quota costs the scheduler.

Usage: accounts.py [--old 10000 1000000]
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from sqlalchemy import Connection, Table, insert, literal, select

sys.path.insert(0, str(Path(__file__).parents[1]))

from packhorse.model import api
from packhorse.model.api.accounts import AccountRequest, AccountSearch
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.values import Sweep
from packhorse.store import schema
from packhorse.store.history import accounts
from tests.support import world as simulation
from tests.support.world import World

RECENT = 100
OLD_IDS = 10**6
"""The copies have ids from here on, and the times of the old job."""


def copy_first_job(connection: Connection, count: int) -> None:
    numbers = select(literal(0).label("n")).cte(recursive=True)
    numbers = numbers.union_all(select(numbers.c.n + 1).where(numbers.c.n + 1 < count))

    def copy(table: Table, key: str) -> None:
        names = [name for name in table.columns.keys() if name != "sequence"]  # noqa: SIM118
        values = [numbers.c.n + OLD_IDS if name == key else table.c[name] for name in names]
        rows = select(*values).select_from(table.join(numbers, literal(True))).where(table.c[key] == 1)
        connection.execute(insert(table).from_select(names, rows))

    for table, key in ((schema.jobs, "id"), (schema.tasks, "job_id"), (schema.subtasks, "job_id")):
        copy(table, key)


def query_milliseconds(old: int) -> dict[str, float]:
    world = World(heartbeat_interval=1800)
    world.submit("true")
    world.advance(86_400)
    recent = [world.submit("true") for _ in range(RECENT)]
    world.read(copy_first_job, old)
    now = world.now + world.wall_offset

    def ask(search: AccountSearch, expected: int) -> float:
        began = time.process_time()
        ids = world.read(accounts.search, search, api.JobFilter(), None)
        found = world.read(accounts.accounts, AccountRequest(ids=ids), api.JobFilter(), None, now)
        assert len(found) == expected
        return 1000 * (time.process_time() - began)

    searches = {
        "one id": (AccountSearch(ids=recent[:1]), 1),
        "one old id": (AccountSearch(ids=[OLD_IDS + old // 2]), 1),
        f"the last hour ({RECENT} jobs)": (AccountSearch(since=now - 3600, users=(simulation.USER,)), RECENT),
    }
    return {name: statistics.median(ask(*search) for _ in range(21)) for name, search in searches.items()}


def scheduling_seconds(*, capped: bool) -> float:
    """300 jobs and a sweep of 3,000 runs, under caps that they never reach."""
    world = World(nodes=4, cores=4)
    if capped:
        world.set_quota("user:*", cores=99, jobs=99, core_hours=10**6)
    began = time.process_time()
    for _ in range(300):
        world.submit("true")
    job = world.submit(TaskSpec("sleep 1", sweep=Sweep(1, 3000)))
    world.advance(200)
    assert world.job(job).state == "Finished"
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old", type=int, nargs=2, default=[10_000, 1_000_000], help="The two sizes of the history.")
    few, many = parser.parse_args().old
    simulation.CheckedScheduler = simulation.Scheduler
    small, large = query_milliseconds(few), query_milliseconds(many)
    for name, cost in small.items():
        print(f"{name}: {cost:.2f} ms of CPU with {few:,} old jobs, {large[name]:.2f} ms with {many:,}")
    rounds = [(scheduling_seconds(capped=False), scheduling_seconds(capped=True)) for _ in range(3)]
    free, capped = (min(times) for times in zip(*rounds, strict=True))
    print(f"Scheduling under a quota takes {capped / free:.2f} times the CPU that it takes with none")


if __name__ == "__main__":
    main()
