"""Reads the values of a task's inputs or its grid, which are stored apart from its spec, in blocks."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from packhorse.model.spec import grid
from packhorse.store import schema
from packhorse.store.prepared import Selection

_block = schema.inputs.c
_OF_TASK = select(_block.texts).where(_block.job_id == bindparam("job"), _block.task_id == bindparam("task"))
_BLOCK = Selection(_OF_TASK.where(_block.block == bindparam("block")))


def of(connection: Connection, task: Row[Any], numbers: Iterable[int]) -> list[grid.Point]:
    """Those of a sweep over a plain range are empty."""

    @cache
    def block(position: int) -> list[str]:
        row = _BLOCK.first(connection, job=task.job_id, task=task.id, block=position)
        return row.texts if row else []

    def value_at(position: int) -> str:
        return block(position // schema.INPUTS_PER_ROW)[position % schema.INPUTS_PER_ROW]

    spec = task.spec
    has_values = spec.grid or block(0)
    return [grid.point(spec, number, value_at) if has_values else {} for number in numbers]


def values(connection: Connection, task: Row[Any]) -> list[str]:
    blocks = connection.scalars(_OF_TASK.order_by(_block.block), {"job": task.job_id, "task": task.id})
    return [value for texts in blocks for value in texts]
