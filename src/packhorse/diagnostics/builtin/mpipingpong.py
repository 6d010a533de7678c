"""Each pair gets an `mpiexec` of its own, so that one broken node does not take the others' results with it.

The tasks of a run hold one node each, so they cannot start steps. Instead this module is mpiexec's launch agent: it
leaves the line for the other node in the run's folder, where that node's probe finds it.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from packhorse.diagnostics import probing
from packhorse.diagnostics.builtin.ping import LIMITS, within_limits
from packhorse.diagnostics.model import NodeFinding, PairFinding
from packhorse.diagnostics.probing import NETWORK, Probe, built_in, by_pairs, concluded, number, peers, text

_POLL_SECONDS = 0.2
_ADDRESS_VARIABLE = "PACKHORSE_TEST_ADDRESS"
_TRIAL = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"
_RANK = """
import time
from mpi4py.MPI import COMM_WORLD as world
if world.size != 2:
    raise SystemExit("mpi4py and mpiexec belong to different MPI libraries.")
def best(size, count):
    data, trips = bytearray(size), []
    for _ in range(count):
        began = time.perf_counter()
        for sender in 0, 1:
            (world.Send if world.rank == sender else world.Recv)(data, 1 - world.rank)
        trips.append(time.perf_counter() - began)
    return min(trips) / 2
latency, seconds = best(1, 50), best(4 * 10**6, 3)
if world.rank == 0:
    print("pingpong", round(latency * 1e6, 1), round(4 / seconds, 2), flush=True)
time.sleep(0.5)  # MPICH 4.0 on UCX can hang if one rank finalizes while the other is still in a call.
"""
_OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}


@built_in(
    4,
    "Network",
    "MPI Ping-Pong",
    NETWORK,
    peers(2),
    text("mpiexec", "The launcher.", "mpiexec"),
    text("python", "A Python that has mpi4py. By default the node's own."),
    number("seconds", "How long one pair may take.", 60, 1),
    *LIMITS,
    judge=by_pairs,
    check=probing.network_in,
)
def mpipingpong(probe: Probe) -> NodeFinding:
    """Pairs of nodes run an MPI program, and measure latency and bandwidth. It needs mpiexec and mpi4py."""
    from packhorse.node import mpi

    mpiexec, python = shutil.which(probe.values["mpiexec"]), probe.values["python"] or sys.executable
    if os.name == "nt":
        return concluded(["This test cannot launch MS-MPI."])
    if mpiexec is None:
        return concluded([f"It has no {probe.values['mpiexec']}. The parameter mpiexec names another."])
    if (trial := subprocess.run([python, "-c", _TRIAL], capture_output=True, text=True, errors="replace")).returncode:
        cause = trial.stderr.strip().rpartition("\n")[2]
        return concluded([f"{python} cannot load mpi4py and its MPI ({cause}). The parameter python names another."])
    with tempfile.TemporaryDirectory(prefix="packhorse-mpi-") as folder:
        agent, hosts = Path(folder, "agent"), f"{folder}/hosts"
        agent.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", "-m", __name__])} "$@"\n')
        agent.chmod(0o700)
        netmask = {mpi.NETMASK_VARIABLE: str(probe.network() or "")}
        variables = os.environ | mpi.defaults(mpi.Setup(hosts, hosts, str(agent), probing.interfaces()), netmask)
        variables |= mpi.IGNORING_SLURM | _OPEN_MPI | {_ADDRESS_VARIABLE: probe.address()}

        def measure(peer: str, _card: str) -> PairFinding:
            for style in mpi.HOST_FILE_FORMATS:
                Path(f"{hosts}.{style}").write_text(mpi.host_file([(probe.node, 1), (peer, 1)], style))
            printed = _run([mpiexec, "-n", "2", python, "-c", _RANK], variables, int(probe.values["seconds"]))
            if figures := re.search(r"^pingpong (\S+) (\S+)$", printed, re.MULTILINE):
                return within_limits(PairFinding("", float(figures[1]), float(figures[2])), probe.values)
            return PairFinding(" ".join(printed.replace("---", "").split())[:400] or "mpiexec printed nothing.")

        threading.Thread(target=_serve_launches, args=(probe, variables), daemon=True).start()
        return concluded([], facts={"mpiexec": mpiexec}, peers=probe.try_peers("", measure))


def _run(command: list[str], variables: dict[str, str], seconds: int) -> str:
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, env=variables, cwd="/", stdout=output, stderr=output, process_group=0)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output.write(f"\nIt did not end within {seconds} s.".encode())
        output.seek(0)
        return output.read(65_536).decode(errors="replace")


def _serve_launches(probe: Probe, variables: dict[str, str]) -> None:
    def launch(name: str, line: bytes) -> None:
        printed = _run(["/bin/sh", "-c", os.fsdecode(line)], variables, int(probe.values["seconds"]))
        probe.share(f"ended/{name}", printed[-1000:].encode())

    awaited = {f"launches/{visitor}/{probe.node}" for visitor in probe.neighbours(-1)}
    while awaited:
        for name, line in probe.shared(*awaited).items():
            awaited.remove(name)
            threading.Thread(target=launch, args=(name, line), daemon=True).start()
        time.sleep(_POLL_SECONDS)


def _act_as_launch_agent(words: list[str]) -> None:
    from packhorse.diagnostics.calls import connect

    while words[0].startswith("-"):
        words = words[1:]
    probe, node = Probe(connect(), {}), words[0]
    # MPICH would be called back by this host's name, and it is another test that asks whether that resolves.
    line = re.sub(r"(?<= --control-port )[^ :]*", os.environ[_ADDRESS_VARIABLE], " ".join(words[1:]))
    if node == probe.node:
        os.execv("/bin/sh", ["sh", "-c", line])
    probe.share(name := f"launches/{probe.node}/{node}", os.fsencode(line))
    while not (ended := probe.shared(f"ended/{name}")):
        time.sleep(_POLL_SECONDS)
    with suppress(OSError):
        os.write(2, ended[f"ended/{name}"])


if __name__ == "__main__":
    _act_as_launch_agent(sys.argv[1:])
