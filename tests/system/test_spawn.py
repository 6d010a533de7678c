"""Each Python uses one of two ways to start a task, and they must be alike."""

import errno
import os

import pytest

from packhorse.node.posix.process import spawn

pytestmark = pytest.mark.parametrize("start", [spawn.spawn, spawn.by_subprocess], ids=["chosen", "fallback"])


def test_a_program_gets_its_words_variables_and_streams_and_a_session_and_is_left_to_be_reaped(start, tmp_path):
    script = b'read line; echo "$0 $line $COLOUR $(/usr/bin/cut -d" " -f6 /proc/$$/stat)"; echo bad >&2; exit 3'
    (tmp_path / "in").write_text("fed\n")
    with open(tmp_path / "in") as stdin, open(tmp_path / "out", "w") as out:
        streams = {0: stdin.fileno(), 1: out.fileno(), 2: out.fileno()}
        pid = start(streams, b"/bin/sh", [b"named", b"-c", script], {b"COLOUR": b"green"})
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
    assert (tmp_path / "out").read_text() == f"named fed green {pid}\nbad\n"


def test_a_program_that_cannot_run_raises_the_cause(start, tmp_path):
    (tmp_path / "plain").write_text("echo")
    (tmp_path / "plain").chmod(0o755)
    for name, number in (("missing", errno.ENOENT), ("plain", errno.ENOEXEC)):
        with pytest.raises(OSError) as raised:
            start({}, bytes(tmp_path / name), [b"x"], {})
        assert raised.value.errno == number
