"""Tasks of ordinary users reach real X servers, in the sessions of a real logind or on a console made for them.

n1 has that logind and n2 has none. Each has two declared GPUs, and its own network and X sockets.
"""

import json
import pwd
from pathlib import Path

import psutil
import pytest

from tests.graphics.logind_container import LogindContainer
from tests.support.cluster import is_alive, needs_program, until_file, wait_until
from tests.support.site import Site

SEAT = "XDG_SEAT=seat0"
CREATE = "/jobenv:HPC_CREATECONSOLE=true"
SERVER = "Xvfb -screen 0 320x200x24"
OWN_SOCKETS = (
    'mkdir -p -m 1777 /tmp/.X11-unix; mount -t tmpfs tmpfs /tmp/.X11-unix; mount -t tmpfs tmpfs /run; exec "$@"'
)
SHOW = "echo $PACKHORSE_NODE ${DISPLAY-none} $(xdpyinfo 2>/dev/null | awk '/dimensions/ {print $2}')"


class Desktops(Site):
    def start(self):
        self.ann, self.bob = self.add_user("ann"), self.add_user("bob")
        self.logind = LogindContainer(self, [self.ann, self.bob])
        self.start_head(TaskCancelGracePeriod=2, CreateConsoleEnabled=True, ConsoleCommand=SERVER)
        self.logind.wait_until_booted()
        self.start_node("n1", "--gpus", 2, "--group", "GPGPU Nodes", prefix=self.logind.node_prefix)
        self.start_n2()

    def start_n2(self):
        self.start_node("n2", "--gpus", "4,5", prefix=["unshare", "--mount", "sh", "-ec", OWN_SOCKETS, "sh"])

    def submit_as(self, user, *words):
        return int(self.job("submit", f"/workdir:{self.work}", *words, user=user).stdout.split()[-1].rstrip("."))

    def output(self, job):
        self.wait(job)
        return self.results(job)[0].output.decode().strip()

    def failure(self, job):
        return " ".join([self.wait(job, "Failed").error_message, *(each.error_message for each in self.results(job))])

    def listed(self):
        return {each["node"]: each["sessions"] for each in json.loads(self.packhorse("sessions", "--json").stdout)}

    def servers(self):
        """The created consoles' processes."""
        everyone = psutil.process_iter(["name", "cmdline"])
        ours = (
            each for each in everyone if any(word.startswith(f"{self.folder}/n") for word in each.info["cmdline"] or ())
        )
        return [each for each in ours if each.info["name"] == "Xvfb" and is_alive(each.pid)]


@pytest.fixture(scope="module")
def _desktops():
    needs_program("xdpyinfo")
    site = Desktops(namespaces=True)
    try:
        site.start()
        yield site
    finally:
        try:
            if hasattr(site, "logind"):
                site.logind.close()
        finally:
            site.close()


@pytest.fixture
def site(_desktops):
    yield _desktops
    _desktops.logind.log_out_all()


def test_a_program_runs_on_its_owners_console(site):
    needs_program("glxinfo")
    session, display = site.logind.log_in(site.ann, SEAT)
    site.logind.run("loginctl", "lock-session", session)
    words = "submit", "/env:HPC_ATTACHTOCONSOLE=TRUE", "/nodegroup:GPGPU Nodes ", "glxinfo"
    job = int(site.job(*words, user=site.ann).stdout.split()[-1].rstrip("."))
    assert site.output(job).startswith(f"name of display: {display}\n")

    console = {"seat": "console", "user": site.ann, "id": session, "display": display, "created": False}
    assert site.listed() == {"n1": [console], "n2": []}
    rows = [line.split() for line in site.packhorse("sessions", user=site.bob).stdout.splitlines()]
    assert rows[1:] == [["n1", "console", site.ann, session, display], ["n2", "none"]]


def test_another_user_is_refused_and_told_whose_console_it_is(site):
    _, display = site.logind.log_in(site.ann, SEAT)
    cookie = f"{pwd.getpwnam(site.ann).pw_dir}/cookie-{display[1:]}"
    on_n1 = "/requestednodes:n1"
    insisting = site.submit_as(site.bob, on_n1, "/env:HPC_ATTACHTOCONSOLE=True", "true")
    trying = site.submit_as(site.bob, on_n1, "/env:HPC_ATTACHTOCONSOLE=try", f"{SHOW} [$CUDA_VISIBLE_DEVICES]")
    by_hand = site.submit_as(site.bob, on_n1, f"/env:DISPLAY={display};XAUTHORITY={cookie}", "xdpyinfo")
    refusal = f"{site.bob} has no console session on this node. The only one there belongs to {site.ann}."
    assert refusal in site.failure(insisting)
    assert site.output(trying) == "n1 none []"
    site.wait(by_hand, "Failed")
    assert b"Authorization required" in site.results(by_hand)[0].output
    # A console of his own is made where the real one is not hers.
    assert site.output(site.submit_as(site.bob, CREATE, SHOW)) == "n2 :0 320x200"
    assert f"{site.ann} is logged in at the console" in site.failure(site.submit_as(site.bob, CREATE, on_n1, "true"))


def test_a_remote_session_is_not_the_console_and_draws_its_owners_tasks(site):
    # As under GDM, logind is not told the display.
    _, display = site.logind.log_in(site.ann, "RHOST=desk", "XDG_SESSION_TYPE=wayland", tells_display=False)
    site.logind.log_in(site.bob, SEAT, "XDG_SESSION_CLASS=greeter")
    assert [(each["seat"], each["user"]) for each in site.listed()["n1"]] == [("remote", site.ann)]
    line = f"{SHOW} $WAYLAND_DISPLAY $XDG_RUNTIME_DIR $CUDA_VISIBLE_DEVICES"
    seen = f"n1 {display} {display[1:]}0x480 wayland-1 /run/user/{pwd.getpwnam(site.ann).pw_uid} 0,1"
    # With n1 half busy, an ordinary task would be as welcome on n2.
    busy = site.submit_as(None, "/requestednodes:n1", until_file("remote"))
    assert site.output(site.submit_as(site.ann, "/jobenv:HPC_ATTACHTOSESSION=TRY;DISPLAY=:9", line)) == seen
    (site.work / "remote").touch()
    site.wait(busy)
    assert "Nobody has" in site.failure(site.submit_as(site.ann, "/env:HPC_ATTACHTOCONSOLE=TRUE", "true"))
    insisting, trying = "/env:HPC_ATTACHTOSESSION=True", "/env:HPC_ATTACHTOSESSION=Try"
    assert site.output(site.submit_as(site.ann, insisting, line)) == seen
    assert "no remote desktop session" in site.failure(site.submit_as(site.bob, insisting, "true"))
    assert site.output(site.submit_as(site.bob, trying, "/requestednodes:n1", SHOW)) == "n1 none"


def test_each_rank_attaches_to_the_console_of_its_own_node(site):
    _, display = site.logind.log_in(site.ann, SEAT)
    words = "/numnodes:2", needs_program("mpiexec.mpich"), "-ppn", "1", "-n", "2", "sh", "-c", SHOW
    ranks = site.output(site.submit_as(site.ann, "/env:HPC_ATTACHTOCONSOLE=TRY", *words)).splitlines()
    assert sorted(ranks) == [f"n1 {display} {display[1:]}0x480", "n2 none"]


def test_a_created_console_is_private_outlasts_its_node_manager_and_ends_with_its_job(site):
    line = f"echo $XAUTHORITY > authority; {until_file('restarted')}"
    first = site.submit_as(site.ann, CREATE, "/requestednodes:n2", line)
    authority = Path(wait_until(lambda: site.lines("authority"))[0])
    (server,) = site.servers()
    assert (server.username(), authority.owner()) == (site.ann, "root")
    site.run("test", "-r", authority, "-a", "!", "-w", authority, user=site.ann)
    site.run("test", "!", "-r", authority, user=site.bob)
    assert "PACKHORSE_TOKEN_FILE" not in server.environ()
    assert not site.run(*site.on("n2"), "ss", "-Hltn").stdout
    stranger = site.submit_as(site.bob, "/requestednodes:n2", f"/env:DISPLAY=:0;XAUTHORITY={authority}", "xdpyinfo")
    site.wait(stranger, "Failed")
    assert b"Authorization required" in site.results(stranger)[0].output

    site.kill("n2")
    site.start_n2()
    assert site.listed()["n2"] == [{"seat": "console", "user": site.ann, "id": "", "display": ":0", "created": True}]
    assert site.output(site.submit_as(site.ann, CREATE, "/requestednodes:n2", SHOW)) == "n2 :0 320x200"
    assert site.servers() == [server]
    site.job("cancel", first)
    site.wait(first, "Canceled")
    assert (site.servers(), authority.exists(), site.listed()["n2"]) == ([], False, [])


def test_a_job_fails_with_the_reason_if_its_console_cannot_be_made(site):
    try:
        site.cluscfg("setparams", "ConsoleCommand=echo no screens found >&2; false")
        assert "no screens found" in site.failure(site.submit_as(site.ann, CREATE, "true"))
        site.cluscfg("setparams", f"ConsoleCommand=touch {site.work}/slow; sleep 600; true")
        waiting = site.submit_as(site.ann, CREATE, "touch early")
        wait_until((site.work / "slow").exists)
        site.job("cancel", waiting)
        site.wait(waiting, "Canceled", timeout=20)
        assert not (site.work / "early").exists()
    finally:
        site.cluscfg("setparams", f"ConsoleCommand={SERVER}")


@pytest.mark.parametrize("kind", ["mpich", "openmpi"])
def test_every_rank_has_the_display_and_the_gpus_of_its_own_node(site, kind):
    launcher = needs_program(f"mpiexec.{kind}")
    rank = site.work / f"rank-{kind}"
    rank.write_text(f"#!/bin/sh\n{SHOW} $CUDA_VISIBLE_DEVICES $COLOUR\n")
    rank.chmod(0o755)
    line = f"export COLOUR=green; {launcher} {'-x COLOUR' * (kind == 'openmpi')} {rank}"
    job = site.submit_as(site.ann, CREATE, "/numgpus:4", "/env:CUDA_VISIBLE_DEVICES=0,1,4,5", line)
    ranks = [each for each in site.output(job).splitlines() if each.startswith(("n1 ", "n2 "))]
    assert sorted(ranks) == 2 * ["n1 :0 320x200 0,1 green"] + 2 * ["n2 :0 320x200 4,5 green"]
    assert not site.servers()


def test_on_a_shared_node_a_task_sees_only_the_gpus_that_it_asked_for(site):
    show, on_n2 = 'echo "$CCP_GPUIDS/$CUDA_VISIBLE_DEVICES"', "/requestednodes:n2"
    greedy = "/env:CUDA_VISIBLE_DEVICES=4,5;CCP_GPUIDS=4 5"
    assert site.output(site.submit_as(site.ann, on_n2, greedy, show)) == "/"
    assert site.output(site.submit_as(site.ann, on_n2, greedy, "/numgpus:1", show)) in ("4/4", "5/5")
    assert site.output(site.submit_as(site.ann, on_n2, "/exclusive:true", show)) == "/4,5"
