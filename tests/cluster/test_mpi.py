"""A plain `mpiexec` spans nodes through steps. The ranks are real, and each host is a network namespace."""

import json
import os
import resource
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

from packhorse.model import api
from packhorse.node import mpi
from tests.support.cluster import is_alive, needs_program, wait_until
from tests.support.site import Site, sh

FAST = "10.78.0.0/255.255.255.0"
# UCX looks for interfaces in sysfs, which shows those of the namespace that mounted it.
OWN_HOST = """
hostname host-{name}
mount -t tmpfs tmpfs /dev/shm
mount -t sysfs sysfs {sys}
for each in class/net devices/virtual/net; do mount --bind {sys}/$each /sys/$each; done
ulimit -S -l 64
exec "$@"
"""
RANK = """
import glob, json, os, resource, socket, sys, time
import psutil
from mpi4py import MPI

world = MPI.COMM_WORLD
total = world.allreduce(world.rank + 1)
world.alltoall(range(world.size))
ranks = world.gather({
    "host": socket.gethostname(), "pid": os.getpid(), "uid": os.getuid(), "folder": os.getcwd(), "total": total,
    "colour": os.environ["COLOUR"], "job": os.environ["CCP_JOBID"], "node": os.environ["PACKHORSE_NODE"],
    "pwd": os.environ["PWD"],
    "token": os.access(os.environ["PACKHORSE_TOKEN_FILE"], os.R_OK),
    "limits": [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_STACK)],
    "peers": [each.raddr.ip for each in psutil.Process().net_connections("tcp4") if each.raddr],
})
if ranks:
    print(json.dumps(ranks), flush=True)
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
total = world.allreduce(10)
if ranks:
    print(total, flush=True)

# MPICH 4.0 on UCX can hang if one rank finalizes while another is still in a call, so they meet outside MPI first.
mark = world.bcast(os.urandom(8).hex())
open(f"{mark}.{world.rank}", "w").close()
while len(glob.glob(f"{mark}.*")) < world.size:
    time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def site():
    """Two nodes with a host name and shared memory of their own, and a second network between them alone."""
    site = Site(namespaces=True)
    try:
        site.user = site.add_user("ann")
        site.start_head(TaskCancelGracePeriod=1)
        (site.folder / "sys").mkdir()
        for name in ("n1", "n2"):
            own = OWN_HOST.format(name=name, sys=site.folder / "sys")
            site.start_node(name, prefix=["unshare", "--uts", "--mount", "sh", "-ec", own, "sh"])
        sh(*site.on("n1"), "ip", "link", "add", "fast", "type", "veth", "peer", "fast", "netns", str(site.pid("n2")))
        for number in (1, 2):
            sh(*site.on(f"n{number}"), "ip", "address", "add", f"10.78.0.{number}/24", "dev", "fast")
            sh(*site.on(f"n{number}"), "ip", "link", "set", "fast", "up")
        yield site
    finally:
        site.close()


class Mpi:
    """Submits jobs in whose environment `mpiexec` and mpi4py mean one implementation."""

    def __init__(self, site, kind):
        self._site, self._user = site, site.user
        launcher = Path(needs_program("prterun" if kind == "openmpi5" else f"mpiexec.{kind}"))
        if (package := find_spec("mpi4py")) is None:
            needs_program("mpi4py")
        self.folder = folder = site.work / kind
        shutil.copytree(Path(package.origin).parent, folder / "mpi4py")
        (folder / "rank.py").write_text(RANK)
        folder.chmod(0o777)
        # Four ranks share fewer cores here, and must not spin on them.
        self._env = {"COLOUR": "green", "PYTHONPATH": site.env["PYTHONPATH"], "OMPI_MCA_mpi_yield_when_idle": 1}
        if kind == "openmpi5":  # Its wheel may lie where only root can read it.
            self._user, folder = None, launcher.parent
            self._env |= {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
            self._env["MPI4PY_LIBMPI"] = folder.parent / "lib/libmpi.so.40"
        else:
            (folder / "mpiexec").write_text(f'#!/bin/sh\nexec {launcher} "$@"\n')
            (folder / "mpiexec").chmod(0o755)
            libraries = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
            (folder / "libmpi.so.12").symlink_to(libraries / "libmpich.so.12")
            library = folder / "libmpi.so.12" if kind == "mpich" else libraries / "libmpi.so.40"
            self._env |= {"MPI4PY_LIBMPI": library, "LD_LIBRARY_PATH": folder}
        if kind == "mpich":  # UCX would see that the hosts share a kernel, and go through memory.
            self._env["UCX_TLS"] = "tcp,self"
        self._env["PATH"] = f"{folder}:/usr/bin:/bin"
        self.uid = int(site.run("id", "-u", user=self._user).stdout)

    def submit(self, *flags, before="", options="", gate=""):
        flags += tuple(f"/jobenv:{name}={value}" for name, value in self._env.items())
        flags += "/numcores:4", f"/workdir:{self.folder}", "/stdout:%CCP_JOBID%.out"
        line = f"{before} mpiexec {options} {self._site.python} rank.py {gate}"
        return int(self._site.job("submit", *flags, line, user=self._user).stdout.split()[-1].rstrip("."))

    def printed(self, job):
        return self._site.lines(self.folder / f"{job}.out")

    def ranks(self, job):
        def found():
            ended = self._site.info(job).state.ended
            lines = [line for line in self.printed(job) if line.endswith("}]")]
            assert lines or not ended, (self.printed(job), self._site.results(job))
            return lines

        return json.loads(wait_until(found, "the ranks", timeout=20)[0])


@pytest.fixture(scope="module", params=["mpich", "openmpi", "openmpi5"])
def implementation(site, request):
    return Mpi(site, request.param)


@pytest.fixture(autouse=True)
def _free_nodes(request):
    """A test that fails must not leave its job in the way of the next."""
    yield
    if "site" in request.fixturenames:
        site = request.getfixturevalue("site")
        for job in site.client().jobs(api.JobFilter()):
            if not job.state.ended:
                site.job("cancel", job.id, status=None)


def networks(ranks):
    return {peer.rpartition(".")[0] for rank in ranks for peer in rank["peers"]} - {"127.0.0"}


def test_ranks_span_the_nodes_with_the_jobs_environment_and_limits_and_outlive_the_head(site, implementation):
    job = implementation.submit(before="ulimit -S -s 12345; ln -s . link; cd link;", gate="head-is-back")
    ranks = implementation.ranks(job)
    assert sorted(rank["host"] for rank in ranks) == ["host-n1", "host-n1", "host-n2", "host-n2"]
    assert [f"host-{rank['node']}" for rank in ranks] == [rank["host"] for rank in ranks]
    assert len({rank["pwd"] for rank in ranks}) == 1
    expected = {
        "total": 1 + 2 + 3 + 4,
        "uid": implementation.uid,
        "folder": str(implementation.folder),
        "colour": "green",
        "job": str(job),
        "token": True,
        "limits": [resource.getrlimit(resource.RLIMIT_MEMLOCK)[1], 12345 * 1024],
    }
    assert [{name: rank[name] for name in expected} for rank in ranks] == [expected] * 4

    site.kill()
    site.start_head()
    wait_until(lambda: all(node.connected for node in site.client().nodes()), "the nodes")
    (implementation.folder / "head-is-back").touch()
    site.wait(job)
    assert implementation.printed(job)[-1] == "40"


def test_the_option_of_mpiexec_picks_the_network_and_remote_ranks_die_with_the_task(site, implementation):
    job = implementation.submit(
        "/jobenv:CCP_MPI_NETMASK=10.77.0.0/255.255.0.0", options=f"-env MPICH_NETMASK {FAST}", gate="never"
    )
    ranks = implementation.ranks(job)
    assert networks(ranks) == {"10.78.0"}
    site.job("cancel", job)
    site.wait(job, "Canceled")
    wait_until(lambda: not any(is_alive(rank["pid"]) for rank in ranks), "the ranks to die")


def test_the_clusters_netmask_picks_the_network(site, implementation):
    site.cluscfg("setenvs", "CCP_MPI_NETMASK=10.77.0.0/255.255.0.0")
    try:
        job = implementation.submit()
        assert networks(implementation.ranks(job)) == {"10.77.0"}
        site.wait(job)
    finally:
        site.cluscfg("setenvs", "CCP_MPI_NETMASK=0.0.0.0/0.0.0.0")


def test_a_step_passes_on_its_streams_and_exit_code_and_is_killed_when_its_task_ends(site):
    (site.work / "steps.sh").write_text("""
        other=$(tail -1 $CCP_MPI_HOSTFILE)
        $HYDRA_LAUNCHER_EXEC -x $PACKHORSE_NODE 'echo $PACKHORSE_NODE'
        $HYDRA_LAUNCHER_EXEC $other 'echo $PACKHORSE_NODE $CCP_NODES_CORES "*" %HOME%;' 'echo bad >&2; exit 3' 2> err
        echo $?
        $HYDRA_LAUNCHER_EXEC $other 'setsid sleep 600 & echo $! > left; wait' &
        until [ -s left ]; do sleep 0.02; done
    """)
    site.wait(site.submit("/numcores:4", "/stdout:steps.out", "sh steps.sh"))
    first, remote, status = site.lines("steps.out")
    other = {"n1": "n2", "n2": "n1"}[first]
    assert (remote, status, site.lines("err")) == (f"{other} 2 {first} 2 {other} 2 * %HOME%", "3", ["bad"])
    wait_until(lambda: not is_alive(int(site.lines("left")[0])), "the step to die")
    wait_until(lambda: not os.listdir(site.system_dir(other) / "jobs"), "the job's files to go")


def test_a_bad_netmask_fails_a_task_on_several_nodes_and_names_the_variable(site):
    job = site.submit("/numcores:4", "/jobenv:MPICH_NETMASK=fast", "true")
    site.wait(job, "Failed")
    assert "MPICH_NETMASK cannot be 'fast'." in site.results(job)[0].error_message


def test_the_host_file_comes_in_four_formats_and_the_launchers_variables_can_be_overridden(site):
    job = site.new("/numcores:4")
    for style in ("", "1", "2", "3"):
        flags = f"/env:CCP_MPI_HOSTFILE_FORMAT={style}", "/env:HYDRA_LAUNCHER=ssh", "/env:HYDRA_HOST_FILE="
        site.add(job, "/numcores:4", *flags, "sort $CCP_MPI_HOSTFILE; echo $HYDRA_LAUNCHER$HYDRA_HOST_FILE")
    site.job("submit", f"/id:{job}")
    site.wait(job)
    files = [b"n1\nn2\n", b"n1:2\nn2:2\n", b"n1 slots=2\nn2 slots=2\n", b"n1 2\nn2 2\n"]
    assert [result.output for result in site.results(job)] == [file + b"ssh\n" for file in files]


@pytest.mark.parametrize(
    ("variables", "network", "interface"),
    [
        ({}, None, None),
        ({"CCP_MPI_NETMASK": "0.0.0.0/0.0.0.0"}, None, None),
        ({"CCP_MPI_NETMASK": "10.0.3.4/255.255.0.0"}, "10.0.0.0/16", "eth0"),
        ({"CCP_MPI_NETMASK": "10.0.0.0/255.255.0.0", "MPICH_NETMASK": "10.1.0.0/16"}, "10.1.0.0/16", "ib0"),
        ({"CCP_MPI_NETMASK": "10.0.0.0/255.255.0.0", "MPICH_NETMASK": "0.0.0.0/0.0.0.0"}, None, None),
        ({"CCP_MPI_NETMASK": "10.2.0.0/255.255.0.0"}, "10.2.0.0/16", "no-interface-in-10.2.0.0/16"),
    ],
)
def test_the_jobs_netmask_overrides_the_clusters(variables, network, interface):
    found = mpi.defaults(mpi.Setup(agent="agent", interfaces={"10.0.0.7": "eth0", "10.1.0.7": "ib0"}), variables)
    assert (found.get("OMPI_MCA_btl_tcp_if_include"), found.get("HYDRA_IFACE")) == (network, interface)


@pytest.mark.parametrize(
    ("command", "rest", "netmask"),
    [
        (f"mpiexec -n 2 -env MPICH_NETMASK {FAST} app > log", "mpiexec -n 2 app > log", FAST),
        (f"cd x && /opt/mpirun.mpich -genv MPICH_NETMASK '{FAST}' app", "cd x && /opt/mpirun.mpich app", FAST),
        (["mpiexec", "-env", "MPICH_NETMASK", FAST, "my app", ">"], ["mpiexec", "my app", ">"], FAST),
        (f"echo -env MPICH_NETMASK {FAST}", f"echo -env MPICH_NETMASK {FAST}", ""),
    ],
)
def test_the_netmask_option_is_taken_out_of_an_mpiexec_command_only(command, rest, netmask):
    assert mpi.without_netmask(command) == (rest, netmask)
