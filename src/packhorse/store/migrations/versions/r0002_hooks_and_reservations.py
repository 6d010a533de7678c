"""Adds hook runs, reservations, launches and arrays."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("jobs", sa.Column("element", sa.Text()))
    op.add_column("jobs", sa.Column("array_id", sa.BigInteger()))
    for counter in ("restarts", "exit_status", "step_status", "launch_count"):
        op.add_column("jobs", sa.Column(counter, sa.Integer(), nullable=False, server_default="0"))
    op.add_column("steps", sa.Column("launch", sa.Integer()))
    op.add_column("steps", sa.Column("rank", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("holdings", sa.Column("setup", sa.Text()))
    op.create_table(
        "launches",
        sa.Column("job_id", _ID, primary_key=True, autoincrement=False),
        sa.Column("number", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("lease", sa.Text(), nullable=False),
        sa.Column("program", sa.Text(), nullable=False),
        sa.Column("places", sa.Text(), nullable=False),
        sa.Column("cores_per_task", sa.Integer(), nullable=False),
        sa.Column("gpus", sa.Text(), nullable=False),
        sa.Column("halt", sa.Text()),
    )
    op.create_table(
        "hooks",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("job_id", sa.BigInteger()),
        sa.Column("job_user", sa.Text(), nullable=False),
        sa.Column("command", sa.Text(), nullable=False),
        sa.Column("awaited", sa.Boolean(), nullable=False),
        sa.Column("halt", sa.Text()),
        sa.Column("losses", sa.Integer(), nullable=False),
    )
    op.create_table(
        "reservations",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("terms", sa.Text(), nullable=False),
        sa.Column("begun", sa.Boolean(), nullable=False),
    )
