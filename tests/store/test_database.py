import re

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine, func, select

from packhorse import NotFound, PackhorseError, Sweep, TaskSpec
from packhorse.scheduler import events
from packhorse.store import schema, writes
from packhorse.store.database import SCHEMA_REVISION, migrate, open_database
from tests.support.world import World


def test_the_migrations_build_the_schema_that_the_code_uses(tmp_path):
    """A new database is made without them, so they must also agree on what Alembic does not compare."""
    with create_engine("sqlite://").begin() as migrated, open_database(tmp_path / "db").connect() as new:
        migrate(migrated, "of the test")
        for connection in (migrated, new):
            context = MigrationContext.configure(connection)
            assert (compare_metadata(context, schema.metadata), context.get_current_revision()) == ([], SCHEMA_REVISION)
        assert keys_and_indexes(migrated) == keys_and_indexes(new)


def keys_and_indexes(connection):
    found = {}
    for kind, name, sql in connection.exec_driver_sql("SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL"):
        if kind == "table":
            key = connection.exec_driver_sql(f"SELECT name FROM pragma_table_info('{name}') WHERE pk ORDER BY pk").all()
            found[name] = key, "WITHOUT ROWID" in sql, "AUTOINCREMENT" in sql
        else:
            found[name] = re.sub(r'[\s"]', "", sql)
    return found


@pytest.mark.parametrize(("on_network", "journal"), [(False, "wal"), (True, "truncate")])
def test_every_commit_is_synced_and_a_network_folder_gets_no_wal(tmp_path, on_network, journal):
    with open_database(tmp_path / "db", network_file_system=on_network).connect() as connection:
        modes = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "synchronous")]
    assert modes == [journal, 2]


def test_a_database_from_a_later_release_is_refused(tmp_path):
    with open_database(tmp_path / "db").begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(PackhorseError, match="newer Packhorse"):
        open_database(tmp_path / "db")


@pytest.mark.usefixtures("each_database")
def test_a_purged_job_vanishes_at_once_and_its_rows_go_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(writes, "PURGE_ROWS", 100)
    world = World()
    job = world.submit(TaskSpec("true", inputs=["x"] * 250))
    world.advance(2)
    world.ask(events.PurgeJobs([job]))
    with pytest.raises(NotFound):
        world.job(job)

    def rows(table):
        return world.read(lambda connection: connection.scalar(select(func.count()).select_from(table)))

    left = []
    while world.read(writes.purge_some):
        left.append(rows(schema.subtasks))
    assert left == [150, 50, 0]
    filled = {name for name, table in schema.metadata.tables.items() if rows(table)}
    assert filled == {"cluster", "nodes", "templates", "usage"}
    world.kill_head()
    world.start_head()
    assert world.submit(TaskSpec("true", sweep=Sweep(1, 2))) == job + 1
