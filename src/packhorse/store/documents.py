"""Typed documents by key, for the parts that work beside the scheduler. A new kind needs no table and no migration."""

from collections.abc import Mapping
from typing import Generic, TypeVar

import msgspec
from sqlalchemy import Connection, delete, insert, select

from packhorse.store.schema import documents, to_json

Document = TypeVar("Document")


class Collection(Generic[Document]):
    """Each method is work for `Store.read` or `Store.write`, and several may share one transaction."""

    def __init__(self, name: str, kind: type[Document]) -> None:
        """The name and the fields of `kind` are a stored format: a field that is added later needs a default."""
        self._name, self._decode = name, msgspec.json.Decoder(kind).decode
        self._here = documents.c.collection == name

    def get(self, connection: Connection, key: str) -> Document | None:
        content = connection.scalar(select(documents.c.content).where(self._here, documents.c.key == key))
        return None if content is None else self._decode(content)

    def items(self, connection: Connection, prefix: str = "", *, limit: int | None = None) -> dict[str, Document]:
        """In the order of the keys, as text."""
        key = documents.c.key
        query = select(key, documents.c.content).where(self._here, key >= prefix, key <= f"{prefix}\U0010ffff")
        rows = connection.execute(query.order_by(key).limit(limit))
        return {row.key: self._decode(row.content) for row in rows}

    def put(self, connection: Connection, key: str, document: Document) -> None:
        self.remove(connection, key)
        connection.execute(insert(documents), {"collection": self._name, "key": key, "content": to_json(document)})

    def mirror(self, connection: Connection, changed: Mapping[str, Document | None]) -> None:
        for key, document in changed.items():
            if document is None:
                self.remove(connection, key)
            else:
                self.put(connection, key, document)

    def remove(self, connection: Connection, key: str) -> bool:
        """False if there was none."""
        return connection.execute(delete(documents).where(self._here, documents.c.key == key)).rowcount > 0
