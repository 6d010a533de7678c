"""How a hook's script ended, and what it printed for people and for the task."""

import re
from collections.abc import Iterator

from msgspec import Struct

from packhorse.model import text
from packhorse.model.protocol.hooks import ScriptResult, last_lines
from packhorse.model.spec.values import MAX_TEXT

KEPT_BYTES, _TAIL_BYTES = 2**20, 4096
_COMMAND = re.compile(rb"^(export|unset|print) (.*)$", re.MULTILINE)


class Ending(Struct):
    exit_code: int
    failure: str = ""
    stdout: bytes = b""
    """Its first megabyte."""
    stderr: bytes = b""
    """Its last."""
    stdout_tail: bytes = b""
    timed_out: bool = False
    exited: bool = False
    """It ran and chose its own exit code."""

    def result(self, hook: str, script: str, seconds: float) -> ScriptResult:
        return ScriptResult(hook, script, seconds, self.failure[:1024], self.last_output, self.timed_out)

    @property
    def last_output(self) -> str:
        """The last lines that were meant for people, as one."""
        tails = _COMMAND.sub(b"", self.stdout_tail).strip(), self.stderr[-_TAIL_BYTES:]
        return last_lines(b"\n".join(tails))

    def hear_stdout(self, data: bytes) -> None:
        self.stdout += data[: KEPT_BYTES - len(self.stdout)]
        self.stdout_tail = (self.stdout_tail + data)[-_TAIL_BYTES:]

    def hear_stderr(self, data: bytes) -> None:
        self.stderr = (self.stderr + data)[-KEPT_BYTES:]


def commands(stdout: bytes) -> Iterator[tuple[str, str, str | None]]:
    """The `export`, `unset` and `print` lines, as the verb, a name or the text, and the value. Others mean nothing."""
    for verb, rest in _COMMAND.findall(stdout):
        name, equals, value = text.from_bytes(rest).partition("=")
        if verb == b"print":
            yield "print", text.from_bytes(rest), None
        elif b"\0" in rest or not 0 < len(name.strip()) <= 1024 or len(rest) > MAX_TEXT:
            continue
        elif bool(equals) == (verb == b"export"):
            yield verb.decode(), name.strip(), value if equals else None
