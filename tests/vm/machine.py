"""A Debian machine in QEMU, with systemd, cgroups of version 2 and no network, in which this tree is installed."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

PROJECT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("PACKHORSE_TEST_VM_CACHE", "~/.cache/packhorse-vm")).expanduser()
_BOOT_SECONDS = 900


class Machine:
    def __init__(self, suite):
        self.folder = CACHE / suite
        self._suite, self._root = suite, self.folder / "root"

    def build(self):
        """The system is made once. Packhorse is installed from outside, which is far quicker than in the emulator."""
        if not (self.folder / "ready").exists():
            subprocess.check_call([PROJECT / "tests/vm/guest/build.sh", self._suite, self.folder, sys.executable])
        shutil.rmtree(source := self._root / "usr/src/packhorse", ignore_errors=True)
        shutil.copytree(PROJECT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(PROJECT / name, source)
        install = "pip install --quiet --no-index --no-deps --no-build-isolation --force-reinstall /usr/src/packhorse"
        subprocess.check_call(
            ["chroot", self._root, *f"/opt/packhorse/bin/{install}".split()], env={"PATH": "/usr/sbin"}
        )
        (disk := self.folder / "disk").unlink(missing_ok=True)
        subprocess.check_call(["mke2fs", "-qt", "ext4", "-d", self._root, disk, "4G"])

    def start(self):
        # Two CPUs show whether a task is kept to one. They share one thread, so the tests take one real core.
        options = """-nodefaults -display none -nic none -daemonize -accel tcg,thread=single -m 2048 -smp 2
            -kernel vmlinuz -initrd initrd -drive file=disk,format=raw,if=virtio,cache=unsafe -pidfile pid
            -serial file:console.log -device virtio-rng -chardev socket,id=agent,path=agent,server=on,wait=off
            -device virtio-serial -device virtserialport,chardev=agent,name=agent"""
        kernel = "console=ttyS0 loglevel=4 systemd.show_status=error mitigations=off cryptomgr.notests no_timer_check"
        subprocess.check_call(["qemu-system-x86_64", *options.split(), "-append", kernel], cwd=self.folder)
        self._await_boot(other_than=None)

    def reboot(self):
        before = self._boot_id()
        self._call("systemctl reboot --no-block", 20)
        self._await_boot(other_than=before)

    def stop(self):
        with suppress(OSError, psutil.NoSuchProcess):
            process = psutil.Process(int((self.folder / "pid").read_text()))
            if process.name().startswith("qemu"):
                process.kill()
        for name in ("pid", "disk"):
            (self.folder / name).unlink(missing_ok=True)

    def sh(self, script, *, succeeds=True, timeout=600):
        """What the script prints, as root under `bash -e`."""
        reply = self._call(script, timeout)
        assert reply, f"the machine does not answer: see {self.folder}/console.log"
        assert (reply["code"] == 0) == succeeds and reply["code"] != 124, (
            f"{script}\n{reply['code']}: {reply['output']}"
        )
        return reply["output"].strip()

    def until(self, condition, seconds=300):
        self.sh(f"until {condition}; do sleep 1; done", timeout=seconds)

    def _call(self, script, timeout):
        key = uuid.uuid4().hex
        with socket.socket(socket.AF_UNIX) as link, suppress(TimeoutError, ConnectionError):
            link.settimeout(timeout + 10)
            link.connect(str(self.folder / "agent"))
            link.sendall(b"\n%s\n" % json.dumps({"id": key, "script": script, "timeout": timeout}).encode())
            for line in link.makefile("rb"):
                if key.encode() in line:  # Others are left from a call that was given up.
                    return json.loads(line)
        return None

    def _boot_id(self):
        script = "systemctl is-system-running --wait > /dev/null || true; cat /proc/sys/kernel/random/boot_id"
        reply = self._call(script, 10)
        return reply["output"] if reply and reply["code"] == 0 else None

    def _await_boot(self, other_than):
        deadline = time.monotonic() + _BOOT_SECONDS
        while self._boot_id() in (None, other_than):
            assert time.monotonic() < deadline, f"the machine does not boot: see {self.folder}/console.log"
            time.sleep(1)
