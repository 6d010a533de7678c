"""The few things that SQLite and PostgreSQL spell differently. All other SQL in the store runs on both as it is."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import operators

Expression = sa.ColumnElement[Any]


def is_postgresql(connection: sa.Connection) -> bool:
    return connection.dialect.name == "postgresql"


@compiles(sa.Integer, "postgresql")
def _wide_integer(*_: Any, type_expression: object = None, **__: Any) -> str:
    """Columns have 64 bits, as SQLite's do. An exit code from Windows needs more than 31."""
    return "BIGINT" if isinstance(type_expression, sa.Column) else "INTEGER"


@compiles(sa.Text, "postgresql")
def _plain_text(*_: Any, type_expression: object = None, **__: Any) -> str:
    """Columns sort by code point, as SQLite's do, whatever the server's locale."""
    return 'TEXT COLLATE "C"' if isinstance(type_expression, sa.Column) else "TEXT"


@compiles(sa.UnaryExpression, "sqlite")
def _usual_place_of_nulls(element: Any, compiler: Any, **options: Any) -> str:
    """SQLite sorts NULL as the least value anyway, and before 3.30, as on RHEL 8, it has no words for that."""
    usual = operators.nulls_last_op if getattr(element.element, "modifier", None) is operators.desc_op else None
    if element.modifier is (usual or operators.nulls_first_op):
        return str(compiler.process(element.element, **options))
    return str(compiler.visit_unary(element, **options))


def _as_jsonb(stored: Expression) -> Expression:
    from sqlalchemy.dialects.postgresql import JSONB  # Only now, as a head on SQLite starts faster without it.

    return sa.cast(stored, JSONB)


def text_at(connection: sa.Connection, stored: Expression, field: str) -> Expression:
    """A field of the JSON in a column, or NULL. `field` may be a dotted path."""
    if is_postgresql(connection):
        return _as_jsonb(stored)[tuple(field.split("."))].astext  # type: ignore[no-any-return]
    return sa.func.json_extract(stored, f"$.{field}")


def first_number(connection: sa.Connection, stored: Expression) -> Expression:
    """Of the JSON list in a column."""
    if is_postgresql(connection):
        return sa.cast(_as_jsonb(stored)[0].astext, sa.Integer)
    return sa.func.json_extract(stored, "$[0]")


def lists(connection: sa.Connection, stored: Expression, field: str, word: str) -> Expression:
    """Whether a field that is a list of strings holds the word, in any letter case."""
    if is_postgresql(connection):
        items = sa.func.jsonb_array_elements_text(_as_jsonb(stored)[field]).table_valued("value")
    else:
        items = sa.func.json_each(stored, f"$.{field}").table_valued("value")
    return sa.exists().where(sa.func.lower(items.c.value) == sa.func.lower(word))


def sort_keys(connection: sa.Connection, stored: Expression, field: str, default: int | str | None) -> list[Expression]:
    """Order by a field of unknown type: numbers by their value, and text without regard to letter case."""
    if not is_postgresql(connection):
        return [sa.func.coalesce(text_at(connection, stored, field), default, type_=sa.Text).collate("NOCASE")]
    value = text_at(connection, stored, field)
    if default is not None:
        value = sa.func.coalesce(value, str(default).lower())
    kind = sa.func.jsonb_typeof(_as_jsonb(stored)[tuple(field.split("."))])
    is_number = sa.func.coalesce(kind == "number", sa.literal(type(default) is int, sa.Boolean))
    return [sa.case((is_number, sa.cast(value, sa.Double))), sa.func.lower(value).collate("C")]


def least(one: Any, other: Any) -> Expression:
    return sa.case((one < other, one), else_=other)


def greatest(one: Any, other: Any) -> Expression:
    return sa.case((one > other, one), else_=other)
