"""Node administration, groups, memory, bad nodes and steps, on the pure cores with a simulated clock."""

import pytest

from packhorse import InvalidRequest, Resources, Sweep, TaskSpec, TaskType, WrongState
from packhorse.model import api
from packhorse.model.spec.states import GroupOperator, JobType
from packhorse.scheduler import events
from packhorse.scheduler.handlers import node_admin
from packhorse.store import queries, recovery
from tests.support.world import World


def tell(world, event):
    world.ask(event)
    world.advance(0.05)


def state(world, name="n1"):
    return world.query(node_admin.describe, name).state


def grouped():
    world = World(nodes=3, cores=1)
    for name, groups in (("n1", ["GPGPU Nodes"]), ("n2", ["gpgpu nodes ", "Big"]), ("n3", ["Big"])):
        tell(world, events.ChangeNode(name, api.NodeChange(add_groups=groups)))
    return world


def test_an_offline_node_finishes_its_runs_and_takes_no_more():
    world = World(cores=1)
    job = world.submit(TaskSpec("sleep 10", sweep=Sweep(1, 2)))
    tell(world, events.TakeOffline("n1", api.NodeOutage(reason="new disk")))
    assert state(world) == "Draining"
    world.advance(60)
    assert (state(world), world.job(job).counts) == ("Drained", api.Counts(queued=1, finished=1))
    assert "1 node drained (new disk)" in world.why(job)
    tell(world, events.BringOnline("n1"))
    with pytest.raises(WrongState, match="already online"):
        tell(world, events.BringOnline("n1"))
    world.advance(11)
    assert world.job(job).state == "Finished"


def test_a_job_that_survives_the_loss_of_a_node_has_it_in_its_history():
    world = World(nodes=2, cores=1)
    job = world.submit("sleep 1000")
    world.advance(1)
    world.nodes["n1"].kill_manager()
    world.advance(2000)
    history = [entry.text for entry in world.read(queries.history, job, api.Page())]
    assert (history.count("Lost n1. The node became unreachable."), history[-1]) == (1, "Job Finished")


def test_a_job_that_may_use_no_node_is_not_said_to_lack_cores():
    world = World(nodes=2)
    job = world.submit(TaskSpec("true", gpus=2))
    assert world.job(job).error_message.endswith("There is no node that it may use (2 nodes without 2 GPUs).")


def test_a_forced_offline_moves_the_work_at_no_cost_in_retries():
    world = World(nodes=2, task_retry_count=0)
    job = world.submit("sleep 10")
    tell(world, events.TakeOffline("n1", api.NodeOutage(force=True)))
    world.advance(11)
    assert ([launch.node for launch in world.launches], world.job(job).state) == (["n1", "n2"], "Finished")


def test_a_remote_node_may_miss_more_heartbeats():
    world = World(nodes=2)
    tell(world, events.ChangeNode("n2", api.NodeChange(remote=True)))
    for node in world.nodes.values():
        node.cut_off = True
    seen = []
    for seconds in (89, 32, 178, 32):
        world.advance(seconds)
        seen.append([state(world, name) == "Unreachable" for name in world.nodes])
    assert seen == [[False, False], [True, False], [True, False], [True, True]]


@pytest.mark.parametrize(
    ("operator", "nodes"),
    [
        (GroupOperator.INTERSECT, {"n2"}),
        (GroupOperator.UNION, {"n1", "n2", "n3"}),
        (GroupOperator.UNIFORM, {"n2", "n3"}),
    ],
)
def test_groups_combine(operator, nodes):
    world = grouped()
    world.submit(TaskSpec("sleep 1", sweep=Sweep(1, 9)), node_groups=("big", "GPGPU Nodes "), node_group_op=operator)
    world.advance(10)
    assert {launch.node for launch in world.launches} == nodes


def test_uniform_takes_the_first_group_that_has_room():
    world = grouped()
    world.submit("sleep 99", requested_nodes=("n3",))
    pair = TaskSpec("true", resources=Resources(2, 2))
    job = world.submit(pair, node_groups=("Big", "GPGPU Nodes"), node_group_op=GroupOperator.UNIFORM)
    assert set(world.job(job).used_nodes) == {"n1", "n2"}


def test_leaving_a_group_takes_a_node_from_its_running_job():
    world = grouped()
    job = world.submit("sleep 5", node_groups=("Big",))
    tell(world, events.ChangeNode("n2", api.NodeChange(remove_groups=["big"])))
    world.advance(6)
    assert ([launch.node for launch in world.launches], world.job(job).state) == (["n2", "n3"], "Finished")


def test_memory_limits_how_many_runs_share_a_node():
    world = World(cores=8)
    sweep = world.submit(TaskSpec("sleep 10", sweep=Sweep(1, 3)), process_memory=400)
    assert [launch.order.memory_mb for launch in world.launches] == [400, 400]
    late = world.submit("true", process_memory=300)
    assert world.why(late).startswith("It needs 1 core with 300 MB each; of 1 node, 1 has too little memory free.")
    assert "without 2,000 MB of memory" in world.job(world.submit("true", process_memory=2000)).error_message
    world.advance(21)
    assert (world.job(sweep).state, world.job(late).state) == ("Finished", "Finished")


def test_a_retry_waits_for_another_node():
    world = World(nodes=2, cores=1)
    world.submit("sleep 10", requested_nodes=("n2",))
    job = world.submit("exit 1 on n1", retries=1)
    assert "away from n1 where it has failed" in world.why(job)
    assert world.job(world.submit("true")).state == "Finished"
    world.advance(11)
    assert ([launch.node for launch in world.launched(job)], world.job(job).state) == (["n1", "n2"], "Finished")


@pytest.mark.parametrize(("retries", "most_failed"), [(1, 0), (0, 15)])
def test_a_node_that_fails_everything_cannot_eat_a_sweep(retries, most_failed):
    world = World(nodes=4, cores=1)
    job = world.submit(TaskSpec("sleep 1 exit 1 on n2 at once", sweep=Sweep(1, 1000)), retries=retries)
    world.advance(400)
    counts = world.job(job).counts
    assert (counts.ended, counts.failed <= most_failed) == (1000, True)
    assert sum(launch.node == "n2" for launch in world.launches) <= 15
    assert any(entry.text.startswith("Avoiding n2") for entry in world.read(queries.history, job, api.Page()))


def test_a_sweep_that_fails_everywhere_keeps_all_of_its_nodes():
    world = World(nodes=3, cores=1)
    job = world.submit(TaskSpec("sleep 1 exit 1", sweep=Sweep(1, 30)))
    world.advance(11)
    assert world.job(job).counts.failed == 30


def test_a_job_that_only_holds_nodes_fails_when_none_can_be_prepared():
    world = World(nodes=2)
    job = world.submit(TaskSpec("exit 3", type=TaskType.NODE_PREP), run_until_canceled=True)
    assert world.job(job).state == "Failed"


def test_an_admin_job_runs_at_once_on_busy_and_offline_nodes():
    world = World(nodes=3, cores=1)
    world.submit("sleep 99")
    tell(world, events.TakeOffline("n2", api.NodeOutage()))
    world.nodes["n3"].kill_manager()
    job = world.submit(*(TaskSpec("true", required_nodes=(name,)) for name in world.nodes), type=JobType.ADMIN)
    assert [task.state for task in world.tasks(job)] == ["Finished", "Finished", "Failed"]


def test_a_step_survives_a_restart_of_the_head_and_dies_with_its_task():
    world = World(nodes=2, cores=1)
    job = world.submit(TaskSpec("sleep 10", resources=Resources(2, 2)))

    def step(command, node="n2"):
        request = api.RemoteShell(attempt=f"{world.launches[0].order.work_id}.1", node=node, command=command)
        return world.do(events.StartRemoteShell, job, request).step_id

    short, _ = step("sleep 2 exit 5"), step("sleep 999")
    with pytest.raises(InvalidRequest, match="not another node of this task"):
        step("true", "n9")
    world.kill_head()
    world.advance(3)
    world.start_head()
    world.advance(1)
    assert world.read(recovery.load_step, job, short).result.exit_code == 5
    world.advance(7)
    assert [round(launch.end_time) for launch in world.launches] == [10, 2, 10]
    with pytest.raises(WrongState):
        step("true")


def test_a_user_may_have_only_so_many_unended_jobs():
    world = World(jobs_per_user=2)
    first, _ = world.submit("sleep 9"), world.submit("sleep 9")
    with pytest.raises(InvalidRequest, match="MaxJobsPerUser"):
        world.submit("true")
    world.cancel(first)
    assert world.job(world.submit("true")).state == "Finished"


def test_a_job_that_cannot_do_without_a_failing_node_does_not_wait_for_it():
    world = World(nodes=2)
    job = world.submit(TaskSpec("sleep 0.2 exit 1 on n2 at once", sweep=Sweep(1, 200)), resources=Resources(4, 4))
    world.advance(25)
    assert world.job(job).counts.ended == 200


def test_a_job_that_names_a_removed_node_can_still_be_changed():
    world = World(nodes=4)
    job = world.submit("sleep 99", requested_nodes=("n1", "n4"), excluded_nodes=("n3",))
    for name in ("n3", "n4"):
        world.nodes[name].kill_manager()
        tell(world, events.RemoveNode(name))
    world.modify(job, runtime=60, excluded_nodes=["n3", "n2"])
    assert (world.job(job).spec.runtime, world.job(job).spec.excluded_nodes) == (60, ("n3", "n2"))


def test_a_name_that_grows_in_lower_case_can_be_read_back():
    world, name = World(), "\u0130" * 600
    assert world.job(world.submit(submit=False, requested_nodes=(name,))).spec.requested_nodes == (name,)


def test_a_change_of_account_changes_the_stamp_that_the_jobs_token_is_made_from():
    world = World()
    job = world.submit(submit=False)
    before = world.scheduler.cluster.jobs[job].generation
    world.do(events.ModifyJob, job, api.JobChange(run_as="root"))
    assert world.scheduler.cluster.jobs[job].generation != before
