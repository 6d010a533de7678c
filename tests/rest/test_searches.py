"""The work that the database does for one page, counted in its own steps rather than in seconds."""

import pytest
from sqlalchemy import insert, select

from packhorse import InvalidRequest, Sweep, TaskSpec, TaskState, TaskType
from packhorse.model.api.searches import JobSearch, TaskSearch
from packhorse.store import schema
from packhorse.store.history import searches
from tests.support import postgres
from tests.support.world import World

MOST_STEPS = 20_000

pytestmark = pytest.mark.usefixtures("each_database")


def with_steps(world, search, *arguments):
    if postgres.is_chosen():
        return world.read(search, *arguments), 0  # Only SQLite counts its steps.

    def counted(connection):
        thousands, driver = [], connection.connection.driver_connection
        driver.set_progress_handler(lambda: thousands.append(1), 1000)
        found = search(connection, *arguments)
        driver.set_progress_handler(None, 0)
        return found, 1000 * len(thousands)

    return world.read(counted)


@pytest.mark.parametrize(
    ("wanted", "first"),
    [
        ({"count": True}, (1, 1)),
        ({"descending": True}, (2, 1_000_000)),
        ({"offset": 1_900_000, "count": True}, (2, 900_001)),
        ({"last_task": 1, "last_subtask": 1_000_000}, (2, 1)),
        ({"last_task": 1, "last_subtask": 700_000, "state": [TaskState.QUEUED]}, (1, 700_001)),
    ],
)
def test_a_page_of_millions_of_subtasks_visits_only_its_own(wanted, first):
    world = World()
    job = world.submit(*[TaskSpec("sleep 9", sweep=Sweep(1, 1_000_000))] * 2)
    found, steps = with_steps(world, searches.tasks, job, TaskSearch(expand=True, limit=10, **wanted))
    assert (found.rows[0].task_id, found.rows[0].subtask.subtask_id, len(found.rows), found.more) == (*first, 10, True)
    assert found.total == (2_000_000 if "count" in wanted else None)
    assert steps < MOST_STEPS


def test_a_page_of_many_tasks_visits_only_its_own():
    world = World()
    job = world.submit(*[TaskSpec("true")] * 3000, submit=False)
    found, steps = with_steps(world, searches.tasks, job, TaskSearch(expand=True, last_task=100, limit=10))
    assert ([row.task_id for row in found.rows], found.more) == (list(range(101, 111)), True)
    assert steps < MOST_STEPS


def test_a_page_of_a_long_history_visits_only_its_own():
    def lengthen(connection):
        row = connection.execute(select(schema.jobs)).one()._asdict()
        connection.execute(insert(schema.jobs), [row | {"id": number} for number in range(2, 10_001)])

    world = World()
    world.submit(TaskSpec("true"), submit=False)
    world.read(lengthen)
    found, steps = with_steps(world, searches.jobs, JobSearch(descending=True, before=9000, limit=10), None)
    assert [row.job.id for row in found.rows] == list(range(8999, 8989, -1))
    assert steps < MOST_STEPS


def test_a_service_lists_the_instances_that_it_has():
    world = World()
    job = world.submit(TaskSpec("sleep 9", type=TaskType.SERVICE))
    world.advance(1)
    found = world.read(searches.tasks, job, TaskSearch(expand=True, count=True))
    assert [row.subtask.state for row in found.rows] == [TaskState.RUNNING] * found.total == [TaskState.RUNNING] * 2


@pytest.mark.parametrize("key", ["env", "env.SECRET", "error_message", "name.'"])
def test_no_order_tells_of_a_secret(key):
    with pytest.raises(InvalidRequest, match="sorted"):
        World().read(searches.jobs, JobSearch(sort=key), None)
