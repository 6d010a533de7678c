"""Adds a column for each fact that only a sentence told, and makes steps with ranks of launches and the old steps."""

import binascii
import json
import re
import zlib
from contextlib import suppress

import sqlalchemy as sa
from alembic import op

from packhorse.model.text import from_bytes

revision = "0006"
down_revision = "0005"

# Patterns for LIKE. The first that matches counts, so those that go on to quote other text come first.
_JOB_CAUSES = {
    "Canceled by %": "Request",
    "Finished by %": "Request",
    "Its run time was used up.": "TimeLimit",
    "Task % failed.%": "TaskFailure",
    "In task % failed.": "TaskFailure",
    "It was preempted by job %": "Preemption",
    "It lost %, and JobRetryCount is used up.%": "NodeFailure",
    "The activation filter failed it.%": "Refusal",
    "The submission filter refused it.%": "Refusal",
    "Its parent job % has been purged.": "Dependency",
    "Its reservation % ended before it could start.": "Reservation",
    "Its client has been silent %": "ClientGone",
    "JobRetryCount is used up.%": "NodeSetUp",
    "Too few nodes are left, because Node Preparation %": "NodeSetUp",
    "Its console on %": "NodeSetUp",
    "BatchStartTimeout ran out.%": "NodeSetUp",
    "Prolog%": "NodeSetUp",
    "% tasks failed: %": "TaskFailure",
}
_RUN_CAUSES = {
    "Exit code %": "ExitCode",
    "Its client ended with %": "ExitCode",
    "The cluster was stopped.%": "Shutdown",
    **{pattern: cause for pattern, cause in _JOB_CAUSES.items() if cause in ("Request", "Preemption")},
    **{f"The job was stopped. {pattern}": cause for pattern, cause in _JOB_CAUSES.items()},
    "On %: its run time of % was used up.": "TimeLimit",
    "On %: it was killed for using more than its memory limit %": "OutOfMemory",
    "On %: The node %": "NodeFailure",
    "On %: Its allocation ended.%": "NodeFailure",
}
_DRAIN_SOURCES = {
    "HealthCheckProgram: %": "HealthCheck",
    "Prolog % for job % failed after %": "Prolog",
    "Epilog % for job % failed after %": "Epilog",
    "%": "Request",
}
_LAST_OUTPUT = " Last output: "
_UNDECIDED = "The job still waits for the submission filter, which may yet refuse it."
_INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_PACKED = "#environment "


def upgrade() -> None:
    _add_code("jobs", "end_cause", "error_message", _JOB_CAUSES)
    op.execute(
        "UPDATE jobs SET end_cause = 'Refusal' "
        "WHERE state = 'Failed' AND start_time IS NULL AND end_cause IS NULL AND error_message != ''"
    )
    _add_code("subtasks", "end_cause", "error_message", _RUN_CAUSES)
    _add_code("nodes", "drained_by", "reason", _DRAIN_SOURCES)
    _add_symptoms()
    _split_history()
    _mark_undecided_receipts()
    _make_steps_and_ranks()


def _add_code(table: str, name: str, source: str, codes: dict[str, str]) -> None:
    op.add_column(table, sa.Column(name, sa.Text()))
    sentence = sa.column(source, sa.Text())
    rows = sa.table(table, sa.column(name), sentence)
    # SQLite's LIKE ignores case, so the pattern's first words are compared as well.
    starts = {pattern: pattern.partition("%")[0] for pattern in codes}
    cases = (
        (sentence.like(pattern) & (sa.func.substr(sentence, 1, len(starts[pattern])) == starts[pattern]), code)
        for pattern, code in codes.items()
    )
    op.execute(rows.update().where(sentence != "").values({name: sa.case(*cases)}))


def _add_symptoms() -> None:
    op.add_column("subtasks", sa.Column("symptom", sa.Text()))
    connection, after = op.get_bind(), 0
    failed = sa.text(
        "SELECT sequence, nodes, error_message FROM subtasks "
        "WHERE state = 'Failed' AND sequence > :after ORDER BY sequence LIMIT 10000"
    )
    while rows := connection.execute(failed, {"after": after}).all():
        symptoms = [{"key": key, "symptom": _without_node(message, nodes)} for key, nodes, message in rows]
        connection.execute(sa.text("UPDATE subtasks SET symptom = :symptom WHERE sequence = :key"), symptoms)
        after = rows[-1].sequence


def _without_node(message: str, nodes: str) -> str:
    name = re.escape(nodes.partition(" ")[0])
    return re.sub(rf"^On {name}: | on {name}(?=\.( |$))", "", message)


def _split_history() -> None:
    op.add_column("history", sa.Column("output", sa.Text(), nullable=False, server_default=""))
    find = "strpos" if op.get_bind().dialect.name == "postgresql" else "instr"
    place = f"{find}(text, :mark)"
    split = (
        f"UPDATE history SET text = substr(text, 1, {place} - 1), "
        f"output = substr(text, {place} + {len(_LAST_OUTPUT)}) WHERE {place} > 0"
    )
    op.execute(sa.text(split).bindparams(mark=_LAST_OUTPUT))


def _mark_undecided_receipts() -> None:
    requests = sa.table("requests", sa.column("key"), sa.column("receipt", sa.Text()))
    for key, text in op.get_bind().execute(requests.select().where(requests.c.receipt.contains(_UNDECIDED))).all():
        receipt = json.loads(text)
        notes = [note for note in receipt.get("notes", []) if note != _UNDECIDED]
        marked = receipt | {"notes": notes, "undecided": notes != receipt.get("notes", [])}
        op.execute(requests.update().where(requests.c.key == key).values(receipt=json.dumps(marked)))


def _make_steps_and_ranks() -> None:
    """A rank keeps the id of the old step that it was, by which its node knows it."""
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
    unlaunched = sa.text("SELECT job_id, id, lease, node, command FROM steps WHERE launch IS NULL")
    lone = op.get_bind().execute(unlaunched).all()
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
            environ = from_bytes(zlib.decompressobj().decompress(binascii.a2b_base64(packed), 2**22))
            pairs = (entry.partition("=") for entry in environ.split("\0"))
            env = {name: value for name, _, value in pairs if 0 < len(name) <= 1024 and len(value) <= 131_000}
            line = rest
    return json.dumps({"arguments": [line], "env": env, "limits": old.get("limits", {})})
