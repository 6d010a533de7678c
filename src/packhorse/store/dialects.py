"""The few things that SQLite and PostgreSQL spell differently. All other SQL in the store runs on both as it is."""

from typing import Any

from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Double,
    Integer,
    Text,
    case,
    cast,
    exists,
    func,
    literal,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.compiler import compiles

Expression = ColumnElement[Any]


def is_postgresql(connection: Connection) -> bool:
    return connection.dialect.name == "postgresql"


@compiles(Integer, "postgresql")
def _wide_integer(*_: Any, type_expression: object = None, **__: Any) -> str:
    """Columns have 64 bits, as SQLite's do. An exit code from Windows needs more than 31."""
    return "BIGINT" if isinstance(type_expression, Column) else "INTEGER"


@compiles(Text, "postgresql")
def _plain_text(*_: Any, type_expression: object = None, **__: Any) -> str:
    """Columns sort by code point, as SQLite's do, whatever the server's locale."""
    return 'TEXT COLLATE "C"' if isinstance(type_expression, Column) else "TEXT"


def text_at(connection: Connection, stored: Expression, field: str) -> Expression:
    """A field of the JSON in a column, or NULL. `field` may be a dotted path."""
    if is_postgresql(connection):
        return cast(stored, JSONB)[tuple(field.split("."))].astext  # type: ignore[no-any-return]
    return func.json_extract(stored, f"$.{field}")


def first_number(connection: Connection, stored: Expression) -> Expression:
    """Of the JSON list in a column."""
    if is_postgresql(connection):
        return cast(cast(stored, JSONB)[0].astext, Integer)
    return func.json_extract(stored, "$[0]")


def lists(connection: Connection, stored: Expression, field: str, word: str) -> Expression:
    """Whether a field that is a list of strings holds the word, in any letter case."""
    if is_postgresql(connection):
        items = func.jsonb_array_elements_text(cast(stored, JSONB)[field]).table_valued("value")
    else:
        items = func.json_each(stored, f"$.{field}").table_valued("value")
    return exists().where(func.lower(items.c.value) == func.lower(word))


def sort_keys(connection: Connection, stored: Expression, field: str, default: int | str | None) -> list[Expression]:
    """Order by a field of unknown type: numbers by their value, and text without regard to letter case."""
    if not is_postgresql(connection):
        return [func.coalesce(text_at(connection, stored, field), default, type_=Text).collate("NOCASE")]
    value = text_at(connection, stored, field)
    if default is not None:
        value = func.coalesce(value, str(default).lower())
    kind = func.jsonb_typeof(cast(stored, JSONB)[tuple(field.split("."))])
    is_number = func.coalesce(kind == "number", literal(type(default) is int, Boolean))
    return [case((is_number, cast(value, Double))), func.lower(value).collate("C")]


def least(one: Any, other: Any) -> Expression:
    return case((one < other, one), else_=other)


def greatest(one: Any, other: Any) -> Expression:
    return case((one > other, one), else_=other)
