"""Makes steps of `launches` and of the old steps that belonged to none, and a rank of every old step.

A rank keeps the old step's id, by which its node knows it.
"""

import binascii
import json
import zlib
from contextlib import suppress

import sqlalchemy as sa
from alembic import op

from packhorse.model import text

revision = "0007"
down_revision = "0006"

_INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_PACKED = "#environment "


def upgrade() -> None:
    op.execute("ALTER TABLE jobs RENAME COLUMN launch_count TO step_count")
    op.create_table(
        "ranks",
        sa.Column("work_id", sa.Text(), primary_key=True),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column("step_id", sa.Text(), nullable=False),
        sa.Column("number", _INTEGER, nullable=False),
        sa.Column("result", sa.Text()),
    )
    op.create_index("ranks_by_step", "ranks", ["job_id", "step_id"])
    op.execute("INSERT INTO ranks SELECT id, job_id, coalesce(CAST(launch AS TEXT), id), rank, result FROM steps")
    lone = (
        op.get_bind().execute(sa.text("SELECT job_id, id, lease, node, command FROM steps WHERE launch IS NULL")).all()
    )
    op.drop_table("steps")
    steps = op.create_table(
        "steps",
        sa.Column("job_id", _INTEGER, primary_key=True, autoincrement=False),
        sa.Column("id", sa.Text(), primary_key=True),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("lease", "streams", "program", "places")),
        sa.Column("cores_per_task", _INTEGER, nullable=False),
        sa.Column("gpus", sa.Text(), nullable=False),
        sa.Column("halt", sa.Text()),
    )
    op.execute(
        "INSERT INTO steps SELECT job_id, CAST(number AS TEXT), lease, 'Attached', program, places, cores_per_task, "
        "gpus, halt FROM launches"
    )
    op.drop_table("launches")
    for job_id, step_id, lease, node, command in lone:
        row = job_id, step_id, lease, "Captured", _program(command), json.dumps([node]), 0, "{}", None
        op.execute(steps.insert().values(row))


def _program(command: str) -> str:
    """MPICH's agent put its variables into a comment before the line."""
    old = json.loads(command)
    line, env = old["line"], {}
    if line.startswith(_PACKED):
        packed, _, rest = line.removeprefix(_PACKED).partition("\n")
        with suppress(ValueError, zlib.error):
            environ = text.from_bytes(zlib.decompressobj().decompress(binascii.a2b_base64(packed), 2**22))
            pairs = (entry.partition("=") for entry in environ.split("\0"))
            line, env = (
                rest,
                {name: value for name, _, value in pairs if 0 < len(name) <= 1024 and len(value) <= 131_000},
            )
    return json.dumps({"arguments": [line], "env": env, "limits": old.get("limits", {})})
