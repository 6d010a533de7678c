"""What the head keeps of tests and runs. Each function is work for `Store.read` or `Store.write`."""

from collections.abc import Callable, Iterable
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from packhorse.diagnostics.model import DiagnosticFindings, DiagnosticRun, DiagnosticTest, RunFile, Step
from packhorse.diagnostics.progress import Progress
from packhorse.model.errors import InvalidRequest, NotFound
from packhorse.store.documents import Collection

FIRST_CUSTOM_ID = 101
"""The ids below this are kept for built-in tests."""


class _Register(Struct):
    last_test_id: int = FIRST_CUSTOM_ID - 1
    last_run_id: int = 0
    account: str = ""


_REGISTER = Collection("diagnostics", _Register)
_TESTS = Collection("diagnostic-tests", DiagnosticTest)
_RUNS = Collection("diagnostic-runs", DiagnosticRun)
_LIVE = Collection("diagnostic-progress", Progress)
_KEYS = Collection("diagnostic-keys", int)
_FINDINGS = Collection("diagnostic-findings", DiagnosticFindings)
_FILES = Collection("diagnostic-files", RunFile)


def account(connection: Connection) -> str:
    return _register(connection).account


def set_account(connection: Connection, user: str) -> None:
    _REGISTER.put(connection, "", replace(_register(connection), account=user))


def tests(connection: Connection) -> list[DiagnosticTest]:
    return list(_TESTS.items(connection).values())


def add_tests(connection: Connection, new: list[DiagnosticTest], replacing: bool) -> list[DiagnosticTest]:
    """A test that is there already counts as added, so a request may be repeated."""
    register, known, added = _register(connection), tests(connection), []
    for test in new:
        kin = [each for each in known if each.company.lower() == test.company.lower()]
        old = next((each for each in kin if each.alias.lower() == test.alias.lower()), None)
        if namesake := next((each for each in kin if each.name.lower() == test.name.lower() and each is not old), None):
            raise InvalidRequest(f"{test.company} already has a test named {test.name!r}: {namesake.alias}.")
        if old is None:
            register.last_test_id += 1
        test = replace(test, id=old.id if old else register.last_test_id)
        if old and old != test and (old in added or not replacing):
            advice = "" if old in added else " Remove it first, or replace it with /force."
            raise InvalidRequest(f"{test.company} already has a different test with the alias {test.alias}.{advice}")
        _TESTS.put(connection, _key(test.id), test)
        known = [*(each for each in known if each is not old), test]
        added.append(test)
    _REGISTER.put(connection, "", register)
    return added


def remove_test(connection: Connection, test_id: int) -> bool:
    return _TESTS.remove(connection, _key(test_id))


def add_run(connection: Connection, new: DiagnosticRun, progress: Progress, request_key: str | None) -> DiagnosticRun:
    if request_key and (earlier := _KEYS.get(connection, request_key)):
        return run(connection, earlier)
    register = _register(connection)
    new.id = register.last_run_id = register.last_run_id + 1
    _REGISTER.put(connection, "", register)
    _RUNS.put(connection, _key(new.id), new)
    _LIVE.put(connection, _key(new.id), progress)
    if request_key:
        _KEYS.put(connection, request_key, new.id)
    return new


def run(connection: Connection, run_id: int) -> DiagnosticRun:
    found = _RUNS.get(connection, _key(run_id))
    if found is None:
        raise NotFound(f"There is no test run {run_id}.")
    return found


def has_runs(connection: Connection) -> bool:
    return bool(_RUNS.items(connection, limit=1))


def runs(connection: Connection, before: int | None, limit: int) -> list[DiagnosticRun]:
    oldest = next(iter(_RUNS.items(connection, limit=1).values()), None)
    if oldest is None:
        return []
    newest = min(_register(connection).last_run_id, before - 1 if before else 2**53)
    found: list[DiagnosticRun] = []
    for run_id in range(newest, oldest.id - 1, -1):
        if each := _RUNS.get(connection, _key(run_id)):
            found.append(each)
        if len(found) == limit:
            break
    return found


def progress(connection: Connection, run_id: int) -> Progress | None:
    """The progress of a run, or None once it has ended."""
    return _LIVE.get(connection, _key(run_id))


def live_runs(connection: Connection) -> list[tuple[DiagnosticRun, Progress]]:
    return [(run(connection, int(key)), each) for key, each in _LIVE.items(connection).items()]


def amend(
    connection: Connection,
    run_id: int,
    change: Callable[[DiagnosticRun], DiagnosticRun],
    progress: Progress | None = None,
    findings: DiagnosticFindings | None = None,
) -> DiagnosticRun:
    """The run is read in the same transaction, since a request to cancel it may come at any time."""
    changed = change(run(connection, run_id))
    _RUNS.put(connection, _key(run_id), changed)
    if findings:
        _FINDINGS.put(connection, _key(run_id), findings)
    if changed.end_time:
        _LIVE.remove(connection, _key(run_id))
    elif progress:
        _LIVE.put(connection, _key(run_id), progress)
    return changed


def findings(connection: Connection, run_id: int) -> DiagnosticFindings:
    return _FINDINGS.get(connection, _key(run_id)) or DiagnosticFindings()


def add_files(connection: Connection, run_id: int, step: Step, files: dict[str, RunFile]) -> None:
    for name, file in files.items():
        _FILES.put(connection, _folder(run_id, step) + name, file)


def files_of(connection: Connection, run_id: int, step: Step) -> dict[str, RunFile]:
    prefix = _folder(run_id, step)
    return {key.removeprefix(prefix): file for key, file in _FILES.items(connection, prefix).items()}


def folder(connection: Connection, run_id: int, through: Step, names: Iterable[str] = ()) -> dict[str, RunFile]:
    """A node cannot replace what the PreStep left, which the PostStep may be about to execute."""
    layers = {Step.PRE: [Step.PRE], Step.RUN: [Step.RUN, Step.PRE], Step.POST: [Step.RUN, Step.PRE, Step.POST]}
    found: dict[str, RunFile] = {}
    for step in layers[through]:
        if names:
            found |= {name: file for name in names if (file := _FILES.get(connection, _folder(run_id, step) + name))}
        else:
            found |= files_of(connection, run_id, step)
    return found


def purge_oldest(connection: Connection, before: datetime) -> bool:
    """Deletes one run that ended before then, and says whether there was one."""
    candidates = _RUNS.items(connection, limit=10).values()
    old = next((each for each in candidates if each.end_time and each.end_time < before), None)
    if old:
        _RUNS.remove(connection, _key(old.id))
        _FINDINGS.remove(connection, _key(old.id))
        for key in _FILES.items(connection, f"{_key(old.id)}/"):
            _FILES.remove(connection, key)
        for key in [key for key, run_id in _KEYS.items(connection).items() if run_id == old.id]:
            _KEYS.remove(connection, key)
    return old is not None


def _register(connection: Connection) -> _Register:
    return _REGISTER.get(connection, "") or _Register()


def _key(number: int) -> str:
    return f"{number:010}"


def _folder(run_id: int, step: Step) -> str:
    return f"{_key(run_id)}/{step}/"
