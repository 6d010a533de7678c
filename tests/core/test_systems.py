import pytest

from packhorse import InvalidRequest, JobState, Resources, Sweep, TaskSpec
from packhorse.model import api
from packhorse.model.spec.states import GroupOperator, JobType, Syntax
from packhorse.model.spec.systems import System
from packhorse.scheduler import events
from tests.support.world import World

FROM_WINDOWS = {"submitted_from": System.WINDOWS}
WIDE = TaskSpec("sleep 1", sweep=Sweep(1, 8))


@pytest.fixture
def world():
    world = World(1, heartbeat_interval=1, path_map={r"\\files\data": "/mnt/data", "D:": "/d"})
    world.add_node("w1", 4, system=System.WINDOWS)
    return world


def nodes_of(world, job):
    world.advance(10)
    assert world.job(job).state is JobState.FINISHED
    return {launch.node for launch in world.launches if launch.job_id == job}


@pytest.mark.parametrize(
    ("job", "nodes"),
    [
        ({}, {"n1"}),
        (FROM_WINDOWS, {"w1"}),
        ({"node_groups": ("windowsnodes",)}, {"w1"}),
        ({"node_groups": ("LinuxNodes",), **FROM_WINDOWS}, {"n1"}),
        ({"node_groups": ("ComputeNodes",), **FROM_WINDOWS}, {"w1"}),
        ({"requested_nodes": ("w1",)}, {"w1"}),
        ({"requested_nodes": ("w1", "n1")}, {"n1"}),
        ({"constraint": "WindowsNodes"}, {"w1"}),
        ({"constraint": "WindowsNodes|LinuxNodes"}, {"n1", "w1"}),
        ({"node_groups": ("LinuxNodes", "WindowsNodes"), "node_group_op": GroupOperator.UNION}, {"n1", "w1"}),
    ],
)
def test_a_job_keeps_to_its_clients_system_unless_it_names_another(world, job, nodes):
    assert nodes_of(world, world.submit(WIDE, **job)) == nodes


def test_a_required_node_chooses_the_system_and_an_admin_job_reaches_both(world):
    assert nodes_of(world, world.submit(WIDE, TaskSpec("true", required_nodes=("w1",)))) == {"w1"}
    both = [TaskSpec("true", required_nodes=(node,)) for node in ("n1", "w1")]
    assert nodes_of(world, world.submit(*both, type=JobType.ADMIN)) == {"n1", "w1"}
    assert "It requires w1, which is running Windows." in world.job(world.submit(*both)).error_message


def test_a_cluster_of_one_system_runs_the_jobs_of_any_client(world):
    world.ask(events.RemoveNode("n1"))
    assert nodes_of(world, world.submit(WIDE)) == {"w1"}
    linux = World(1)
    assert nodes_of(linux, linux.submit(WIDE, **FROM_WINDOWS)) == {"n1"}


def test_a_job_waits_for_its_own_system_and_says_so_after_a_restart_too(world):
    world.ask(events.TakeOffline("w1", api.NodeOutage()))
    job = world.submit(WIDE, **FROM_WINDOWS)
    world.kill_head()
    world.start_head()
    world.advance(3)
    assert not world.launches
    assert "1 node running Linux" in world.why(job)
    assert world.why(job).endswith(
        "It keeps to Windows nodes. A job that is meant for the others names the group LinuxNodes."
    )


def test_a_job_too_big_for_its_own_system_is_refused_rather_than_sent_to_the_other(world):
    refusal = world.job(world.submit(TaskSpec("true", resources=Resources(4, 4)))).error_message
    assert "have 2 (1 node running Windows). It keeps to Linux nodes." in refusal


def test_the_first_windows_node_takes_the_queued_jobs_of_windows_clients_but_none_that_have_begun():
    world = World(1)
    begun, linux = world.submit(WIDE, **FROM_WINDOWS), world.submit(WIDE)
    queued = world.submit(WIDE, **FROM_WINDOWS)
    world.add_node("w1", 4, system=System.WINDOWS)
    world.advance(0.1)
    assert world.job(queued).state is JobState.RUNNING
    assert [nodes_of(world, job) for job in (begun, linux, queued)] == [{"n1"}, {"n1"}, {"w1"}]


def test_a_group_that_gains_a_node_of_the_clients_system_keeps_new_jobs_to_that(world):
    world.ask(events.ChangeNode("w1", api.NodeChange(add_groups=["lab"])))
    assert nodes_of(world, world.submit(WIDE, node_groups=("lab",))) == {"w1"}
    world.ask(events.ChangeNode("n1", api.NodeChange(add_groups=["lab"])))
    assert nodes_of(world, world.submit(WIDE, node_groups=("lab",))) == {"n1"}
    with pytest.raises(InvalidRequest, match="built in"):
        world.ask(events.ChangeNode("n1", api.NodeChange(add_groups=["WindowsNodes"])))


@pytest.mark.parametrize(
    ("client", "given", "seen"),
    [
        (System.WINDOWS, r"\\FILES\data\run 1", "/mnt/data/run 1"),
        (System.WINDOWS, r"C:\Users\me", r"C:\Users\me"),
        (System.WINDOWS, "/scratch", "/scratch"),
        (System.LINUX, "/mnt/data/run 1", r"\\files\data\run 1"),
        (System.LINUX, "/d", "D:\\"),
        (System.LINUX, "/mnt/database", "/mnt/database"),
    ],
)
def test_the_callers_folder_and_path_do_not_follow_a_task_to_the_other_system(world, client, given, seen):
    job = {"submitted_from": client, "node_groups": (client.other.group,), "env": {"Path": "mine", "SEED": "7"}}
    world.submit(TaskSpec(["true"], workdir=given), TaskSpec("true", workdir=given, syntax=Syntax.HPC_PACK), **job)
    native, typed = (launch.order for launch in world.launches)
    assert (native.task.workdir, native.job_env) == (seen, {"SEED": "7"})
    assert (typed.task.workdir, typed.job_env) == (given, job["env"])
