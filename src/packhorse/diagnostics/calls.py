"""A client's calls to /api/v1/diagnostics."""

from collections.abc import Iterator

from packhorse.client import discovery
from packhorse.client.calls import LONG_POLL_SECONDS, Client
from packhorse.diagnostics import model
from packhorse.diagnostics.model import DiagnosticFindings, DiagnosticRun, DiagnosticTest
from packhorse.model import api

_TESTS, _RUNS = "/diagnostics/tests", "/diagnostics/runs"


class Diagnostics:
    def __init__(self, client: Client) -> None:
        self.client, self._call = client, client.transport.call

    def tests(self) -> list[DiagnosticTest]:
        return self._call("GET", _TESTS, list[DiagnosticTest])

    def add_tests(self, request: model.NewDiagnosticTests) -> list[DiagnosticTest]:
        return self._call("POST", _TESTS, list[DiagnosticTest], request)

    def remove_test(self, test_id: int) -> None:
        self.client.change("DELETE", f"{_TESTS}/{test_id}")

    def set_account(self, user: str) -> None:
        self.client.change("PUT", "/diagnostics/account", model.DiagnosticAccount(user=user))

    def start(self, request: model.NewDiagnosticRun, key: str | None = None) -> DiagnosticRun:
        return self._call("POST", _RUNS, DiagnosticRun, request, key=key)

    def runs(self) -> Iterator[DiagnosticRun]:
        before = None
        while page := self._call("GET", _RUNS, list[DiagnosticRun], model.DiagnosticRunFilter(before=before)):
            yield from page
            before = page[-1].id

    def run(self, run_id: int, wait: float = 0) -> DiagnosticRun:
        return self._call("GET", f"{_RUNS}/{run_id}", DiagnosticRun, api.Wait(wait=wait), wait=wait)

    def wait(self, run_id: int) -> DiagnosticRun:
        while not (run := self.run(run_id, LONG_POLL_SECONDS)).end_time:
            pass
        return run

    def cancel(self, run_id: int) -> None:
        self._call("POST", f"{_RUNS}/{run_id}/cancel", DiagnosticRun)

    def findings(self, run_id: int) -> DiagnosticFindings:
        return self._call("GET", f"{_RUNS}/{run_id}/findings", DiagnosticFindings)

    def report(self, run_id: int) -> str:
        return self._call("GET", f"{_RUNS}/{run_id}/report", model.DiagnosticReport).html

    def folder(self, run_id: int, choice: model.RunFileChoice) -> model.RunFolder:
        return self._call("GET", f"{_RUNS}/{run_id}/files", model.RunFolder, choice)

    def deliver(self, run_id: int, delivery: model.RunDelivery) -> None:
        self.client.change("PUT", f"{_RUNS}/{run_id}/files", delivery)


def connect() -> Diagnostics:
    """The head may be away for any time that the task's own limit allows."""
    return Diagnostics(Client(discovery.find(), retry_seconds=float("inf")))
