"""Steps, and the desired state that keeps a node in line with the head."""

import msgspec

from packhorse import Resources, TaskSpec
from packhorse.model import api
from packhorse.model.protocol.messages import KILLED, RUNNING, Desire, Orders, StartStep, Stop
from packhorse.model.spec.values import Layout
from packhorse.node import core
from packhorse.scheduler import events
from packhorse.scheduler.handlers import step_requests
from tests.core.test_slurm_jobs import run_step, submit
from tests.support.world import Link, World


def overhear(monkeypatch):
    heard, to_node = [], Link.to_node
    monkeypatch.setattr(Link, "to_node", lambda link, orders: (heard.extend(orders), to_node(link, orders)))
    return heard


def test_a_node_gets_one_order_for_its_ranks_and_reports_the_end_of_each(monkeypatch):
    world, heard = World(2, cores=3), overhear(monkeypatch)
    job = submit(world, Layout(6, nodes=2), held=True)
    program = api.Program(arguments=["sleep 50"], terminal=True)
    world.do(events.StartStep, job, world.do(events.CreateStep, job, api.NewStep(program=program, tasks=6)).step_id)
    assert [list(order.ranks.values()) for order in heard if isinstance(order, StartStep)] == [[0, 1, 2], [3, 4, 5]]
    ranks = [run.order for run in world.launched(job) if run.order.step]
    ids = ["".join(order.slurm[f"SLURM_{name}ID"] for name in ("PROC", "NODE", "LOCAL")) for order in ranks]
    assert ids == ["000", "101", "202", "310", "411", "512"]
    assert [order.step.rank for order in ranks if order.step.terminal] == [0]

    runner = world.nodes["n2"].runners[ranks[4].work_id]
    runner.end(runner.launch, 3)
    world.advance(0.1)
    assert [rank.exit_code for rank in world.query(step_requests.describe, job, "0").tasks] == [None] * 4 + [3, None]
    world.advance(60)
    assert world.query(step_requests.describe, job, "0").exit_code == 3


def test_a_remote_shell_carries_variables_and_uses_up_no_number_or_core():
    world = World(2, cores=1, inactive_limit=5, heartbeat_interval=1)
    job = world.submit(TaskSpec("sleep 99", resources=Resources(2, 2)))
    attempt = f"{world.launches[0].order.work_id}.1"
    shell = api.RemoteShell(attempt=attempt, node="n2", command="sleep 50", env={"A": "b"})
    step_id = world.do(events.StartRemoteShell, job, shell).step_id
    assert (world.launches[1].order.step.line, world.launches[1].order.step.env) == ("sleep 50", {"A": "b"})
    assert run_step(world, job, "true", tasks=2) == ["n1", "n2"]
    world.advance(20)
    assert [world.query(step_requests.describe, job, each).ended for each in (step_id, "0")] == [False, True]


def test_every_heartbeat_is_answered_with_the_desired_state_of_all_work(monkeypatch):
    world = World(cores=3, heartbeat_interval=1, grace_period=20)
    *_, canceled = (world.submit("sleep 99 ignore") for _ in range(3))
    world.cancel(canceled)
    heard, ids = overhear(monkeypatch), [run.order.work_id for run in world.launches]
    world.advance(1)
    running, stopping = (order for order in heard if isinstance(order, Desire))
    assert (running, stopping.work_ids, stopping.state.stop.grace) == (Desire(ids[:2], RUNNING), ids[2:], 20)


def test_a_runner_is_told_of_a_desired_state_once_and_in_the_words_of_the_first_release():
    node = core.NodeCore({"a": None})
    first, again, late = (
        node.handle(Orders(serial, [Desire(["a"], state)]), 0)
        for serial, state in enumerate((KILLED, KILLED, RUNNING), 1)
    )
    assert (first, again, late) == ([Stop(work_id="a")], [], [])
    known = {"type": "Stop", "lease": "a", "victims": None, "grace": 0, "clean_up": 0}
    assert msgspec.to_builtins(*first) == known | {"delay": 0, "cause": None, "requeued": False}  # It skips these.
