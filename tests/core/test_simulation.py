"""Random users and random faults against both cores. A failure names its seed, and the seed replays it."""

import os
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from packhorse.model import api
from packhorse.model.errors import PackhorseError
from packhorse.model.specs import JobSpec, TaskSpec
from packhorse.model.states import GroupOperator, JobState, JobType, TaskState, TaskType, Unit
from packhorse.model.values import Resources, Sweep
from packhorse.node.core import NodeCore
from packhorse.scheduler import core, events, nodes
from packhorse.store import queries
from tests.support.world import USER, HeadCrash, World

SEEDS = int(os.environ.get("PACKHORSE_TEST_SEEDS", "60"))


def random_task(rng, names, unit):
    command = rng.choice(
        ["true", "true", "sleep 0.03", "sleep 1", "sleep 4 ignore", "sleep 2 if 7", "exit 1 if 3", "exit 1 on n3"]
    )
    fields = {"name": rng.choice("abcdef")}
    if rng.random() < 0.5:
        fields["sweep"] = Sweep(1, rng.choice([2, 5] if command.startswith(("sleep 1", "sleep 4")) else [5, 40]))
    if rng.random() < 0.25:
        fields["resources"] = Resources(least := rng.randint(1, 3), least + rng.randint(0, 2), unit)
    rare = {
        "rerunnable": False,
        "exclusive": True,
        "single_node": True,
        "runtime": 0.5,
        "required_nodes": tuple(rng.sample(["n1", "n2", "n3"], rng.randint(1, 2))),
        "depends_on": tuple(name for name in names if name < fields["name"])[:2],
        "fail_job_on_failure": True,
    }
    chance = {"depends_on": 0.5, "rerunnable": 0.2}
    return TaskSpec(
        command, **fields, **{key: value for key, value in rare.items() if rng.random() < chance.get(key, 0.05)}
    )


def random_job(world, known):
    rng = world.random
    unit = rng.choice([Unit.CORE] * 4 + [Unit.SOCKET, Unit.NODE])
    tasks = []
    if rng.random() < 0.1:
        tasks.append(TaskSpec(rng.choice(["exit 1", "sleep 3"]), type=TaskType.SERVICE))
    else:
        for _ in range(rng.randint(1, 4)):
            tasks.append(random_task(rng, [task.name for task in tasks], unit))
    for kind in (TaskType.NODE_PREP, TaskType.NODE_RELEASE):
        if rng.random() < 0.3:
            tasks.append(TaskSpec(rng.choice(["true", "sleep 0.5", "exit 1 on n2", "sleep 3"]), type=kind))
    rare = {
        "priority": rng.choice([1000, 3000]),
        "resources": Resources(rng.choice([None, 3]), rng.choice([None, 5]), unit),
        "exclusive": True,
        "single_node": True,
        "runtime": rng.choice([3, 8]),
        "run_until_canceled": True,
        "fail_on_task_failure": True,
        "fail_dependent_tasks": True,
        "retries": 2,
        "requested_nodes": ("n1", "n3"),
        "order_by": ("cores",),
        "process_memory": 400,
        "parent_jobs": tuple(rng.sample(known, min(1, len(known)))),
        "hold_until": datetime.fromtimestamp(world.now + world.wall_offset + 2, UTC),
    }
    chosen = {
        key: value for key, value in rare.items() if rng.random() < (0.3 if key in ("priority", "resources") else 0.07)
    }
    if rng.random() < 0.15:
        chosen |= {"node_groups": ("old", "new"), "node_group_op": rng.choice(list(GroupOperator))}
    elif rng.random() < 0.05:
        chosen, tasks = {"type": JobType.ADMIN}, [TaskSpec("sleep 1", required_nodes=(name,)) for name in world.nodes]
    return events.CreateJob(USER, api.NewJob(spec=JobSpec(**chosen), tasks=tasks))


def random_administration(world):
    rng = world.random
    name, group = rng.choice(list(world.nodes)), [rng.choice(["old", "new"])]
    return rng.choice(
        [
            events.TakeOffline(name, api.NodeOutage(force=rng.random() < 0.5)),
            *[events.BringOnline(name)] * 3,
            *[events.ChangeNode(name, api.NodeChange(add_groups=group))] * 2,
            events.ChangeNode(name, api.NodeChange(remove_groups=group, remote=True)),
            events.RemoveNode(name),
        ]
    )


def random_request(world, known):
    rng = world.random
    leases = world.scheduler.cluster.leases.values() if world.scheduler else ()
    if (wide := [lease for lease in leases if len(lease.cores) > 1]) and rng.random() < 0.5:
        lease = rng.choice(wide)
        step = api.NewStep(
            attempt=f"{lease.id}.1", node=list(lease.cores)[-1], command=rng.choice(["true", "sleep 99"])
        )
        return events.StartStep(lease.job_id, USER, step)
    if rng.random() < 0.12:
        return random_administration(world)
    if not known or rng.random() < 0.35:
        return random_job(world, known)
    job = rng.choice(known[-4:])
    task, action = rng.randint(1, 3), api.TaskAction(subtask=rng.choice([None, 1, 2, 7]), force=rng.random() < 0.3)
    how = rng.choice([api.JobStop(), api.JobStop(force=True), api.JobStop(graceful=True)])
    change = rng.choice([{"priority": 4000}, {"excluded_nodes": ["n2"]}, {"run_until_canceled": False}, {"runtime": 5}])
    return rng.choice(
        [
            events.StopJob(job, USER, rng.choice([JobState.CANCELED] * 3 + [JobState.FINISHED]), how),
            events.RequeueJob(job, USER),
            events.RequeueJob(job, USER),
            events.ExplainJob(job),
            events.ModifyJob(job, USER, api.JobChange(spec=change)),
            events.AddTask(job, USER, random_task(rng, [], Unit.CORE)),
            events.StopTask(job, USER, task, rng.choice([TaskState.CANCELED, TaskState.FINISHED]), action),
            events.RequeueTask(job, USER, task, action),
        ]
    )


def random_fault(world, *, gentle):
    """A gentle fault loses no node."""
    rng, node = world.random, world.random.choice(list(world.nodes.values()))
    kind = rng.choice(["head", "manager", "link"] + ([] if gentle else ["reboot", "partition"]))
    outage = rng.uniform(0, 1 if gentle else 8)
    if kind == "head":
        world.kill_head()
        world.after(outage, world.start_head)
    elif kind == "link":
        node.hang_up()
    elif kind == "partition":
        node.cut_off = True
        world.after(outage, lambda: (setattr(node, "cut_off", False), node.dial()))
    else:
        node.kill_manager() if kind == "manager" else node.reboot()
        world.after(outage, node.start_manager)


def new_world(seed, **settings):
    world = World(0, seed=seed, heartbeat_interval=1, grace_period=1, release_timeout=2, **settings)
    for name, cores, sockets in (("n1", 2, 1), ("n2", 4, 2), ("n3", 3, 1)):
        world.add_node(name, cores, sockets)
    for name, groups in (("n1", ["old"]), ("n2", ["old", "new"]), ("n3", ["new"])):
        world.ask(events.ChangeNode(name, api.NodeChange(add_groups=groups)))
    world.noise, world.crash_rate = world.random.choice([0.02, 0.2]), 0.005
    return world


def calm_down(world):
    world.noise = world.crash_rate = 0
    world.advance(20)
    world.start_head()
    for name in world.nodes:
        with suppress(PackhorseError):
            world.ask(events.BringOnline(name))


def run_dry(world):
    """Every job must end, once those that never end by themselves are canceled."""
    for _ in range(200):
        live = list(world.scheduler.cluster.jobs.values())
        if not live:
            break
        for job in live:
            orphaned = any(not world.scheduler.knows(parent) for parent in job.awaited_jobs)
            impossible = "that it may use" in (why := world.why(job.id)) or "It requires" in why
            if job.spec.run_until_canceled or TaskType.SERVICE in job.special or orphaned or impossible:
                with suppress(PackhorseError):
                    world.cancel(job.id)
        world.advance(3)
    assert not live, [(job.id, job.state, world.why(job.id)) for job in live]
    world.advance(3)
    assert all(len(node.free) == len(node.hardware.cores) for node in world.scheduler.cluster.nodes.values())
    assert not any(node.runners or node.core.heartbeat().reports for node in world.nodes.values())


def chaos(seed):
    world, known = new_world(seed, shrink=seed % 10 != 1, grow=seed % 10 != 2), []
    for _ in range(40):
        if world.random.random() < 0.2:
            random_fault(world, gentle=False)
        with suppress(HeadCrash, PackhorseError):
            event = random_request(world, known)
            reply = world.ask(event)
            if isinstance(event, events.CreateJob):
                known.append(reply.job_id)
        world.advance(world.random.choice([0, 0.002, 0.1, 1, 2]))
    calm_down(world)
    run_dry(world)
    assert len(set(known)) == len(known)
    for job_id in known:
        assert world.job(job_id).state.ended
        for task in world.tasks(job_id):
            if task.spec.type is not TaskType.SERVICE:
                states = [result.state.lower() for result in world.subtasks(job_id, task.id)]
                assert task.counts == api.Counts(**{state: states.count(state) for state in states})
    return world


def crashes_only(seed):
    world, known = new_world(seed, inactivity_count=1000), []
    for _ in range(8):
        with suppress(HeadCrash):
            command = world.random.choice(["true", "sleep 0.02", "sleep 1 if 9"])
            known.append(world.submit(TaskSpec(command, sweep=Sweep(1, 60), rerunnable=world.random.random() < 0.8)))
        for _ in range(3):
            world.advance(world.random.expovariate(10))
            random_fault(world, gentle=True)
        world.advance(1)
    calm_down(world)
    run_dry(world)
    assert all(world.job(job_id).counts == api.Counts(finished=60) for job_id in known)
    assert set(world.starts.values()) <= {1}, "a crash made something run twice"
    assert len(world.starts) == 60 * len(world.read(queries.jobs, api.JobFilter()))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_job_ends_whatever_users_and_machines_do(seed):
    chaos(seed)


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_crashes_and_a_noisy_link_run_everything_exactly_once(seed):
    crashes_only(seed)


def test_a_seed_replays_the_same_history():
    first, second = ([(launch.time, launch.node, launch.subtask) for launch in chaos(7).launches] for _ in range(2))
    assert first == second != []


def believe_late_orders(patch):
    handle = NodeCore.handle
    patch.setattr(NodeCore, "handle", lambda self, *given: (setattr(self, "_last_serial", 0), handle(self, *given))[1])


def never_repeat_an_order(patch):
    patch.setattr(nodes, "current_order", lambda cluster, lease: nodes.Acknowledge("none"))


def overlook_a_reboot(patch):
    connect = nodes.connect

    def forgetful(cluster, event):
        event.hello.records = "boot0"
        connect(cluster, event)

    patch.setitem(core._HANDLERS, events.NodeConnected, forgetful)


@pytest.mark.parametrize("plant", [believe_late_orders, never_repeat_an_order, overlook_a_reboot])
def test_the_simulation_catches_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(200):
            chaos(seed)
