"""What a database of revision 0005 told only in a sentence is a code once it has been migrated."""

import json

import pytest
from alembic import command, config
from sqlalchemy import column as named
from sqlalchemy import create_engine, insert, select, table

from packhorse.model.api import Receipt
from packhorse.store import schema
from packhorse.store.database import migrate
from packhorse.store.postgres import engine_for, parse
from tests.support import postgres

BLANKS = {"TEXT": "", "BLOB": b"", "BOOLEAN": False}


@pytest.fixture(params=["sqlite", "postgresql"])
def old(request):
    on_sqlite = request.param == "sqlite"
    engine = create_engine("sqlite://") if on_sqlite else engine_for(parse(postgres.shared_server().new_database()))
    with engine.begin() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "packhorse.store:migrations")
        command.upgrade(settings, "0005")
        yield connection
    engine.dispose()


def put(connection, kind, **values):
    required = (each for each in kind.columns if not each.nullable and each.server_default is None)
    row = {each.name: BLANKS.get(str(each.type), 0) for each in required} | values
    connection.execute(insert(table(kind.name, *map(named, row))), row)


def read(connection, *columns):
    return list(map(tuple, connection.execute(select(*columns).order_by(*columns[0].table.primary_key))))


def test_old_sentences_become_codes(old):
    jobs = {
        "Its run time was used up.": "TimeLimit",
        "Canceled by ann: Its run time was used up.": "Request",
        "Task 3.1 failed.": "TaskFailure",
        "": None,
    }
    runs = {
        "Exit code 3 on n1.": ("ExitCode", "Exit code 3."),
        "On n1: The node became unreachable.": ("NodeFailure", "The node became unreachable."),
        "On n1: it was killed for using more than its memory limit of 9 MB.": (
            "OutOfMemory",
            "it was killed for using more than its memory limit of 9 MB.",
        ),
        "The cluster was stopped. The task is not rerunnable.": (
            "Shutdown",
            "The cluster was stopped. The task is not rerunnable.",
        ),
    }
    drains = {
        "HealthCheckProgram: hot (/check, exit code 1)": "HealthCheck",
        "healthcheckprogram: is broken, says Ann": "Request",
        "Prolog /p for job 1 failed after 0.10 s: exit code 1.": "Prolog",
        "": None,
    }
    for key, message in enumerate(jobs, 1):
        put(old, schema.jobs, id=key, error_message=message)
    for key, message in enumerate(runs, 1):
        put(old, schema.subtasks, sequence=key, number=key, state="Failed", nodes="n1 2", error_message=message)
    for key, reason in enumerate(drains):
        put(old, schema.nodes, name=f"n{key}", reason=reason)
    put(old, schema.history, id=1, text="Prolog failed. Last output: a Last output: b")
    put(old, schema.history, id=2, text="Started")
    notes = ["The job still waits for the submission filter, which may yet refuse it."]
    put(old, schema.requests, receipt=json.dumps({"job_id": 1, "notes": notes}))

    migrate(old, "of the test")

    assert read(old, schema.jobs.c.error_message, schema.jobs.c.end_cause) == list(jobs.items())
    assert read(old, schema.subtasks.c.end_cause, schema.subtasks.c.symptom) == list(runs.values())
    assert read(old, schema.nodes.c.reason, schema.nodes.c.drained_by) == list(drains.items())
    assert read(old, schema.history.c.text, schema.history.c.output) == [
        ("Prolog failed.", "a Last output: b"),
        ("Started", ""),
    ]
    assert read(old, schema.requests.c.receipt) == [(Receipt(1, undecided=True),)]
