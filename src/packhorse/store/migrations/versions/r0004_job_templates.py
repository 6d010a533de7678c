"""Adds job templates, and what a job must remember for its own."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("stated", sa.Text()))
    op.add_column("jobs", sa.Column("ceiling", sa.Integer()))
    op.create_table(
        "templates",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("template", sa.Text(), nullable=False),
        sa.Column("access", sa.Text(), nullable=False),
        sa.Column("create_time", sa.Double()),
        sa.Column("change_time", sa.Double()),
    )
