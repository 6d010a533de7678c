"""Copies a whole cluster from one database to another, of either kind."""

from sqlalchemy import Connection, Text, func, select, text, type_coerce

from packhorse.store import schema
from packhorse.store.dialects import is_postgresql
from packhorse.store.prepared import Insertion

_ROWS_AT_ONCE = 2000


def copy_all(source: Connection, target: Connection) -> None:
    """Both have the present schema, and the target is empty."""
    for table in schema.metadata.sorted_tables:
        # JSON is carried as its text, so that nothing depends on this version's reading of it.
        columns = [type_coerce(each, Text) if isinstance(each.type, schema.Json) else each for each in table.columns]
        insertion = Insertion(table)
        for rows in source.execute(select(*columns).execution_options(yield_per=_ROWS_AT_ONCE)).partitions():
            insertion.run_encoded(target, list(map(tuple, rows)))
        if (serial := table.autoincrement_column) is not None and is_postgresql(target):
            last = source.scalar(select(func.max(serial))) or 0
            target.execute(select(func.setval(func.pg_get_serial_sequence(table.name, serial.name), last + 1, False)))
    _keep_sequence(source, target)


def _keep_sequence(source: Connection, target: Connection) -> None:
    """A reader may remember the sequence number of a result that has since been erased."""
    if is_postgresql(target):
        last = source.scalar(text("SELECT seq FROM sqlite_sequence WHERE name = 'subtasks'")) or 0
        target.execute(select(func.setval(func.pg_get_serial_sequence("subtasks", "sequence"), last + 1, False)))
        target.execute(text(f"ANALYZE {', '.join(schema.metadata.tables)}"))
