"""The rules of Prolog, Epilog, the head's hooks and the health check."""

from itertools import pairwise

import pytest

from packhorse import InvalidRequest
from packhorse.model import api
from packhorse.model.protocol.hooks import ScriptResult
from packhorse.model.spec.settings import Settings
from packhorse.model.spec.specs import TaskSpec
from packhorse.model.spec.states import PrologFlag, TaskType
from packhorse.model.spec.values import Layout, Resources, Sweep
from packhorse.scheduler import events
from packhorse.scheduler.execution import slurm_env
from packhorse.scheduler.handlers import client_liveness, node_admin
from packhorse.store import queries
from tests.support.world import USER, World

ALL_FOUR = dict.fromkeys(("prolog", "epilog", "head_prolog", "head_epilog"), ("sleep 1",))


def spread(world, command, nodes, **task):
    return world.submit(TaskSpec(command, resources=Resources(nodes, nodes), **task), layout=Layout(nodes, nodes=nodes))


def node(world, name):
    return world.query(node_admin.describe, name)


def history(world, job):
    return "\n".join(entry.text for entry in world.read(queries.history, job, api.Page()))


def last_variables(world):
    return world.hook_runs[-1].order.command.variables


def test_the_order_on_a_node():
    world = World(**ALL_FOUR)
    node_tasks = [TaskSpec("true", name=kind, type=kind) for kind in (TaskType.NODE_PREP, TaskType.NODE_RELEASE)]
    job = world.submit(TaskSpec("true", name="work"), *node_tasks)
    world.advance(10)
    runs = sorted((*world.hook_runs, *world.launches), key=lambda run: run.time)
    names = [run.order.command.hook if run in world.hook_runs else run.name for run in runs]
    assert names == ["PrologSlurmctld", "Prolog", "NodePrep", "work", "NodeRelease", "Epilog", "EpilogSlurmctld"]
    assert all(before.end_time <= after.time for before, after in pairwise(runs))
    assert world.job(job).state == "Finished"


def test_a_sweep_has_one_prolog_on_each_node_and_sees_what_that_exported():
    world = World(2, prolog=("export",), epilog=("true",))
    job = world.submit(TaskSpec("sleep 0.2", sweep=Sweep(1, 40)))
    world.advance(10)
    assert sorted(world.hooks(job)) == ["Epilog n1", "Epilog n2", "Prolog n1", "Prolog n2"]
    assert all(launch.order.exports == {"PLACE": launch.node} for launch in world.launches)


def test_a_second_node_has_its_prolog_with_its_first_step_and_its_epilog_anyway():
    world = World(3, prolog=("sleep 1",), epilog=("true",))
    job = spread(world, "sleep 10", 3)
    world.advance(2)
    assert world.hooks(job) == ["Prolog n1"]
    attempt = f"{world.launches[0].order.work_id}.1"
    world.do(events.StartRemoteShell, job, api.RemoteShell(attempt=attempt, node="n2", command="true"))
    assert (world.hooks(job)[-1], len(world.launches)) == ("Prolog n2", 1)
    world.advance(20)
    assert [launch.node for launch in world.launches] == ["n1", "n2"]
    assert sorted(world.hooks(job)[2:]) == ["Epilog n1", "Epilog n2", "Epilog n3"]


@pytest.mark.parametrize(
    ("flags", "prologs", "waits"), [((), 0, False), ((PrologFlag.ALLOC,), 2, True), (tuple(PrologFlag), 2, False)]
)
def test_prolog_flags_and_an_allocation(flags, prologs, waits):
    world = World(2, prolog=("sleep 5",), prolog_flags=flags)
    job = spread(world, "shell", 2, allocation_only=True)
    assert (len(world.hooks(job)), not world.query(client_liveness.stay, job, None).variables) == (prologs, waits)
    world.advance(6)
    assert world.query(client_liveness.stay, job, None).variables["SLURM_JOB_NODELIST"] == "n[1-2]"


def test_a_failed_prolog_drains_its_node_and_the_job_goes_elsewhere():
    world = World(2, prolog=("exit 7 on n1",), epilog=("true",))
    job = world.submit(TaskSpec("true", rerunnable=False))
    assert world.hooks(job) == ["Prolog n1", "Epilog n1", "Prolog n2", "Epilog n2"]
    assert (world.job(job).state, world.job(job).restarts, node(world, "n1").state) == ("Finished", 1, "Drained")
    assert (
        node(world, "n1").reason == "Prolog /script for job 1 failed after 0.00 s: exit code 7. Last output: last words"
    )


def test_a_job_that_fails_every_prolog_cannot_drain_the_cluster():
    world = World(6, prolog=("exit 1",), job_retry_count=2)
    job = world.submit("true")
    assert world.job(job).state == "Failed" and "JobRetryCount" in world.job(job).error_message
    assert [each.state for each in world.query(node_admin.describe_all)].count("Drained") == 3


def test_a_bad_node_does_not_interrupt_a_sweep_on_the_others():
    world = World(3, prolog=("sleep 0.5 exit 1 on n2 at once",), job_retry_count=1)
    job = world.submit(TaskSpec("sleep 1", sweep=Sweep(1, 20)))
    world.advance(20)
    assert (world.job(job).state, world.job(job).restarts, set(world.starts.values())) == ("Finished", 0, {1})


def test_a_reason_that_the_script_set_is_kept_and_its_requeue_does_not_stop_it():
    world = World(2, prolog=("sleep 1 exit 1 on n1",))
    job = world.submit("true")
    world.ask(events.RequeueJob(job, "a hook"))
    world.ask(events.TakeOffline("n1", api.NodeOutage(reason="bad disk")))
    world.advance(5)
    assert (node(world, "n1").reason, world.job(job).state) == ("bad disk", "Finished")
    assert world.hook_runs[0].end_time - world.hook_runs[0].time == pytest.approx(1)


@pytest.mark.parametrize("force", [False, True])
def test_cancel_stops_a_prolog_drains_nothing_and_runs_the_epilog(force):
    world = World(prolog=("sleep 99",), epilog=("true",))
    job = world.submit("true")
    world.cancel(job, force=force)
    assert (world.hooks(job), world.launches, node(world, "n1").state) == (["Prolog n1", "Epilog n1"], [], "Online")
    assert (world.job(job).state, last_variables(world)["PACKHORSE_JOB_STATE"]) == ("Canceled", "Canceled")


def test_a_failed_head_prolog_touches_no_node():
    world = World(**ALL_FOUR | {"head_prolog": ("exit 1",)}, job_retry_count=1)
    job = world.submit("true")
    world.advance(5)
    assert world.hooks(job) == ["PrologSlurmctld @head", "EpilogSlurmctld @head"] * 2
    assert (world.job(job).state, node(world, "n1").state) == ("Failed", "Online")


def test_a_job_that_is_canceled_in_the_queue_runs_no_hook():
    world = World(cores=1, **ALL_FOUR)
    world.submit("sleep 9")
    world.cancel(job := world.submit("true"))
    assert (world.job(job).state, world.hooks(job)) == ("Canceled", [])


def test_batch_start_timeout_requeues_without_draining():
    world = World(prolog=("sleep 9",), batch_start_timeout=2, job_retry_count=1)
    job = world.submit("true")
    world.advance(10)
    assert "BatchStartTimeout ran out" in world.job(job).error_message
    assert (world.hooks(job), node(world, "n1").state) == (["Prolog n1"] * 2, "Online")


def test_an_epilog_holds_only_its_own_cores_and_learns_the_exit_code():
    world = World(epilog=("sleep 8",))
    first = world.submit("exit 3")
    second = world.submit("true")
    assert (world.cores_of(first), world.job(first).state, len(world.launched(second))) == (1, "Finishing", 1)
    told = world.hook_runs[0].order.command.variables
    assert [told[f"SLURM_JOB_{name}"] for name in ("EXIT_CODE", "EXIT_CODE2", "DERIVED_EC")] == ["768", "3:0", "768"]
    assert told["PACKHORSE_JOB_STATE"] == "Failed"


def test_an_epilog_that_hangs_drains_its_node():
    world = World(epilog=("sleep 99",), hook_timeout=5)
    job = world.submit("true")
    world.advance(6)
    assert world.job(job).state == "Finished" and "timed out" in node(world, "n1").reason


@pytest.mark.parametrize("limits", [{"hook_timeout": 5}, {"heartbeat_interval": 2, "hook_timeout": 0}])
def test_the_epilog_of_a_dead_node_is_owed_until_it_is_back(limits):
    world = World(4, prolog=("true",), epilog=("true",), **limits)
    job = spread(world, "sleep 1", 4)
    world.nodes["n3"].reboot()
    world.advance(15)
    assert world.job(job).state == "Finished"
    reasons = {each.name: each.reason for each in world.query(node_admin.describe_all) if each.reason}
    assert reasons == {"n3": "the Epilog of job 1 is overdue: node unreachable"}
    world.kill_head()
    world.start_head()
    world.nodes["n3"].start_manager()
    world.advance(1)
    assert (world.hooks(job)[-1], node(world, "n3").state) == ("Epilog n3", "Online")
    assert "Epilog /script on n3 took" in history(world, job)


def test_a_prolog_outlives_the_head():
    world = World(prolog=("sleep 5 export",), head_prolog=("sleep 5",))
    job = world.submit("true")
    for _ in range(2):
        world.kill_head()
        world.advance(20)
        world.start_head()
        world.advance(1)
    assert world.hooks(job) == ["PrologSlurmctld @head", "Prolog n1"]
    assert (world.job(job).state, world.launches[0].order.exports) == ("Finished", {"PLACE": "n1"})


def test_a_job_cannot_swell_the_environment_of_a_hook():
    world = World(prolog=("true",))
    world.submit(TaskSpec("true", env={"FLAG": "1"}), env={f"V{n}": "x" * 4000 for n in range(100)} | {"A B": "c"})
    passed = {name for name in last_variables(world) if name.startswith(slurm_env.JOB_PREFIX)}
    assert "PACKHORSE_ENV_FLAG" in passed and len(passed) == 17


def test_a_health_check_lifts_only_its_own_drain():
    world = World(3, health_check=("exit 1",), health_check_interval=10)
    assert node(world, "n1").reason == "HealthCheckProgram: last words (/script, exit code 1)"
    world.ask(events.TakeOffline("n2", api.NodeOutage(reason="new fans")))
    world.scheduler.cluster.settings = Settings(health_check=("true",))
    world.advance(11)
    assert [each.state for each in world.query(node_admin.describe_all)] == ["Online", "Drained", "Online"]


def test_a_client_cannot_write_the_sites_hooks_into_the_history():
    world = World()
    job = world.submit("true")
    world.ask(events.NoteScripts(job, USER, [ScriptResult("SrunProlog", "/mine")]))
    with pytest.raises(InvalidRequest):
        world.ask(events.NoteScripts(job, USER, [ScriptResult("Prolog", "/theirs")]))
    assert history(world, job).endswith("SrunProlog /mine at srun took 0.00 s: ok.")


def test_an_allocation_that_awaits_its_prologs_moves_and_one_that_was_handed_over_fails_with_the_cause():
    world = World(3, prolog=("exit 1 on n2",))
    moved = spread(world, "srun", 2, allocation_only=True, awaits_prologs=True)
    assert world.query(client_liveness.stay, moved, None).variables["SLURM_JOB_NODELIST"] == "n[1,3]"
    world.cancel(moved)
    world.ask(events.BringOnline("n2"))
    job = spread(world, "salloc", 3, allocation_only=True)
    world.do(events.CreateStep, job, api.NewStep(program=api.Program(arguments=["true"])))
    world.do(events.StartStep, job, "0")
    assert (world.job(job).state, world.job(job).error_message[:27]) == ("Failed", "Prolog /script on n2 failed")


def test_a_prolog_can_requeue_a_job_that_is_not_rerunnable():
    world = World(2, prolog=("sleep 1",))
    job = world.submit(TaskSpec("true", rerunnable=False))
    world.ask(events.TakeOffline("n1", api.NodeOutage(reason="bad disk")))
    world.ask(events.RequeueJob(job, "a hook"))
    world.advance(5)
    assert [launch.node for launch in world.launches] == ["n2"]


def test_removing_the_health_check_lifts_its_drains():
    world = World(health_check=("exit 1",))
    world.ask(events.SetParameters({"HealthCheckProgram": ""}))
    assert node(world, "n1").state == "Online"
