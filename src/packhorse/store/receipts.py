"""Corrects the replies that are kept for repeated requests."""

from sqlalchemy import Connection, select, update

from packhorse.model.api import Receipt
from packhorse.store import schema


def of_job(connection: Connection, job_id: int) -> dict[str, Receipt]:
    """By request key."""
    return {row.key: row.receipt for row in connection.execute(select(schema.requests).filter_by(job_id=job_id))}


def amend(connection: Connection, key: str, receipt: Receipt) -> None:
    connection.execute(update(schema.requests).filter_by(key=key).values(receipt=receipt))
