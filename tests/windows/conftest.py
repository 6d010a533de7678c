"""A Linux head and node, and a Windows machine under Wine that has joined them."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import packhorse
from tests.support.cluster import is_alive, needs_program, wait_until
from tests.support.site import Site

PYTHON = r"C:\packhorse\Scripts\python.exe"
# Wine gives a service ten seconds to start, which a busy machine can overrun.
PATIENT_REGISTRY = r"""WINE REGISTRY Version 2
#arch=win64

[System\\CurrentControlSet\\Control]
"ServicesPipeTimeout"="120000"
"""


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Windows:
    """Its own account is named after the account that runs the tests, which is root."""

    python = PYTHON

    def __init__(self, site, base_python):
        self.site, self.prefix, self._base_python, self.manager = site, site.folder / "wine", base_python, None
        self.c = self.prefix / "drive_c"
        self.bare_python = windows_path(base_python), "-S"  # It starts sooner.
        unset = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PACKHORSE_HOME", "PACKHORSE_SYSTEM_DIR", "DISPLAY"
        self.env = dict.fromkeys(unset, "") | {
            "HOME": str(site.folder),
            "LC_ALL": "C.UTF-8",
            "WINEPREFIX": str(self.prefix),
            "WINEARCH": "win64",
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
        }

    def boot(self):
        self.prefix.mkdir()
        (self.prefix / "system.reg").write_text(PATIENT_REGISTRY)
        # Wine's own processes would keep a pipe open. They wait five minutes for more work, should `close` not come.
        for words in (("wineserver", "-p300"), ("wine", "winecfg", "-v", "win10")):
            self.site.popen(*words, env=self.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait(150)
        self.run(self._base_python, "-m", "venv", "--without-pip", "--system-site-packages", r"C:\packhorse")
        source = Path(packhorse.__file__).parent.parent
        (self.c / "packhorse/Lib/site-packages/packhorse.pth").write_text(windows_path(source))
        (self.prefix / "dosdevices/unc/files").mkdir(parents=True)
        (self.prefix / "dosdevices/unc/files/share").symlink_to(self.site.work)

    def run(self, *words, env=None, **options):
        return self.site.run("wine", *words, env=self.env | (env or {}), **{"cwd": self.c, "stdin": b""} | options)

    def packhorse(self, *words, **options):
        return self.run(PYTHON, "-m", "packhorse", *words, **options)

    def script(self, name, content):
        """Writes a file to C:\\, and returns its path there."""
        (self.c / name).write_text(content, newline="\r\n")
        return f"C:\\{name}"

    def read(self, name):
        """The text of a file below C:\\, which is empty until the file exists."""
        return path.read_text().strip() if (path := self.c / name).exists() else ""

    def start_manager(self, *options):
        """Python cannot start under Wine with a file for its output, so that goes through `cat`."""
        words = "wine", PYTHON, "-m", "packhorse", "join", *options
        self.manager = self.site.popen(*words, env=self.env, stdin=subprocess.PIPE, stderr=subprocess.STDOUT)
        with self.manager.stdin, self.manager.stdout, (self.site.folder / "win.log").open("ab") as log:
            self._copier = subprocess.Popen("cat", stdin=self.manager.stdout, stdout=log)
            self.manager.stdin.write(f"{self.site.join_token} \r\n".encode())  # As cmd's `echo` gives it.

        def connected():
            assert self.manager.poll() is None, self.site.log("win")
            return self.is_connected()

        wait_until(connected, "the Windows node")

    def kill_manager(self):
        for process in self.processes("-m packhorse join"):  # The first only starts the second, and takes it along.
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.manager.wait()
        self._copier.wait(30)
        wait_until(lambda: not self.is_connected(), "the node to go")

    def is_connected(self):
        return any(node.connected for node in self.site.client().nodes() if node.name == "win")

    def processes(self, words=""):
        """Those of this machine whose command line holds these words."""
        found = []
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if words in " ".join(process.cmdline()) and process.environ().get("WINEPREFIX") == str(self.prefix):
                    found += [process] * is_alive(pid)
        return found

    def close(self):
        for option in ("-k", "-w"):  # Both concern only the server of this prefix.
            self.site.run("wineserver", option, env=self.env, status=None)
        wait_until(lambda: not self.processes(), "Wine's processes to end")
        logs = [self.site.folder / "win.log", self.c / "ProgramData/Packhorse/node/node.log"]
        text = "".join(log.read_text(errors="replace") for log in logs if log.exists())
        assert "Traceback" not in text, text


@pytest.fixture(scope="module")
def site():
    site = Site()
    try:
        site.start_head(TaskCancelGracePeriod=1, HeartbeatInterval=1, InactivityCount=300)
        site.start_node("linux")
        yield site
    finally:
        site.close()


@pytest.fixture(scope="module")
def base_python():
    """`.ci/windows-python` builds it."""
    needs_program("wine")
    if not os.path.isfile(path := os.environ.get("PACKHORSE_TEST_WINDOWS_PYTHON", "")):
        report = pytest.fail if os.environ.get("PACKHORSE_TEST_REQUIRE_PROGRAMS") else pytest.skip
        report("needs PACKHORSE_TEST_WINDOWS_PYTHON=$(.ci/windows-python)")
    return path


@pytest.fixture(scope="module")
def windows(base_python, site):
    """The node `win`, with two cores. The jobs of `site.mapped` run there under the node manager's own account."""
    machine = Windows(site, base_python)
    site.mapped, site.stranger = site.add_user("mapped"), site.add_user("stranger")
    try:
        machine.boot()
        machine.start_manager(site.address, "--name", "win", "--cores", 2, "--map-user", site.mapped.upper())
        yield machine
    finally:
        machine.close()
