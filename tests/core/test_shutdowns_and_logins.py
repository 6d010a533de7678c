"""What the head does for a node that is shutting down, and for one that somebody logs in to."""

from packhorse import Resources, TaskSpec
from packhorse.node import core
from packhorse.scheduler import events
from tests.support.world import World


def test_the_work_of_a_node_that_shuts_down_runs_again_at_no_cost_in_retries():
    world = World(nodes=1, task_retry_count=0, job_retry_count=0)
    job, node = world.submit("sleep 10"), world.nodes["n1"]
    node.hear(core.Leaving())
    world.advance(1)
    assert node.core.is_idle and len(world.launches) == 1
    node.reboot()
    node.start_manager()
    world.advance(11)
    assert (len(world.launches), world.job(job).state) == (2, "Finished")


def test_logins_on_a_tasks_further_node_share_one_step_that_ends_with_the_task():
    world = World(nodes=3, cores=1)
    job = world.submit(TaskSpec("sleep 10", resources=Resources(2, 2)))
    owner = world.job(job).run_as

    def step_for(node, user=owner):
        return world.ask(events.AdmitLogin(node, user)).step_id

    assert not any([step_for("n1"), step_for("n2", "stranger"), step_for("n3")])
    assert (first := step_for("n2")) and step_for("n2") == first
    world.advance(11)
    assert [(launch.node, round(launch.end_time)) for launch in world.launches] == [("n1", 10), ("n2", 10)]
    assert (world.job(job).state, bool(step_for("n2"))) == ("Finished", False)
