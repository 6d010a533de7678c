"""Adds holds, suspension and signals."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    _add_job_control()


def _add_job_control() -> None:
    op.add_column("jobs", sa.Column("hold", sa.Text()))
    op.add_column("jobs", sa.Column("suspension", sa.Text()))
    op.add_column("jobs", sa.Column("warned", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("not_before", sa.Double()))
    op.add_column("leases", sa.Column("signals", sa.Text()))  # NULL marks those whose runners can take none.
    op.add_column("steps", sa.Column("signals", sa.Text(), nullable=False, server_default="[]"))
