"""Adds the totals of use, mail that is due, and what backfill and fair share must remember."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("backfilled", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("holdings", sa.Column("since", sa.Double()))
    op.execute("UPDATE holdings SET since = (SELECT running_since FROM jobs WHERE jobs.id = holdings.job_id)")
    op.create_table(
        "shares",
        sa.Column("user", sa.Text(), primary_key=True),
        sa.Column("use", sa.Double(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
    )
    op.create_table(
        "notices",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("address", "subject", "text")),
    )
    op.create_table(
        "usage",
        sa.Column("end_hour", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("start_hour", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("user", sa.Text(), primary_key=True),
        sa.Column("project", sa.Text(), primary_key=True),
        sa.Column("node", sa.Text(), primary_key=True),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("core_seconds", "gpu_seconds", "wait_seconds")),
        *(
            sa.Column(name, sa.BigInteger(), nullable=False)
            for name in ("jobs_started", "jobs_ended", "jobs_failed", "runs_failed")
        ),
    )
