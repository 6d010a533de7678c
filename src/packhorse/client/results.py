"""A job's runs as flat rows, fetched a page at a time."""

from collections.abc import Iterator

from msgspec.structs import astuple

from packhorse.client.calls import Client
from packhorse.model.api.results import ResultRow, ResultRows, RowPlace, Value

_OUTCOMES = ResultRow.__struct_fields__[1:]


class ResultTable:
    def __init__(self, client: Client, job_id: int) -> None:
        self._client, self._path = client, f"/jobs/{job_id}/result-rows"
        self._first = self._fetch(RowPlace())
        self.columns = [*self._first.parameters, *_OUTCOMES]

    def rows(self) -> Iterator[list[Value]]:
        """Each has a value for each of the columns."""
        page, names = self._first, self._first.parameters
        while True:
            for row in page.rows:
                yield [*map(row.parameters.get, names), *astuple(row)[1:]]
            if page.next is None:
                return
            page = self._fetch(page.next)

    def dicts(self) -> Iterator[dict[str, Value]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self.rows())

    def _fetch(self, place: RowPlace) -> ResultRows:
        return self._client.transport.call("GET", self._path, ResultRows, place)
