"""How a hook's script ended, and what it printed for people and for the task."""

import re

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
    """The first megabyte."""
    stderr: bytes = b""
    """The last megabyte."""
    stdout_tail: bytes = b""
    timed_out: bool = False
    exited: bool = False
    """Whether the script ran and chose its own exit code."""

    def result(self, hook: str, script: str, seconds: float) -> ScriptResult:
        return ScriptResult(hook, script, seconds, self.failure[:1024], self.last_output, self.timed_out)

    @property
    def last_output(self) -> str:
        """The last lines that were meant for people, as one."""
        tails = _COMMAND.sub(b"", self.stdout_tail).strip(), self.stderr[-_TAIL_BYTES:]
        return last_lines(b"\n".join(tails))

    @property
    def printed(self) -> bytes:
        """The text of the `print` lines, which is for the task's output."""
        return b"".join(rest + b"\n" for verb, rest in _COMMAND.findall(self.stdout) if verb == b"print")

    @property
    def exports(self) -> dict[str, str | None]:
        """The variables of the `export` lines, and None for those of `unset`. A line that is faulty means nothing."""
        found: dict[str, str | None] = {}
        for verb, rest in _COMMAND.findall(self.stdout):
            name, equals, value = text.from_bytes(rest).partition("=")
            sound = b"\0" not in rest and 0 < len(name.strip()) <= 1024 and len(rest) <= MAX_TEXT
            if sound and verb == (b"export" if equals else b"unset"):
                found[name.strip()] = value if equals else None
        return found

    def complaint(self, hook: str, script: str) -> bytes:
        """What an epilog adds to the task's standard error."""
        return self.stderr + text.to_bytes(f"{hook} {script} failed: {self.failure}\n" if self.failure else "")

    def hear_stdout(self, data: bytes) -> None:
        self.stdout += data[: KEPT_BYTES - len(self.stdout)]
        self.stdout_tail = (self.stdout_tail + data)[-_TAIL_BYTES:]

    def hear_stderr(self, data: bytes) -> None:
        self.stderr = (self.stderr + data)[-KEPT_BYTES:]
