"""Why jobs wait and end, and why nodes are drained, is told by codes."""

from datetime import UTC, datetime

from packhorse.head.auth.permissions import redacted
from packhorse.model import api, wording
from packhorse.model.protocol.messages import Outcome
from packhorse.model.reasons import DrainSource, EndCause, PendingCode, Shortage
from packhorse.model.spec.settings import Settings
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.values import Resources, Sweep
from packhorse.scheduler import core, events
from packhorse.scheduler.cluster import Alarm
from packhorse.scheduler.handlers import node_admin
from packhorse.scheduler.resources import limits
from packhorse.slurm.jobs import Job
from packhorse.store import queries
from packhorse.store.history import summaries
from tests.support.world import World


def in_squeue(info):
    job = Job(info, None)
    return job.state, job.reason


def test_another_user_does_not_see_what_was_piped_to_a_job():
    world = World()
    (task,) = world.tasks(world.submit(TaskSpec("true", input_data=b"sesame")))
    assert (task.spec.input_data, redacted(task).spec.input_data) == (b"sesame", b"")


def test_another_user_sees_a_timed_out_job_as_timeout():
    world = World()
    late, canceled = world.submit("sleep 100", runtime=5), world.submit("sleep 100")
    world.cancel(canceled, message="Its run time was used up.")
    world.advance(60)
    seen = redacted(world.job(late))
    assert (seen.error_message, in_squeue(seen)) == ("", ("TIMEOUT", "TimeLimit"))
    assert in_squeue(redacted(world.job(canceled))) == ("CANCELLED", "None")


def test_each_way_to_end_has_its_cause_and_a_requeue_clears_it():
    world = World(cores=8)
    jobs = [
        world.submit("true"),
        world.submit("exit 3"),
        world.submit("sleep 100", runtime=5),
        world.submit(TaskSpec("sleep 100", runtime=5)),
        canceled := world.submit("sleep 100"),
        world.submit(TaskSpec("true", gpus=99)),
    ]
    world.cancel(canceled)
    world.advance(60)
    assert [(world.job(job).end_cause, world.subtasks(job)[0].end_cause) for job in jobs] == [
        (None, None),
        (EndCause.TASK_FAILURE, EndCause.EXIT_CODE),
        (EndCause.TIME_LIMIT, EndCause.TIME_LIMIT),
        (EndCause.TASK_FAILURE, EndCause.TIME_LIMIT),
        (EndCause.REQUEST, EndCause.REQUEST),
        (EndCause.REFUSAL, None),
    ]
    world.do(events.RequeueJob, canceled)
    assert world.job(canceled).end_cause is None


def test_a_run_whose_node_is_lost_while_it_is_being_canceled_is_known_to_lack_its_output():
    world = World()
    job = world.submit("sleep 10000")
    world.nodes["n1"].kill_manager()
    world.cancel(job)
    world.advance(2000)
    (run,) = world.read(queries.results, job, api.ResultFilter(with_output=True))
    assert run.is_lost and run.error_message.endswith("On n1: The node became unreachable.")
    assert (world.job(job).state, world.job(job).end_cause) == ("Canceled", EndCause.REQUEST)


def test_a_run_that_was_killed_for_memory_has_a_cause_of_its_own():
    world = World()
    job = world.submit("sleep 100")
    (runner,) = world.nodes["n1"].runners.values()
    runner.interrupt(runner.launch, Outcome.OUT_OF_MEMORY, 0)
    world.advance(1)
    (run,) = redacted(world.subtasks(job))
    assert (run.state, run.end_cause) == ("Failed", EndCause.OUT_OF_MEMORY)


def test_runs_that_fail_alike_on_different_nodes_are_one_failure():
    world = World(2, cores=1)
    job = world.submit(TaskSpec("sleep 1; exit 3", sweep=Sweep(1, 2)))
    world.advance(5)
    (cause,) = world.read(summaries.failures, job).causes
    assert (cause.message, cause.nodes) == ("Exit code 3.", {"n1": 1, "n2": 1})


def test_a_health_check_leaves_a_drain_that_only_sounds_like_its_own():
    world = World(2, health_check=("exit 1",), health_check_interval=10)
    own = world.query(node_admin.describe, "n2").reason
    world.ask(events.TakeOffline("n2", api.NodeOutage(reason=f"{own} I am looking into it.")))
    world.kill_head()
    world.start_head()
    assert [node.drained_by for node in world.query(node_admin.describe_all)] == ["HealthCheck", "Request"]
    world.scheduler.cluster.settings = Settings(health_check=("true",))
    world.advance(30)
    assert [node.drained_by for node in world.query(node_admin.describe_all)] == [None, DrainSource.REQUEST]


def test_other_users_see_that_a_script_failed_but_not_what_it_printed():
    world = World(epilog=("exit 1",))
    job = world.submit("true")
    world.advance(5)
    (entry,) = (entry for entry in world.read(queries.history, job, api.Page()) if entry.output)
    assert entry.text.endswith("exit code 1. Last output: last words")
    assert (redacted(entry).text[-12:], redacted(entry).output) == ("exit code 1.", "")


def test_each_way_to_wait_has_its_code():
    world = World(cores=2, licenses={"solver": 1})
    running, failed = world.submit("sleep 100", licenses=("solver:1",)), world.submit("exit 1")
    tomorrow = datetime.fromtimestamp(world.wall_offset + 86_400, UTC)
    expected = {
        running: None,
        world.submit("true", submit=False): None,
        world.submit("true", licenses=("solver:1",)): PendingCode.LICENSES,
        world.submit("true", hold_until=tomorrow): PendingCode.BEGIN_TIME,
        (child := world.submit("true", parent_jobs=(running, failed))): PendingCode.DEPENDENCY,
        world.submit(run_until_canceled=True): PendingCode.NO_TASKS,
        world.submit("true"): PendingCode.RESOURCES,
    }
    found = {job: world.scheduler.pending_reason(job) for job in expected}
    assert {job: reason and reason.code for job, reason in found.items()} == expected
    assert [(parent.id, parent.ended) for parent in found[child].parents] == [(running, False), (failed, True)]
    assert wording.describe(found[child]) == world.why(child)


def test_a_job_waits_for_a_free_licence_that_an_earlier_job_has_reserved():
    world = World(cores=8, licenses={"solver": 2})
    world.submit("sleep 100", licenses=("solver:1",))
    world.submit("true", licenses=("solver:2",))
    for job in [world.submit("true", licenses=("solver:1",)) for _ in range(2)]:
        assert world.scheduler.pending_reason(job).shortages == (Shortage("solver", 1, 2, 1, 2),)


def test_asking_why_a_job_waits_changes_nothing():
    world = World(cores=2, fair_share=True)
    world.submit("sleep 100")
    wide = world.submit("true", resources=Resources(2, 2))
    cluster = world.scheduler.cluster
    before = set(cluster.passes.known_backfill), repr(cluster.shares), cluster.passes.count
    world.advance(1)
    assert "It needs 2 cores" in world.why(wide)
    assert before[0] and (cluster.passes.known_backfill, repr(cluster.shares), cluster.passes.count) == before


class OneJobEach:
    serves_in_order = False

    def queue_key(self, cluster, job):
        return job.owner

    def charge(self, cluster, job, units, new_runs):
        return {("jobs", job.owner): 1}

    def headroom(self, cluster, job, reserved):
        return 0 if cluster.charges["jobs", job.owner] and not job.allocations else 1000

    def reason(self, cluster, job, units, reserved):
        return None if self.headroom(cluster, job, reserved) else "one job each"

    def refusal(self, cluster, job, ask):
        return None


def test_another_limit_is_one_class_and_blocks_nobody_behind_it(monkeypatch):
    monkeypatch.setattr(limits, "_LIMITS", (*limits._LIMITS, OneJobEach()))
    world = World(cores=4)
    jobs = [world.submit("sleep 10", user=user) for user in ("ann", "ann", "bob")]
    world.kill_head()
    world.start_head()
    world.advance(5)
    assert [world.job(job).state for job in jobs] == ["Running", "Queued", "Running"]
    assert world.scheduler.pending_reason(jobs[1]) == "one job each"
    world.advance(20)
    assert world.job(jobs[1]).state == "Finished"


def test_every_alarm_has_a_handler():
    assert core._ALARMS.keys() == set(Alarm)
