"""Real X clients on nodes in other network namespaces, shown on an ordinary user's Xvfb through the head."""

import errno
import os
import pwd
import re
import shutil
import signal
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from packhorse.client import discovery
from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.model.errors import WrongState
from packhorse.model.protocol import x11
from packhorse.model.protocol.messages import DisplayRelay
from packhorse.model.spec.states import JobState
from tests.support.cluster import needs_program, until_file, wait_until
from tests.support.site import Site

WHO = 'echo "$PACKHORSE_NODE" ${DISPLAY:+$(xdpyinfo | grep -o "dimensions: *[0-9x]*")} ${XAUTHORITY:+authority}'
SHOWN = "dimensions: 642x482 authority"


class Desk:
    """A user on the head's host, who calls it over TLS and has an X server."""

    def __init__(self, site, name):
        self.site, self.user = site, site.add_user(name)
        self.account, self.cookie = pwd.getpwnam(self.user), os.urandom(16)
        self.authority = Path(self.account.pw_dir, ".Xauthority")
        self.authority.write_bytes(x11.Authority(x11.WILD, b"", b"", x11.COOKIE_SCHEME, self.cookie).encode())
        self.authority.chmod(0o600)
        shutil.chown(self.authority, self.user)
        self.token = site.packhorse("token", "create", self.user).stdout.strip()
        self.env = {"HOME": self.account.pw_dir, "XAUTHORITY": str(self.authority), "PATH": "/usr/bin:/bin"}
        self.env |= {"PACKHORSE_HOME": f"{self.account.pw_dir}/.packhorse", "DISPLAY": ""}
        self.env |= {"CCP_SCHEDULER": site.address, "PACKHORSE_TOKEN": self.token}

    def words(self, *words, host="head"):
        words = (self.site.python, "-P", "-m", *words) if words[0] == "packhorse" else words
        return *self.site.on(host), f"--setuid={self.account.pw_uid}", f"--setgid={self.account.pw_gid}", *words

    def run(self, *words, host="head", env=None, **options):
        return self.site.run(*self.words(*words, host=host), env=self.env | (env or {}), **options)

    def sbatch(self, *words, **options):
        return int(self.run("packhorse", "sbatch", "--parsable", *words, **options).stdout)

    @contextmanager
    def xvfb(self, *options):
        """Yields the display's number. It is beyond those that other servers on this machine choose."""
        number = next(n for n in range(1000 + os.getpid() % 20_000, 30_000) if not os.path.exists(f"/tmp/.X{n}-lock"))
        options = options or ("-auth", self.authority, "-nolisten", "tcp")
        words = self.words("Xvfb", f":{number}", "-displayfd", 1, "-screen", 0, "642x482x24", "-noreset", *options)
        with self.site.popen(*words, env=self.env, stderr=subprocess.DEVNULL) as server:
            lock = Path(f"/tmp/.X{number}-lock")
            lock.write_text(f"{server.pid:10}\n")
            try:
                assert server.stdout.readline()
                yield number
            finally:
                server.terminate()
                server.wait()
                lock.unlink(missing_ok=True)

    def relays(self):
        found = psutil.process_iter(["environ", "cmdline"])
        mine = [each for each in found if (each.info["environ"] or {}).get("PACKHORSE_TOKEN") == self.token]
        return [each for each in mine if {"sbatch", "run", "retry"}.intersection(each.info["cmdline"] or ())]


@pytest.fixture(scope="module")
def _ann():
    for program in ("Xvfb", "xdpyinfo"):
        needs_program(program)
    with closing(Site(namespaces=True)) as site:
        Path("/tmp/.X11-unix").mkdir(exist_ok=True)
        Path("/tmp/.X11-unix").chmod(0o1777)
        site.start_head(TaskCancelGracePeriod=1)
        site.start_node("n1", cores=25)
        site.start_node("n2", cores=25)
        desk = Desk(site, "ann")
        with desk.xvfb() as number:
            desk.env["DISPLAY"] = f":{number}"
            yield desk
        for relay in desk.relays():  # After a failure, one may wait for a head that will not come back.
            relay.kill()


@pytest.fixture
def ann(_ann, request):
    site = _ann.site
    site.work = site.folder / re.sub(r"\W", "", request.node.name)
    site.work.mkdir()
    site.work.chmod(0o1777)
    yield _ann
    with closing(site.client()) as client:
        for job in client.jobs(api.JobFilter(state=[JobState.QUEUED, JobState.RUNNING])):
            with suppress(WrongState):
                client.stop_job(job.id, "cancel", api.JobStop(force=True))
    wait_until(lambda: not _ann.relays(), "the relays to leave", timeout=20)
    wait_until(lambda: not authorities(site), "the authority files to be removed", timeout=20)


def authorities(site):
    return [path for node in ("n1", "n2") for path in (site.system_dir(node) / "jobs/displays").glob("*")]


def lines(done):
    return sorted(done.stdout.splitlines())


def test_a_window_and_opengl_reach_the_users_display(ann):
    for program in ("xclock", "xwininfo", "glxinfo"):
        needs_program(program)
    assert "OpenGL version string" in ann.run("packhorse", "run", "--x11", "glxinfo", "-B").stdout
    with ann.site.started(*ann.words("packhorse", "srun", "--x11", "xclock", "-title", "far"), env=ann.env) as srun:
        wait_until(lambda: '"far"' in ann.run("xwininfo", "-root", "-tree").stdout, "the window")
        srun.terminate()
        srun.wait()
    wait_until(lambda: '"far"' not in ann.run("xwininfo", "-root", "-tree").stdout, "the window to close")


def test_only_the_chosen_nodes_have_a_display(ann):
    steps = f"srun sh -c '{WHO}' | sort; srun --x11=last sh -c '{WHO}' | sort; echo $DISPLAY"
    done = ann.run("packhorse", "salloc", "--x11=first", "-N2", "sh", "-c", steps)
    assert done.stdout.splitlines() == [f"n1 {SHOWN}", "n2", "n1", f"n2 {SHOWN}", ann.env["DISPLAY"]]
    done = ann.run("packhorse", "srun", "-N2", "sh", "-c", WHO, env={"SLURM_SPANK_X11": "all"})
    assert lines(done) == [f"n1 {SHOWN}", f"n2 {SHOWN}"]


def test_a_batch_script_keeps_its_display_from_steps_on_other_nodes(ann):
    script = f"#!/bin/sh\n#@ x11 = 1\nsrun sh -c '{WHO}'\n".encode()
    named = {"DISPLAY": "", "SPANK_X11": f"{os.uname().nodename}/unix{ann.env['DISPLAY']}"}
    ann.sbatch("-N2", "--wait", "-oout", stdin=script, env=named)
    assert sorted(ann.site.lines("out")) == [f"n1 {SHOWN}", "n2"]


@pytest.mark.parametrize("launcher", ["mpiexec.mpich", "mpiexec.openmpi"])
def test_every_mpi_rank_gets_the_display_of_its_own_node(ann, launcher):
    line = f"{needs_program(launcher)} sh -c '{WHO}'".replace("$PACKHORSE_NODE", "$(readlink /proc/self/ns/net)")
    line = line.replace(" sh -c", " -localhost 10.77.0.2 sh -c" if "mpich" in launcher else " sh -c")
    ann.run("packhorse", "sbatch", "--x11=all", "-N2", "--wait", "-oout", "-eerr", "--wrap", line, status=None)
    ranks = ann.site.lines("out")
    assert len(set(ranks)) == 2 and all(rank.endswith(SHOWN) for rank in ranks), (ranks, ann.site.lines("err"))


def test_one_relay_serves_an_array_and_a_job_that_was_requeued(ann):
    again = 'test "$SLURM_RESTART_COUNT$SLURM_ARRAY_TASK_ID" = 2 && scontrol requeue $SLURM_JOB_ID && exec sleep 60'
    ann.sbatch("--x11", "--array=1-2%1", "--wait", "-o%a", "--wrap", f"{again}; {WHO}")
    assert [ann.site.lines(index)[0].partition(" ")[2] for index in "12"] == [SHOWN, SHOWN]


def test_fifty_tasks_share_nothing_with_the_home_folder(ann):
    site, before = ann.site, sorted(os.listdir(ann.account.pw_dir))
    line = f"xdpyinfo >/dev/null && echo $XAUTHORITY >>seen; {until_file('go').replace('0.02', '0.3')}"
    job = ann.sbatch("--x11", "--array=1-49", "-o/dev/null", "--wrap", line)
    sweep = int(ann.run("packhorse", "run", "--x11", "--detach", "--sweep", "1-1", "sh", "-c", line).stdout)
    wait_until(lambda: len(site.lines("seen")) == 50, "every task to open the display")
    files = set(map(Path, site.lines("seen")))
    assert len(files) == 50 and files == set(authorities(site))
    assert {file.owner() for file in files} == {"root"}
    ann.run("sh", "-c", 'for file; do test -r "$file" -a ! -w "$file" || exit 1; done', "-", *files)
    site.run("sh", "-c", 'for file; do test ! -r "$file" || exit 1; done', "-", *files, user="nobody")
    cookies = {entry.cookie for file in files for entry in x11.authorities(file.read_bytes())}
    assert len(cookies) == 50 and ann.cookie not in cookies
    (site.work / "go").touch()
    for each in (job, sweep):
        site.wait(each)
    assert sorted(os.listdir(ann.account.pw_dir)) == before
    assert ann.run("packhorse", "run", "printenv", "DISPLAY").stdout.strip() == ann.env["DISPLAY"]


@pytest.mark.parametrize("command", ["srun --x11 true", "salloc --x11 true", "sbatch --x11 --wrap=:", "run --x11 true"])
def test_without_a_display_nothing_is_submitted(ann, command):
    before = ann.site.client().cluster().jobs
    assert "no DISPLAY variable" in ann.run("packhorse", *command.split(), env={"DISPLAY": ""}, status=1).stderr
    assert ann.site.client().cluster().jobs == before


@pytest.mark.parametrize("name", ["junk", "a..b:0", "a" * 70 + ":0", "\udcff:0"], ids=["word", "dots", "long", "byte"])
def test_a_malformed_display_is_reported(ann, name):
    done = ann.run("packhorse", "run", "--x11", "true", env={"DISPLAY": name}, status=1)
    assert "is not the name of a display" in done.stderr


def test_a_display_that_refuses_the_user_is_reported_at_submission(ann):
    done = ann.run("packhorse", "srun", "--x11", "true", env={"XAUTHORITY": "/dev/null"}, status=1)
    assert f"the display {ann.env['DISPLAY']} refused you: Authorization required" in done.stderr


def test_a_display_on_loopback_works_with_the_entry_that_ssh_writes(ann):
    with ann.xvfb("-auth", ann.authority, "-listen", "tcp", "-nolisten", "unix", "-nolisten", "local") as number:
        entries = [(b"elsewhere", number, bytes(16)), (os.uname().nodename.encode(), number + 1, bytes(16))]
        entries.append((os.uname().nodename.encode(), number, ann.cookie))
        data = (x11.Authority(x11.LOCAL, host, b"%d" % n, x11.COOKIE_SCHEME, key).encode() for host, n, key in entries)
        (file := ann.site.work / "authority").write_bytes(b"".join(data))
        forwarded = {"DISPLAY": f"localhost:{number}.0", "XAUTHORITY": str(file)}
        assert ann.run("packhorse", "srun", "--x11", "sh", "-c", WHO, env=forwarded).stdout.endswith(f"{SHOWN}\n")


def test_a_display_that_has_gone_is_reported_in_the_output(ann):
    with ann.xvfb("-nolisten", "tcp") as number:
        without_cookie = {"DISPLAY": f":{number}", "XAUTHORITY": "/dev/null"}
        job = ann.sbatch("--x11", "-oout", "--wrap", f"{WHO}; {until_file('go')}; xdpyinfo", env=without_cookie)
        assert wait_until(lambda: ann.site.lines("out"))[0].endswith(SHOWN)
    (ann.site.work / "go").touch()
    ann.site.wait(job, "Failed")
    assert re.search(f"packhorse: the X11 display :{number} on .* has gone", " ".join(ann.site.lines("out")))
    done = ann.run("packhorse", "sbatch", "--x11", "--wrap=:", env=without_cookie, status=1)
    assert f"cannot open the display :{number}" in done.stderr


def test_another_user_gets_neither_the_display_nor_its_clients_even_across_restarts(ann):
    site, bob = ann.site, Desk(ann.site, "bob")
    line = f"echo $DISPLAY $XAUTHORITY; {until_file('go')}; {WHO}"
    job = ann.sbatch("--x11", "-wn1", "-oout", "--wrap", line, start_new_session=True)
    display, authority = wait_until(lambda: site.lines("out"))[0].split()
    (relay,) = ann.relays()
    assert relay.terminal() is None and relay.cwd() == "/"
    assert not [each for each in relay.net_connections("all") if each.status == psutil.CONN_LISTEN]

    for file in (authority, bob.authority):
        done = bob.run("xdpyinfo", host="n1", env={"DISPLAY": display, "XAUTHORITY": str(file)}, status=1)
        assert "that is not its cookie" in done.stderr
    call = (
        f"from {Client.__module__} import Client; from {discovery.__name__} import find\n"
        f"from {DisplayRelay.__module__} import DisplayRelay\n"
        f"try: Client(find()).splice({job}, 'n1', DisplayRelay())\n"
        "except Exception as error: print(type(error).__name__)"
    )
    assert bob.run(site.python, "-c", call).stdout == "NotAllowed\n"

    site.kill("n1")
    site.kill()
    port = x11.FIRST_PORT + int(display.partition(":")[2].partition(".")[0])
    listen = (
        f"import socket\ntry: socket.create_server(('127.0.0.1', {port}), reuse_port=True)\n"
        "except OSError as error: print(error.errno)"
    )
    assert bob.run(site.python, "-c", listen, host="n1").stdout == f"{errno.EADDRINUSE}\n"
    site.start_head()
    site.start_node("n1", cores=25)
    (site.work / "go").touch()
    site.wait(job)
    assert site.lines("out")[1:] == [f"n1 {SHOWN}"]


def test_a_client_that_comes_before_the_relay_waits_for_it(ann):
    job = ann.sbatch("--x11", "-oout", "--wrap", f"{until_file('go')}; {WHO}")
    (relay,) = ann.relays()
    relay.send_signal(signal.SIGSTOP)
    try:
        (ann.site.work / "go").touch()
        client = {"name": "xdpyinfo", "username": ann.user}
        wait_until(lambda: any(each.info == client for each in psutil.process_iter(list(client))), "xdpyinfo")
    finally:
        relay.send_signal(signal.SIGCONT)
    ann.site.wait(job)
    assert ann.site.lines("out")[0].endswith(SHOWN)


def test_an_administrator_who_retries_a_job_does_not_lend_it_a_display(ann):
    site = ann.site
    line = "test -e again && timeout 5 xdpyinfo >seen; false"
    site.wait(job := int(ann.run("packhorse", "run", "--x11", "--detach", "sh", "-c", line).stdout), "Failed")
    wait_until(lambda: not ann.relays(), "the relay of the owner to leave")
    (site.work / "again").touch()
    admin = Desk(site, "adm")
    with admin.xvfb() as number:
        own = {"DISPLAY": f":{number}", "XAUTHORITY": str(admin.authority)}
        site.packhorse("retry", job, env=own, status=None)
    assert not site.lines("seen")
    site.packhorse("retry", "--detach", job, env={"DISPLAY": ""})
