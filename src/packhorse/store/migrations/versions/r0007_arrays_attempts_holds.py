"""Adds holds, suspension and signals, and keeps steps, superseded runs and the earlier lives of jobs."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _add_job_control()
    _add_arrays()
    _bind_steps()
    _date_outages()
    _keep_attempts()
    _keep_lives()
    _keep_results()
    _gather_rank_figures()
    _mark_refusals()


def _add_job_control() -> None:
    op.add_column("jobs", sa.Column("hold", sa.Text()))
    op.add_column("jobs", sa.Column("suspension", sa.Text()))
    op.add_column("jobs", sa.Column("stopped_by", sa.Text()))
    op.add_column("jobs", sa.Column("warned", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("mailed_percent", _INTEGER, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("not_before", sa.Double()))
    op.add_column("jobs", sa.Column("stranded", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("leases", sa.Column("signals", sa.Text()))  # NULL marks those whose runners can take none.
    op.add_column("steps", sa.Column("signals", sa.Text(), nullable=False, server_default="[]"))


def _mark_refusals() -> None:
    op.add_column("audit", sa.Column("refused", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_index("audit_by_user", "audit", ["user", "refused", "time"])


def _bind_steps() -> None:
    op.add_column("steps", sa.Column("cores", sa.Text(), nullable=False, server_default="{}"))


def _date_outages() -> None:
    op.add_column("nodes", sa.Column("outage_user", sa.Text(), nullable=False, server_default=""))
    op.add_column("nodes", sa.Column("outage_time", sa.Double()))


def _keep_attempts() -> None:
    for name in ("read_bytes", "written_bytes", "peak_gpu_memory_kb", "signal", "life", "grown_mb"):
        op.add_column("subtasks", sa.Column(name, _INTEGER, nullable=False, server_default="0"))
    op.add_column("subtasks", sa.Column("gpu_seconds", sa.Double(), nullable=False, server_default="0"))
    op.execute(
        "UPDATE subtasks SET life = (SELECT restarts FROM jobs WHERE jobs.id = subtasks.job_id) "
        "WHERE job_id IN (SELECT id FROM jobs WHERE restarts > 0)"
    )
    op.add_column("leases", sa.Column("step_totals", sa.Text()))
    op.add_column("leases", sa.Column("claims", sa.Text()))
    op.add_column("steps", sa.Column("start_time", sa.Double()))
    op.create_table(
        "attempts",
        sa.Column("sequence", _INTEGER, primary_key=True),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        *(sa.Column(name, _INTEGER, nullable=False) for name in ("task_id", "number", "life", "signal")),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("lease", "state", "error_message", "nodes")),
        sa.Column("end_cause", sa.Text()),
        sa.Column("exit_code", sa.BigInteger()),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("start_time", "seconds")),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("user_seconds", "kernel_seconds")),
        sa.Column("peak_memory_kb", sa.BigInteger(), nullable=False),
        *(
            sa.Column(name, _INTEGER, nullable=False, server_default="0")
            for name in ("read_bytes", "written_bytes", "peak_gpu_memory_kb")
        ),
        sa.Column("gpu_seconds", sa.Double(), nullable=False, server_default="0"),
        sa.Column("kind", sa.Text(), nullable=False, server_default="Run"),
        *(sa.Column(name, sa.Text(), nullable=False, server_default="") for name in ("step", "name")),
        sa.Column("ranks", _INTEGER, nullable=False, server_default="1"),
        sa.Column("largest_rank", sa.Text()),
    )
    op.create_index("attempts_by_job", "attempts", ["job_id", "sequence"])
    columns = (
        "job_id, task_id, number, life, signal, lease, state, error_message, nodes, end_cause, exit_code, "
        "start_time, seconds, user_seconds, kernel_seconds, peak_memory_kb"
    )
    op.execute(
        f"INSERT INTO attempts ({columns}) SELECT {columns} FROM subtasks WHERE state = 'Queued' AND lease IS NOT NULL"
    )


def _keep_results() -> None:
    op.add_column("subtasks", sa.Column("result", sa.Text()))


def _keep_lives() -> None:
    op.add_column("jobs", sa.Column("holding", sa.Text()))
    op.create_table(
        "lives",
        sa.Column("sequence", _INTEGER, primary_key=True),
        sa.Column("job_id", sa.BigInteger(), nullable=False),
        *(sa.Column(name, _INTEGER, nullable=False) for name in ("number", "exit_status")),
        sa.Column("submit_time", sa.Double()),
        sa.Column("end_time", sa.Double(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("state", "holding")),
        sa.Column("end_cause", sa.Text()),
    )
    op.create_index("lives_by_job", "lives", ["job_id", "sequence"])


def _gather_rank_figures() -> None:
    """Three items of a result have become one."""
    ranks = sa.table("ranks", sa.column("work_id"), sa.column("result"))
    for work_id, text in op.get_bind().execute(sa.select(ranks).where(ranks.c.result.is_not(None))).all():
        items = json.loads(text)
        items[6:9] = [dict(zip(("user_seconds", "kernel_seconds", "peak_memory_kb"), items[6:9], strict=True))]
        op.execute(ranks.update().where(ranks.c.work_id == work_id).values(result=json.dumps(items)))


def _add_arrays() -> None:
    """The elements of earlier arrays stay jobs of their own."""
    op.add_column("jobs", sa.Column("awaited_arrays", sa.Text(), nullable=False, server_default="[]"))
    op.create_table(
        "element_ranges",
        sa.Column("last_id", _INTEGER, primary_key=True, autoincrement=False),
        *(sa.Column(name, _INTEGER, nullable=False) for name in ("first_id", "first_index", "step", "job_id")),
    )
    op.create_index("element_ranges_by_job", "element_ranges", ["job_id"])
    arrays = op.create_table(
        "arrays",
        sa.Column("id", _INTEGER, primary_key=True, autoincrement=False),
        *(sa.Column(name, _INTEGER, nullable=False) for name in ("first_id", "count", "unsuccessful")),
        sa.Column("has_output", sa.Boolean(), nullable=False),
    )
    ran = "EXISTS (SELECT 1 FROM tasks WHERE tasks.job_id = jobs.id AND tasks.start_time IS NOT NULL)"
    counted = sa.text(
        "SELECT array_id, last_id, element, unsuccessful, silent FROM (SELECT max(id) AS last_id, "
        "count(CASE WHEN state IN ('Failed', 'Canceled') THEN 1 END) AS unsuccessful, "
        f"count(CASE WHEN end_time IS NULL OR NOT {ran} THEN 1 END) AS silent "
        "FROM jobs WHERE array_id IS NOT NULL GROUP BY array_id) AS counts JOIN jobs ON jobs.id = last_id"
    )
    rows = []
    for array_id, last_id, text, unsuccessful, silent in op.get_bind().execute(counted).all():
        element = json.loads(text)
        count = element["count"]
        # An array once had the id of its first job.
        named_for_first = last_id > array_id or (last_id, element["index"]) == (array_id, element["first"])
        first_id = array_id if named_for_first else array_id - count + 1
        rows.append(dict(zip(arrays.c.keys(), (array_id, first_id, count, unsuccessful, silent < count), strict=True)))
    op.bulk_insert(arrays, rows)
