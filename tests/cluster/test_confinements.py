"""What the kernel holds tasks and logins to, with this machine's cgroups. tests/vm tries version 2, and sshd."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from packhorse.model.protocol.messages import Gpu, Hardware
from packhorse.node import gpus
from packhorse.node.posix.cgroups import cgroups, confinements
from tests.support.cluster import fields, until_file, wait_until
from tests.support.site import Site, needs_root

WIDEN = "taskset -pc 0-1023 $$ > /dev/null; grep Cpus_allowed_list /proc/self/status | cut -f2"


@pytest.fixture(scope="module")
def confined():
    groups = [cgroups.own_cgroup(name) for name in ("", "memory", "cpuset", "pids")]
    if not all(group and os.access(group, os.W_OK) for group in groups) or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs, cgroups of version 2, and the controllers of version 1")
    site = Site()
    site.roots = [group / cgroups.root_name(site.system_dir("n1") / "node") for group in groups]
    try:
        site.start_head(MaxProcessesPerCore=30).start_node("n1")
        site.cluscfg("setenvs", f"PYTHONPATH={site.env['PYTHONPATH']}")
        yield site
    finally:
        site.close()
    assert not any(root.exists() for root in site.roots)


def output(site, job):
    site.wait(job)
    return [result.output.decode().strip() for result in site.results(job)]


def test_a_task_cannot_leave_its_cores_and_the_runners_next_task_gets_its_own(confined):
    one, both, again = (output(confined, confined.submit(f"/numcores:{count}", WIDEN))[0] for count in (1, 2, 1))
    assert (one.isdecimal(), both.isdecimal(), again.isdecimal()) == (True, False, True)


def test_a_task_has_so_many_processes_for_each_core(confined):
    (confined.work / "fork.py").write_text(
        "import os, time\ncount = 0\ntry:\n"
        "    while count < 100:\n        os.fork() or (time.sleep(99), os._exit(0))\n        count += 1\n"
        "finally:\n    os.write(1, b'%d' % count)\n    os._exit(0)"
    )
    one, two = (confined.submit(f"/numcores:{count}", f"exec {sys.executable} fork.py") for count in (1, 2))
    assert output(confined, one) + output(confined, two) == ["28", "58"]  # The runner and the program count too.


def test_a_task_that_is_killed_as_the_whole_node_is_short_of_memory_runs_again(confined):
    (limit := confined.roots[1] / "memory.limit_in_bytes").write_text("60M")
    try:
        greedy = "test -e tried || { touch tried; dd if=/dev/zero of=/dev/null bs=100M count=1; }"
        job = confined.submit("/estimatedprocessmemory:500", greedy)
        confined.wait(job)
    finally:
        limit.write_text("-1")
    assert confined.results(job)[0].retries == 1


def test_the_built_in_test_passes_only_where_the_limits_hold(confined):
    hidden = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o ro none /sys/fs/cgroup; exec "$@"', "sh"
    confined.start_node("bare", prefix=hidden)
    try:
        assert (
            "memory, cores, processes ("
            in fields(confined.packhorse("node", "view", "bare").stdout)["Kernel Cannot Limit"]
        )
        assert "Kernel" not in confined.packhorse("node", "view", "n1").stdout
        said = confined.packhorse("test", "run", "limits", status=1).stdout
    finally:
        confined.packhorse("node", "remove", "bare")
    assert "1 of 2 nodes failed: bare." in said
    assert "The kernel does not hold tasks to their cores" in said


def test_a_login_joins_its_users_job_on_any_of_its_nodes_and_ends_with_it(confined):
    """A shell stands in for sshd, and calls the guard as pam_exec does."""
    confined.start_node("n2")
    ann, guard = confined.add_user("ann"), f"{sys.executable} -I -m packhorse ssh-guard"

    def log_in(node, user):
        line = f"PAM_TYPE=account {guard} && PAM_TYPE=open_session {guard} && {{ {WIDEN}; exec sleep 999; }}"
        env = os.environ | {"PAM_USER": user, "PACKHORSE_SYSTEM_DIR": str(confined.system_dir(node))}
        return subprocess.Popen(
            ["sh", "-c", line], env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    with log_in("n1", ann) as refused:
        assert (f"{ann} has no running job" in refused.stdout.read(), refused.wait()) == (True, 1)
    line = f"touch began; {until_file('over')}"
    confined.job("submit", "/numnodes:2", "/workdir:" + str(home := Path(f"~{ann}").expanduser()), line, user=ann)
    wait_until((home / "began").exists, "the task")
    with log_in("n1", ann) as first, log_in("n2", ann) as second:
        try:
            for login in (first, second):
                assert login.stdout.readline()[0].isdecimal()
                assert Path(f"/proc/{login.pid}/cgroup").read_text().count("/runner-") == 3
            (home / "over").touch()
            assert (first.wait(60), second.wait(60)) == (-9, -9)
        finally:
            first.kill()
            second.kill()


@pytest.mark.parametrize("controller", ["devices", ""], ids=["version 1", "version 2"])
def test_device_rules_bar_only_the_devices_named(controller):
    needs_root()
    if not ((own := cgroups.own_cgroup(controller)) and os.access(own, os.W_OK)):
        pytest.skip("needs that version of cgroups")
    (group := own / f"packhorse-test-{os.getpid()}").mkdir()
    try:
        bar = confinements.Gpus().version_1 if controller else confinements.Gpus().version_2
        bar(str(group), tuple(os.stat(f"/dev/{name}").st_rdev for name in ("full", "random")))
        line = f"echo $$ > {group}/cgroup.procs; for n in zero full random null; do (: < /dev/$n) && echo $n; done"
        assert subprocess.run(["sh", "-c", line], capture_output=True, text=True).stdout.split() == ["zero", "null"]
    finally:
        group.rmdir()


@pytest.mark.parametrize(
    ("own", "exclusive", "in_session", "barred", "visible"),
    [
        (["2"], False, False, "013", "0"),
        (["1", "2"], True, False, "03", "0,1"),
        ([], False, False, "0123", ""),
        ([], True, False, "023", "0"),
        ([], False, True, "02", "0"),
    ],
)
def test_a_task_is_barred_from_the_gpus_of_others_and_counts_its_own_from_0(
    own, exclusive, in_session, barred, visible
):
    """GPU 3 is not offered, and GPU 1 is spare."""
    order, hardware = SimpleNamespace(has_node=exclusive, cores=[0], gpus=own), Hardware((), 0, tuple(map(Gpu, "012")))
    share = gpus.confined(gpus.Share(own, ["1"], exclusive), order, hardware, "0123", in_session=in_session)
    assert ("".join(share.barred), gpus.variables(share, None, in_session=in_session)[gpus.VISIBLE]) == (
        barred,
        visible,
    )
