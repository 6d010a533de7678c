"""Where the policies meet one another, GPUs, filters and restarts."""

from packhorse import JobSpec, Resources, Sweep, TaskSpec, TaskType, Unit
from packhorse.model import api
from packhorse.model.spec.desktops import Desktop, Seat
from packhorse.model.spec.states import Mode, TaskState
from packhorse.scheduler import events
from tests.support.work import IMMEDIATE, sweep, wide
from tests.support.world import World


def stopped(world, job):
    return sum(run.end_time is not None for run in world.launched(job))


def began(world, job):
    return world.launched(job)[0].time if world.launched(job) else float("inf")


def restart_with_late(world, name, seconds=1):
    world.kill_head()
    world.nodes[name].cut_off = True
    world.start_head()
    world.advance(seconds)
    world.nodes[name].cut_off = False
    world.nodes[name].dial()
    world.advance(1)


def test_a_job_that_the_filter_refuses_does_not_preempt_in_circles():
    world = World(cores=1, activation_filter="/f", **IMMEDIATE)
    world.filter = lambda question: (0.01, 9 if question.job_id == 2 else 0)
    low = wide(world, 1, 1000)
    high = wide(world, 1, priority=3000)
    world.advance(60)
    assert world.job(low).state != "Failed", (len(world.launched(low)), world.launched(high))


def test_refused_growth_does_not_preempt_in_circles():
    world = World(cores=2, activation_filter="/f", **IMMEDIATE)
    low = wide(world, 1, 1000)
    high = sweep(world, 1000, priority=3000, submit=False)
    answers = iter([0])
    world.filter = lambda question: (0.01, next(answers, 1) if question.job_id == high else 0)
    world.do(events.SubmitJob, high)
    world.advance(60)
    assert world.job(low).state != "Failed", len(world.launched(low))


def test_a_gpu_sweep_stops_no_more_runs_than_there_are_gpus():
    world = World(0, **IMMEDIATE)
    world.add_node("g1", 8, gpus=1)
    low = sweep(world, 1000)
    world.submit(TaskSpec("sleep 99", sweep=Sweep(1, 99), gpus=1), priority=3000)
    world.advance(5)
    assert stopped(world, low) == 1


def test_a_licensed_sweep_stops_no_more_runs_than_there_are_licences():
    world = World(cores=8, licenses={"solver": 2}, **IMMEDIATE)
    low = sweep(world, 1000)
    sweep(world, 99, priority=3000, licenses=("solver:*",))
    world.advance(5)
    assert stopped(world, low) == 2


def test_a_restart_does_not_let_later_jobs_pass_a_wide_one():
    world = World(2, cores=2)
    wide(world, 1, 100, runtime=100)
    big = wide(world, 4)
    wide(world, 1, 5000)
    restart_with_late(world, "n2")
    world.advance(200)
    assert began(world, big) < 120


def test_a_restart_does_not_fail_a_task_that_waits_for_its_session():
    world = World(2, cores=1, heartbeat_interval=1)
    world.nodes["n2"].desktops = (Desktop(Seat.CONSOLE, "ann"),)
    world.advance(2)
    wide(world, 1, 30, requested_nodes=("n2",))
    job = world.submit("true", env={"HPC_ATTACHTOCONSOLE": "true"})
    assert not world.launched(job)
    restart_with_late(world, "n2")
    world.advance(60)
    assert [run.node for run in world.launched(job)] == ["n2"]


def test_a_restart_preempts_nobody_within_a_pools_share():
    world = World(2, cores=4, pools_enabled=True, pools={"a": 1, "b": 1}, **IMMEDIATE)
    a = sweep(world, 1000, 4, pool="a")
    sweep(world, 1000, 4, pool="b")
    sweep(world, 1000, pool="b", priority=3000, requested_nodes=("n1",))
    world.advance(5)
    assert stopped(world, a) == 0
    restart_with_late(world, "n2")
    assert stopped(world, a) == 0


def test_exclusive_jobs_cannot_take_another_pools_share():
    world = World(2, cores=4, pools_enabled=True, pools={"a": 1, "b": 1}, **IMMEDIATE)
    for _ in range(2):
        wide(world, 1, 5000, pool="a", exclusive=True)
    b = wide(world, 1, pool="b")
    world.advance(100)
    assert world.launched(b), world.why(b)


def test_an_exclusive_job_is_charged_for_its_node():
    world = World(cores=8, fair_share=True)
    wide(world, 1, 100, exclusive=True)
    world.advance(101)
    assert world.scheduler.cluster.shares["ann"].use > 700


def test_a_job_wider_than_its_pool_is_not_starved_by_later_ones():
    world = World(cores=8, pools_enabled=True, pools={"a": 1, "b": 1})
    wide(world, 1, 15, pool="a")
    big = wide(world, 8, pool="a")
    for _ in range(50):
        wide(world, 1, 15, pool="a")
        world.advance(10)
    assert began(world, big) < 100, world.why(big)


def test_a_gpu_job_is_not_starved_of_memory():
    world = World(0)
    world.add_node("g1", 4, gpus=1)
    world.submit("sleep 15", node_memory=300)
    gpu = world.submit(TaskSpec("true", resources=Resources(1, 1, Unit.GPU)), node_memory=800, priority=4000)
    for _ in range(50):
        world.submit("sleep 15", node_memory=300, priority=0)
        world.advance(10)
    assert began(world, gpu) < 100, world.why(gpu)


def test_a_job_that_waits_for_a_gpu_starts_when_why_said():
    world = World(0, grace_period=0)
    world.add_node("g1", 4, gpus=1)
    world.submit(TaskSpec("sleep 100", gpus=1), runtime=101)
    gpu = world.submit(TaskSpec("true", gpus=1, resources=Resources(2, 2)), priority=4000)
    assert "should start by" in world.why(gpu)
    wide(world, 3, 5000, priority=0)
    world.advance(200)
    assert began(world, gpu) < 110


def test_backfill_does_not_delay_a_job_that_could_preempt():
    def start(depth):
        world = World(cores=4, backfill_depth=depth, **IMMEDIATE)
        wide(world, 2, 100, runtime=101)
        wide(world, 1, 1000, runtime=1001, priority=0)
        big = wide(world, 4)
        wide(world, 1, 900, runtime=901)
        world.advance(1100)
        return began(world, big)

    assert start(100) <= start(0) + 1


def test_backfill_allows_for_the_activation_filter():
    world = World(cores=2, grace_period=0, activation_filter="/f")
    world.filter = lambda question: (14 if question.job_id == 3 else 0.01, 0)
    wide(world, 1, 100, runtime=100.5)
    big = wide(world, 2)
    wide(world, 1, 99, runtime=99.5)
    world.advance(200)
    assert began(world, big) < 102


def test_balanced_jobs_share_the_nodes_that_they_may_use():
    world = World(3, cores=8, mode=Mode.BALANCED)
    jobs = [sweep(world, requested_nodes=("n1",)) for _ in range(2)]
    world.advance(100)
    assert [world.cores_of(job) for job in jobs] == [4, 4]


def test_a_wait_for_a_gpu_does_not_stop_another_job_preempting_for_cores():
    world = World(0, **IMMEDIATE)
    world.add_node("g1", 4, gpus=1)
    for _ in range(2):
        world.submit(TaskSpec("sleep 999", resources=Resources(1, 1, Unit.GPU)), priority=4000)
    wide(world, 4, 5000, priority=0)
    high = wide(world, 4, priority=3000)
    world.advance(100)
    assert world.launched(high), world.why(high)


def test_why_names_the_look_ahead_where_that_may_stand_in_the_way():
    world = World(cores=2, backfill_depth=1)
    wide(world, 1, 100, runtime=100), wide(world, 2), wide(world, 1), wide(world, 1)
    short = wide(world, 1, 1, runtime=2)
    assert not world.launched(short)
    assert "if it is among the next 1 (BackfillLookAhead)" in world.why(short)


def test_why_does_not_call_a_node_free_that_the_jobs_own_exclusive_task_has():
    world = World(cores=4)
    job = world.submit(TaskSpec("sleep 99", sweep=Sweep(1, 3), exclusive=True))
    assert "3 free" not in world.why(job)


def test_a_licensed_sweep_does_not_starve_a_colleague():
    world = World(cores=8, fair_share=True, licenses={"solver": 4})
    sweep(world, 5, 1_000_000, licenses=("solver:*",))
    bob = wide(world, 1, 1, user="bob", licenses=("solver:1",))
    world.advance(600)
    assert world.launched(bob), world.why(bob)


def test_preempting_a_job_in_node_preparation_does_not_spin():
    world = World(cores=2, **IMMEDIATE)
    world.submit(TaskSpec("sleep 99", sweep=Sweep(1, 9)), TaskSpec("sleep 60", type=TaskType.NODE_PREP))
    cluster = world.scheduler.cluster
    before = cluster.passes.count
    world.ask(events.CreateJob("ann", api.NewJob(spec=JobSpec(priority=3000), tasks=[TaskSpec("true")])))
    world.advance(0.003)
    assert (cluster.passes.count - before < 20, cluster.agenda.wants_pass) == (True, False), (
        cluster.passes.count - before
    )


def test_a_task_that_asks_for_more_gpus_than_any_node_has_is_refused():
    world = World(0)
    world.add_node("g1", 4, gpus=2)
    assert world.job(world.submit(TaskSpec("true", gpus=99))).state == "Failed"


def test_a_task_that_needs_more_licences_than_exist_is_refused():
    world = World(cores=8, licenses={"solver": 3})
    job = wide(world, 5, licenses=("solver:*",))
    assert world.job(job).state == "Failed", world.why(job)


def test_a_wide_job_with_a_small_gpu_task_is_not_called_impossible():
    world = World(1, cores=4)
    world.add_node("g1", 4, gpus=1)
    wide(world, 1, 15)
    job = world.submit(TaskSpec("true", gpus=1), resources=Resources(8, 8))
    said = world.why(job)
    for _ in range(20):
        wide(world, 1, 15)
        world.advance(10)
    assert began(world, job) < 20, said


def test_cores_that_were_freed_for_a_gpu_job_are_kept_until_its_gpu_is_free_too():
    world = World(0, **IMMEDIATE)
    world.add_node("g1", 4, gpus=1)
    low = world.submit(
        TaskSpec("sleep 60 ignore", gpus=1), TaskSpec("sleep 60", sweep=Sweep(1, 3), resources=Resources(3, 3))
    )
    world.advance(5)
    opened = world.scheduler.cluster.leases_opened
    high = world.submit(TaskSpec("sleep 9", gpus=1, resources=Resources(3, 3)), priority=3000)
    world.advance(5)
    assert (began(world, high) < 8, stopped(world, low)) == (True, 2)
    assert world.scheduler.cluster.leases_opened - opened == 1


def test_a_wide_job_with_a_small_gpu_task_preempts_where_the_gpu_is():
    world = World(2, cores=4, **IMMEDIATE)
    world.add_node("g1", 2, gpus=1)
    world.submit(TaskSpec("sleep 600", gpus=1))
    world.advance(1)
    sweep(world, 600, 9)
    world.advance(5)
    high = world.submit(TaskSpec("sleep 9", gpus=1), resources=Resources(3, 3), priority=3000)
    world.advance(5)
    assert began(world, high) < 10, world.why(high)


def test_node_preparation_keeps_the_gpu_that_it_was_given():
    world = World(0)
    world.add_node("g1", 4, gpus=1)
    first = world.submit(TaskSpec("sleep 5", gpus=1), TaskSpec("true"), TaskSpec("sleep 20", type=TaskType.NODE_PREP))
    second = world.submit(TaskSpec("sleep 5", gpus=1))
    world.advance(1)
    world.do(events.StopTask, first, 1, TaskState.CANCELED, api.TaskAction())
    world.advance(60)
    assert began(world, second) >= began(world, first) + 20


def test_balanced_jobs_that_are_confined_to_a_node_do_not_take_a_last_subtask_in_circles():
    world = World(2, cores=4, mode=Mode.BALANCED, grace_period=1, task_retry_count=1000)
    node = next(iter(world.nodes))
    for count in (2, 9):
        sweep(world, 9999, count, requested_nodes=(node,))
    world.advance(2)
    assert len(world.launches) == 4
