"""The files by which a run tells its result, and by which a later run knows that its work is done.

A runner calls these as the job's user, on both systems.
"""

import json
import os
import shutil
import stat
from contextlib import suppress
from typing import Any

import msgspec

from packhorse.model import text
from packhorse.model.protocol.messages import AttemptResult, Outcome, Start
from packhorse.model.spec.grammar import exit_code_spans
from packhorse.model.spec.grid import Point
from packhorse.model.spec.syntaxes import syntax_of
from packhorse.model.spec.values import MAX_RESULT_BYTES
from packhorse.node.refusals import LaunchError
from packhorse.system.products import Product

RESULT_VARIABLE = "PACKHORSE_RESULT"
_FLAGS = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_NOCTTY", "O_BINARY"))
_DEEPEST = 20


class AlreadyDone(Exception):
    """The run's product exists, so it is not to start. The argument is the path."""


class RunFiles:
    """Those of one attempt."""

    def __init__(self, order: Start, number: int, folder: str) -> None:
        """`folder` is the user's own, and is empty if the work reports nothing."""
        self._order, self._number, self._attempt = order, number, f"{order.work_id}.{number}"
        self._result = folder and f"{folder}{os.sep}{self._attempt}.json"
        self._product: Product | None = None

    @property
    def variables(self) -> dict[str, str]:
        return {RESULT_VARIABLE: self._result} if self._result else {}

    def begin(self, point: Point, workdir: str) -> None:
        """Raises AlreadyDone, or else marks the product as unfinished."""
        spec = self._order.task
        if not spec.skip_existing or self._order.step:
            return
        path = syntax_of(spec).fill(spec.skip_existing, self._number, point)
        product = Product(*map(text.unescape, (workdir, spec.skip_existing, path)))
        try:
            if product.is_finished():
                raise AlreadyDone(path)
            product.begin(self._attempt)
        except OSError as error:
            raise LaunchError(f"cannot mark {path} as unfinished: {error.strerror}.") from None
        self._product = product

    def conclude(self, ended: AttemptResult) -> None:
        """Once all of its processes have gone."""
        if self._result:
            _take_result(text.unescape(self._result), ended)
        if self._product:
            with suppress(OSError):  # The mark then stays, which at worst costs a run.
                self._product.end(self._attempt, succeeded=self._succeeded(ended))

    def _succeeded(self, ended: AttemptResult) -> bool:
        if ended.outcome is not Outcome.EXITED or ended.exit_code is None or ended.result_fault:
            return False
        return any(
            low <= ended.exit_code <= high for low, high in exit_code_spans(self._order.task.valid_exit_codes or "0")
        )


def _take_result(path: str, ended: AttemptResult) -> None:
    if not os.path.lexists(path):  # Where the folder is out of the user's reach, the run cannot have written either.
        return
    try:
        ended.result = _read(path)
    except OSError as error:
        ended.result_fault = f"${RESULT_VARIABLE} cannot be read: {error.strerror}."
    except ValueError as error:
        ended.result_fault = f"${RESULT_VARIABLE} {str(error)[:300]}."
    remove(path)


def remove(path: str) -> None:
    """Whatever a run has put there, without following a link."""
    try:
        os.unlink(path)
    except OSError:
        with suppress(RecursionError):  # A tree may be deeper than Python can follow.
            shutil.rmtree(path, ignore_errors=True)


def _read(path: str) -> str:
    """The object, as compact JSON. A ValueError says what is wrong with the file."""
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise ValueError("is not a plain file")
    file = os.open(path, _FLAGS)
    try:
        data = os.read(file, MAX_RESULT_BYTES + 1)
    finally:
        os.close(file)
    if not data.strip():
        raise ValueError("is empty")
    if len(data) > MAX_RESULT_BYTES or len(compact := _compact(data)) > MAX_RESULT_BYTES:
        raise ValueError(f"is larger than the limit of {MAX_RESULT_BYTES // 1024} KiB")
    return compact.decode()


def _compact(data: bytes) -> bytes:
    try:
        found = _parsed(data)
        if not isinstance(found, dict):
            raise TypeError("holds JSON that is not an object")
        if data.count(b"{") + data.count(b"[") > _DEEPEST and _depth(found) > _DEEPEST:
            raise RecursionError
        return msgspec.json.encode(found)  # NaN and the infinities become null.
    except TypeError as error:
        raise ValueError(error) from None
    except RecursionError:
        raise ValueError(f"is nested more than {_DEEPEST} deep") from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def _parsed(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)  # It is slower, but takes PowerShell's UTF-16 and Python's NaN.


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(item) for item in items if isinstance(item, dict | list)), default=0)
