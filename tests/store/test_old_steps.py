"""The steps and launches of revision 0005 become steps with ranks, which go on where they were."""

import base64
import json
import zlib

import msgspec
from sqlalchemy import column, insert, select, table

from packhorse.model.protocol.messages import Start
from packhorse.model.spec.values import Layout
from packhorse.scheduler import events
from packhorse.scheduler.handlers import step_requests
from packhorse.store import recovery, schema
from packhorse.store.database import migrate
from tests.core.test_slurm_jobs import run_step, submit
from tests.store.test_old_sentences import old  # noqa: F401
from tests.support.world import World

EXITED_3 = '[1,0,3,"",1.1,0.1,0.0,0.0,0,null,null,0,[],null]'


def add(connection, name, **row):
    connection.execute(insert(table(name, *map(column, row))), row)


def add_launch(connection, lease, number, places, halt=None):
    program, places = '{"arguments":["sleep 50"]}', json.dumps(places)
    shape = {"places": places, "cores_per_task": 1, "gpus": "{}"}
    add(connection, "launches", job_id=1, number=number, lease=lease, program=program, halt=halt, **shape)


def add_step(connection, lease, work_id, node, line="", launch=None, rank=0, result=None):
    command = json.dumps(
        {"line": line, "limits": {"RLIMIT_CORE": 0}, "terminal": False, "launch": launch, "rank": rank}
    )
    place = {"job_id": 1, "lease": lease, "node": node, "launch": launch, "rank": rank}
    add(connection, "steps", id=work_id, command=command, result=result, **place)


def test_live_steps_and_launches_go_on_after_the_migration(old):  # noqa: F811
    world = World(2, cores=3)
    job = submit(world, Layout(6, nodes=2), held=True)
    run_step(world, job, "sleep 50", tasks=3)
    world.kill_head()
    lease, *ranks = (run.order.work_id for run in world.launches)

    add_launch(old, lease, 0, ["n1", "n1", "n2", "n2"])
    for rank, (work_id, node) in enumerate(zip(ranks, ("n1", "n1", "n2"), strict=True)):
        add_step(old, lease, work_id, node, launch=0, rank=rank)
    add_step(old, lease, "old-1", "n2", launch=0, rank=3, result=EXITED_3)
    add_launch(old, lease, 1, ["n1"])  # Its SrunProlog runs.
    add_launch(old, lease, 2, ["n1"], halt='{"force":true}')
    packed = base64.b64encode(zlib.compress(b"A=b=c\0EMPTY=\0")).decode()
    add_step(old, lease, "old-2", "n2", f"#environment {packed}\n sleep 9")  # Its order never arrived.
    add_step(old, lease, "old-3", "n2", "exit 3", result=EXITED_3)
    migrate(old, "old")
    for kind in (schema.steps, schema.ranks):
        with world.store.begin():
            world.store.execute(kind.delete())
            world.store.execute(
                kind.insert(), [dict(zip(kind.c.keys(), row, strict=True)) for row in old.execute(select(kind))]
            )

    world.start_head()
    world.advance(1)
    (resent,) = (run.order for run in world.launches[4:])
    assert (resent.work_id, resent.node, resent.inheritance.limits) == ("old-2", "n2", {"RLIMIT_CORE": 0})
    assert (resent.step.line, resent.step.env) == (" sleep 9", {"A": "b=c", "EMPTY": ""})
    assert world.read(recovery.load_step, job, "old-3").result.exit_code == 3
    steps = {each: world.query(step_requests.describe, job, each) for each in ("0", "1", "2", "old-2", "old-3")}
    assert [each for each, step in steps.items() if step.ended] == ["2", "old-3"]
    assert [rank.exit_code for rank in steps["0"].tasks] == [None, None, None, 3]

    world.do(events.CancelStep, job, "0", False)
    assert [rank.exit_code for rank in world.query(step_requests.describe, job, "0").tasks] == [137, 137, 137, 3]
    world.do(events.StartStep, job, "1")
    assert world.launches[-1].order.slurm["SLURM_STEP_ID"] == "1"


def test_the_spooled_order_of_a_rank_is_read():
    world = World()
    world.submit("true")
    order = msgspec.to_builtins(world.launches[0].order, builtin_types=[bytes])
    step = {"line": "", "limits": {}, "terminal": False, "launch": 7, "rank": 2}
    rank = msgspec.msgpack.decode(msgspec.msgpack.encode(order | {"lease": "e0-5", "step": step}), type=Start)
    assert (rank.work_id, rank.attached, rank.step.number, rank.step.rank) == ("e0-5", True, 7, 2)
