"""The scheduler's half of the filters."""

import pytest
from msgspec.structs import replace

from packhorse import JobSpec, Resources, Sweep, TaskSpec
from packhorse.model.api import JobChange, TaskChange
from packhorse.model.errors import InvalidRequest
from packhorse.scheduler import events
from tests.support.world import World

SUBMISSION, ACTIVATION = {"submission_filter": "/filter"}, {"activation_filter": "/filter"}


def answering(world, **by_job):
    """Job 1 gets the answer `j1`, and so on. Any other may go ahead."""
    world.filter = lambda question: by_job.get(f"j{question.job_id}", (0.01, 0))


def states(world, *jobs):
    return [world.job(job).state for job in jobs]


@pytest.mark.parametrize("kind", [SUBMISSION, ACTIVATION])
def test_a_slow_filter_delays_only_its_own_job_and_is_asked_again_after_a_restart(kind):
    world = World(**kind)
    answering(world, j1=(10, 0))
    slow, quick = world.submit("true"), world.submit("true")
    assert (world.launched(slow), world.job(quick).state) == ([], "Finished")
    assert "filter" in world.why(slow)
    world.kill_head()
    world.advance(20)
    world.start_head()
    world.advance(11)
    assert world.job(slow).state == "Finished"


def test_a_submission_filter_edits_or_refuses():
    world = World(**SUBMISSION)
    edit = JobSpec(name="edited"), [TaskSpec("exit 3", resources=Resources(2, 2))]
    answering(world, j1=(0, 1, edit), j2=(0, 2), j3=(0, None), j4=(0, 1, (JobSpec(), [])))
    jobs = [world.submit("true") for _ in range(4)]
    assert (world.job(1).spec.name, world.tasks(1)[0].spec.command, world.launches[0].order.cores) == (
        "edited",
        "exit 3",
        [0, 1],
    )
    assert all("submission filter refused" in world.job(job).error_message for job in jobs[1:])


@pytest.mark.parametrize("exit_code", [2, None])
def test_a_change_that_the_submission_filter_refuses_leaves_the_job_as_it_was(exit_code):
    world = World(cores=1, **SUBMISSION)
    job = world.submit("sleep 9", "true")
    before = world.job(job).spec, [task.spec for task in world.tasks(job)]
    answering(world, j1=(0.01, exit_code))
    for change in (
        (events.AddTask, job, TaskSpec("forbidden")),
        (events.ModifyTask, job, 2, TaskChange(spec={"command": "forbidden"})),
        (events.ModifyJob, job, JobChange(spec={"project": "forbidden"})),
    ):
        with pytest.raises(InvalidRequest, match="filter refused the change"):
            world.do(*change)
        assert "forbidden" in repr(world.filter_requests[-1].proposal)
    assert (world.job(job).spec, [task.spec for task in world.tasks(job)]) == before
    world.modify(job, progress=50, target_resources=1)
    world.advance(10)
    assert (world.job(job).state, len(world.filter_requests)) == ("Finished", 4)


def test_a_submission_filter_edits_a_late_task_and_its_job_but_no_other_task():
    def wrapping(**fields):
        def answer(question):
            tasks = [replace(task, command=f"nice {task.command}") for task in question.proposal.tasks]
            return 0.01, 1, (replace(question.proposal.spec, **fields), tasks)

        return answer

    world = World(**SUBMISSION)
    job = world.submit("sleep 9")
    world.modify(job, progress=50)
    world.filter = wrapping(project="lab")
    world.do(events.AddTask, job, TaskSpec("true"))
    assert world.do(events.ModifyJob, job, JobChange(spec={"project": "free"})).notes
    world.filter = wrapping(exclusive=True)
    with pytest.raises(InvalidRequest, match="IsExclusive cannot change"):
        world.do(events.AddTask, job, TaskSpec("true"))
    assert [task.spec.command for task in world.tasks(job)] == ["sleep 9", "nice true"]
    assert (world.job(job).spec.project, world.job(job).spec.progress) == ("lab", 50)


def test_an_answer_does_not_hold_for_a_job_that_has_changed_since():
    def at_most_two_tasks(question):
        return 1, 2 if len(question.proposal.tasks) > 2 else 0

    world = World(**SUBMISSION)
    job = world.submit("sleep 9")
    world.filter = at_most_two_tasks
    world.after(0.5, world.do, events.AddTask, job, TaskSpec("true"))
    with pytest.raises(InvalidRequest, match="refused"):
        world.do(events.AddTask, job, TaskSpec("true"))
    assert len(world.tasks(job)) == 2


@pytest.mark.parametrize("kind", [SUBMISSION, ACTIVATION])
def test_a_job_can_be_canceled_while_a_filter_runs(kind):
    world = World(**kind)
    answering(world, j1=(10, 0))
    world.cancel(job := world.submit("true"))
    world.advance(20)
    assert (world.job(job).state, world.launches) == ("Canceled", [])


@pytest.mark.parametrize(
    ("code", "state", "held", "others"),
    [(1, "Queued", 0, 0), (2, "Queued", 1, 1), (3, "Queued", 0, 2), (4, "Failed", 0, 2), (9, "Queued", 0, 2)],
)
def test_an_activation_filters_exit_codes(code, state, held, others):
    world = World(hold_duration=60, **ACTIVATION)
    answering(world, j1=(0.01, code))
    job = world.submit("true")
    later = [world.submit("sleep 30") for _ in range(2)]
    world.advance(21)
    assert (world.job(job).state, world.cores_of(job), states(world, *later).count("Running")) == (state, held, others)
    answering(world)
    world.advance(100)
    assert states(world, job, *later) == ["Failed" if code == 4 else "Finished", "Finished", "Finished"]


def test_growth_is_asked_about_with_the_count_of_new_units():
    world = World(**ACTIVATION)
    job = world.submit(TaskSpec("sleep 99", sweep=Sweep(1, 5)))
    answering(world, j1=(0.01, 1))
    world.add_node("n2", 8)
    world.advance(1)
    assert (world.cores_of(job), [each.arguments[2:] for each in world.filter_requests]) == (
        2,
        [("false", "2"), ("false", "3")],
    )
    answering(world)
    world.advance(6)
    assert world.cores_of(job) == 5
