"""Steps whose ranks speak PMI, on a real cluster. `tests/cluster/test_srun_mpi.py` has real MPI libraries."""

import os
import signal
import sys

import psutil
import pytest

from tests.slurm.test_srun import lines, srun
from tests.support.cluster import is_alive, wait_until

RANK = """
import os, sys, time
rank, size = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
link = os.fdopen(int(os.environ["PMI_FD"]), "rb")

def ask(line):
    os.write(link.fileno(), f"cmd={line}\\n".encode())
    return link.readline().decode().rstrip().rpartition(" value=")[2]

def pause(name):
    with open(name + "-reached", "a") as file:
        print(os.getpid(), os.getppid(), file=file)
    while not os.path.exists(name):
        time.sleep(0.02)

def meet(keys=1):
    for key in range(keys):
        ask(f"put kvsname=x key={rank}.{key} value={rank:01000}")
    ask("barrier_in")
    print(size, sum(int(ask(f"get kvsname=x key={other}.{keys - 1}")) for other in range(size)), flush=True)

def init():
    ask("init pmi_version=1 pmi_subversion=1")

def finalize():
    ask("finalize")
"""


def ranks(body):
    return sys.executable, "-S", "-c", RANK + body


def reached(cluster, name, count):
    """The pids of the ranks and of their runners."""
    wait_until(lambda: len(cluster.lines(f"{name}-reached")) == count, f"the ranks to reach {name}")
    return [tuple(map(int, line.split())) for line in cluster.lines(f"{name}-reached")]


def servers(found):
    pids = {pid for pid, _ in found}
    return [child for _, runner in found for child in psutil.Process(runner).children() if child.pid not in pids]


def test_ranks_on_three_nodes_exchange_more_than_a_ring_holds_and_then_do_so_again(shared):
    done = srun(shared, "-n5", *ranks("init(); meet(500); finalize(); init(); meet(); finalize()"))
    assert lines(done) == ["5 10"] * 10


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        ("init(); meet(); rank == 1 and ask('abort exitcode=7')", 7, "task 1: it called MPI_Abort with the code 7"),
        ("init(); meet(); rank == 1 and os.kill(os.getpid(), 9)", 137, "task 1: it ended without calling MPI_Fin"),
        ("init(); meet(); rank == 0 and sys.exit()", 1, "task 0: it ended without calling MPI_Finalize"),
        ("rank == 2 and sys.exit(3); init(); meet()", 3, "task 2: it ended without calling MPI_Init"),
    ],
)
def test_an_abort_or_a_dead_rank_ends_the_step_with_its_status(shared, body, status, complaint):
    assert complaint in srun(shared, "-n3", *ranks(f"{body}; time.sleep(1000)"), status=status).stderr


def test_the_death_of_the_rank_that_has_the_server_is_not_blamed_on_its_neighbour(shared):
    body = """
while rank and not os.path.exists("served"):
    time.sleep(0.02)
init(); open("served", "w").close(); meet(); rank or os._exit(5)
while True:
    ask("get_appnum")
"""
    assert "task 0: it ended without calling MPI_Fin" in srun(shared, "-N1", "-n2", *ranks(body), status=5).stderr


def test_a_node_has_one_server_from_the_first_call_until_no_rank_needs_it(shared):
    """The first rank starts the server and ends while the second is still in MPI, and then while it is past it."""
    body = "pause('a'); rank and pause('b'); init(); meet(); rank and pause('c'); finalize(); rank and pause('d')"
    with shared.started("packhorse", "srun", "-N1", "-n2", *ranks(body)) as step:
        found = reached(shared, "a", 2)
        assert not servers(found)
        (shared.work / "a").touch()
        (server,) = wait_until(lambda: servers(found), "the server")
        server.send_signal(signal.SIGUSR1)
        (shared.work / "b").touch()
        (last,) = reached(shared, "c", 1)
        wait_until(lambda: [pid for pid, _ in found if is_alive(pid)] == [last[0]], "the first rank to end")
        assert is_alive(server.pid)
        (shared.work / "c").touch()
        wait_until(lambda: not is_alive(server.pid), "the server to leave")
        (shared.work / "d").touch()
        assert (step.communicate(timeout=60)[0], step.returncode) == (b"2 1\n" * 2, 0)


def test_the_death_of_a_server_ends_the_step(shared):
    with shared.started("packhorse", "srun", "-n3", *ranks("init(); pause('never')")) as step:
        os.kill(servers(reached(shared, "never", 3))[0].pid, signal.SIGKILL)
        assert b"its MPI server was killed" in step.communicate(timeout=60)[1]
        assert step.returncode


def test_ranks_meet_although_every_daemon_is_killed_as_they_do(cluster):
    cluster.up(nodes=2, cores=2)
    body = "pause('a'); init(); meet(300); pause('b'); meet(); finalize()"
    with cluster.started("packhorse", "srun", "-n4", *ranks(body)) as step:
        for gate in "ab":
            reached(cluster, gate, 4)
            for pid in [cluster.pid(daemon) for daemon in ("node1", "node2", None)]:
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda pid=pid: not is_alive(pid), "the daemon to die")
            (cluster.work / gate).touch()
            cluster.packhorse("up")
        assert (step.communicate(timeout=60)[0], step.returncode) == (b"4 6\n" * 8, 0)


def test_a_node_without_libpmix_says_so_to_a_rank_and_ignores_a_stranger(cluster):
    (cluster.work / "libpmix.so.2").write_text("not a library")
    cluster.env["LD_LIBRARY_PATH"] = str(cluster.work)
    connect = (
        "import socket; port = int(os.environ['PMIX_SERVER_URI4'].rpartition(':')[2])\n"
        "for words in ('hello', os.environ['PMIX_NAMESPACE']):\n"
        "    link = socket.create_connection(('127.0.0.1', port)); link.send(words.encode())\n"
        "    print(link.recv(1), flush=True)"
    )
    done = srun(cluster.up(), "--mpi=pmix", sys.executable, "-c", f"import os; {connect}", status=1)
    # The step is ended as the second connection closes, so the rank may not get to print that.
    assert (done.stdout in ("b''\n", "b''\n" * 2), "lacks libpmix.so.2" in done.stderr) == (True, True)


def test_what_is_offered_can_be_chosen_and_is_not_passed_down(shared):
    show = 'echo "${PMI_SIZE:+pmi}${PMIX_RANK:+x}"'
    for kind, shown in (("none", ""), ("pmi2", "pmi"), ("pmix_v4", "x")):
        assert lines(srun(shared, "-n2", f"--mpi={kind}", "sh", "-c", show)) == [shown] * 2
    nested = f"export UCX_NET_DEVICES=ib7; srun --overlap --mpi=none -n1 sh -c '{show}$UCX_NET_DEVICES'"
    assert lines(srun(shared, "-N1", "-n2", "sh", "-c", nested)) == ["ib7"] * 2


def test_the_first_node_of_a_personal_cluster_serves_as_the_address_to_meet_at(shared):
    (shared.work / "meet.py").write_text(
        "import os, socket, sys\n"
        "hosts = os.environ['MASTER_ADDR'], sys.argv[2].partition(':')[0], sys.argv[3].partition('=')[2]\n"
        "print(*{socket.gethostbyname(host) for host in hosts}, sys.argv[4] == os.environ['HEAD'])\n"
    )
    script = (
        'export HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1); export MASTER_ADDR=$HEAD;'
        f"srun {sys.executable} meet.py --rdzv_endpoint $HEAD:29500 --master-addr=$HEAD $HEAD"
    )
    shared.packhorse("sbatch", "--wait", "-N2", "-o", "out", f"--wrap={script}")
    assert shared.lines("out") == ["127.0.0.1 True"] * 2
