import os
import select
import subprocess

import pytest

from packhorse.system import syscalls


def test_a_file_in_memory_holds_data_and_is_not_inherited():
    with open(syscalls.memfd_create("test"), "r+b", buffering=0) as file:
        file.write(b"data")
        assert (os.pread(file.fileno(), 9, 0), os.get_inheritable(file.fileno())) == (b"data", False)


def test_a_pidfd_turns_readable_when_its_process_ends():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process, open(syscalls.pidfd_open(process.pid)) as ended:
        assert select.select([ended], [], [], 0)[0] == []
        process.stdin.close()
        assert select.select([ended], [], [], 30)[0] == [ended]
    with pytest.raises(ProcessLookupError):
        syscalls.pidfd_open(process.pid)
