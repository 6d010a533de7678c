"""Measures a real system-wide head under simulated nodes, on loopback. Usage: scale.py [NAME...]"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil
from run import BIN, TRUE, command, finish, peak_memory_mb, print_heading, report, seconds, xargs_rate

import packhorse
from packhorse import Resources, Sweep, TaskSpec
from packhorse.client import endpoints
from packhorse.client.calls import Client
from packhorse.model.spec.values import MAX_SUBTASKS

SLOTS = 16
TASK_SECONDS = 10


@contextmanager
def simulated_cluster(nodes: int, task_seconds: float, *head_options: str) -> Iterator[psutil.Process]:
    """Yields the head's process once every node is connected. A node that is ever dropped fails the run."""
    with tempfile.TemporaryDirectory(prefix="packhorse-bench-") as folder, ExitStack() as stack:
        os.environ |= {"PACKHORSE_SYSTEM_DIR": folder, "PACKHORSE_HOME": f"{folder}/home"}
        os.environ.pop("CCP_SCHEDULER", None)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        token = command("packhorse", "head", "--listen", address, "--setup-only", *head_options).split()[1]

        log = stack.enter_context(open(f"{folder}/log", "wb"))

        def start(*words: object) -> subprocess.Popen[bytes]:
            process = stack.enter_context(subprocess.Popen(list(map(str, words)), stdin=subprocess.PIPE, stderr=log))
            stack.callback(process.kill)
            return process

        def connected() -> int:
            with suppress(packhorse.Unavailable):
                return sum(node.connected for node in Client(endpoints.SystemEndpoint()).nodes())
            return -1

        head = start(BIN / "packhorse", "head")
        while connected() < 0 and head.poll() is None:
            time.sleep(0.1)
        fakes = start(sys.executable, Path(__file__).with_name("fake_nodes.py"), address, nodes, SLOTS, task_seconds)
        fakes.stdin.write(f"{token}\n".encode())
        fakes.stdin.flush()
        while connected() < nodes and fakes.poll() is None:
            time.sleep(max(1, nodes / 2000))  # A list of thousands of nodes is dear.
        assert fakes.poll() is None, "the simulated nodes could not connect"
        yield psutil.Process(head.pid)
        assert fakes.poll() is None, "a node lost its link"
        head.kill()


def long_sweep(nodes: int, count: int) -> tuple[float, float, float]:
    """The share of slot time that was used from submit to end, the head's CPU seconds per result, and its peak MB."""
    with simulated_cluster(nodes, TASK_SECONDS) as head, packhorse.Cluster() as cluster:
        cpu = sum(head.cpu_times()[:2])
        sizes = (min(MAX_SUBTASKS, count - done) for done in range(0, count, MAX_SUBTASKS))
        tasks = [TaskSpec([TRUE], sweep=Sweep(1, size)) for size in sizes]
        taken = seconds(lambda: finish(cluster.submit(*tasks), count))
        busy = count * TASK_SECONDS / (nodes * SLOTS * taken)
        return busy, (sum(head.cpu_times()[:2]) - cpu) / count, peak_memory_mb(head.pid)


def wide() -> None:
    _, small_cpu, _ = long_sweep(500, 32_000)
    busy, cpu, memory = long_sweep(5000, 1_000_000)
    report("5,000 nodes: slots busy", "", "", 100 * busy, ">=", 93, " %")
    report("  head's peak memory", "", "", memory, "<=", 1000, " MB")
    report(
        "  CPU per result, against 500 nodes",
        f"{cpu * 1e6:.0f} us",
        f"{small_cpu * 1e6:.0f} us",
        cpu / small_cpu,
        "<=",
        2,
    )


def widest() -> None:
    busy, cpu, memory = long_sweep(10_000, 2_000_000)
    report("10,000 nodes: slots busy", f"{cpu * 1e6:.0f} us", "", 100 * busy, ">=", 90, " %")
    report("  head's peak memory", "", "", memory, "<=", 1500, " MB")


def queued() -> None:
    """The jobs are alike. Each takes a whole node, for longer than the run lasts."""
    nodes, count = 5000, 100_000
    task = TaskSpec([TRUE], resources=Resources(SLOTS, SLOTS))
    with simulated_cluster(nodes, 86_400) as head, packhorse.Cluster() as cluster:
        command("cluscfg", "setparams", f"MaxJobsPerUser={nodes + count}")
        for _ in range((nodes + count) // 1000):
            cluster.submit_many([task] * 1000)
        report("100,000 queued on 5,000 nodes: memory", "", "", peak_memory_mb(head.pid), "<=", 750, " MB")


def rate() -> None:
    count = 500_000
    task = TaskSpec([TRUE], sweep=Sweep(1, count))
    with simulated_cluster(50, 0), packhorse.Cluster() as cluster:
        pairs = [(count / seconds(lambda: finish(cluster.submit(task), count)), xargs_rate(5000)) for _ in range(3)]
    ours, xargs = map(median, zip(*pairs, strict=True))
    report("50 nodes, instant tasks: results", f"{ours:,.0f}/s", f"{xargs:,.0f}/s", ours / xargs, ">=", 20)


BENCHMARKS = {each.__name__: each for each in (rate, wide, widest, queued)}

if __name__ == "__main__":
    print_heading()
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
