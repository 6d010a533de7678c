"""Mixed work under faults for a long time. Every job must end as it should, and nothing may grow or be left behind.

The head is killed only in the first fifth of the time, and node1's manager never, so that both have time to show a
leak. Both are still frozen now and then. Run it as root, to have cgroups. Usage: soak.py [--minutes N] [--seed N]
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from operator import neg
from pathlib import Path
from statistics import median

import psutil
from run import BIN, TRUE, command, finish, print_heading, report

import packhorse
from packhorse import JobSpec, Resources, Sweep, TaskSpec, TaskType
from packhorse.client.home import Home

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.web.helpers import Visitor

NODES = ("node1", "node2", "node3")
PATIENCE = 600
"""A job that takes this many seconds is stuck."""
KEPT_SECONDS = 120
RETRIES = 10
"""A task whose runner is killed has failed."""
SETTINGS = (
    f"TtlCompletedJobs={KEPT_SECONDS / 86_400:.6f}",
    *("TaskCancelGracePeriod=1", "HeartbeatInterval=2", "TaskRetryCount=100", "JobRetryCount=100"),
    *("OutputSpoolTotal=2", f"Epilog={TRUE}", f"TaskProlog={TRUE}", "JobScratch=true"),
)


class Workload:
    """Each method runs one piece of work to its end, and checks how it ended."""

    def __init__(self, cluster: packhorse.Cluster, folder: Path) -> None:
        self._cluster, self._folder = cluster, folder

    def _run(self, *tasks: TaskSpec) -> packhorse.Job:
        job = self._cluster.submit(*tasks, job=JobSpec(retries=RETRIES))
        self._see_through(job)
        return job

    def _see_through(self, job: packhorse.Job) -> None:
        """What has failed only for the loss of its runner is run again, as its owner would."""
        while (info := job.wait(PATIENCE)).state != "Finished":
            errors = {result.error_message for result in job.results() if result.state == "Failed"}
            assert "runner" in "".join(errors) + info.error_message, (info, errors)
            job.retry()

    def sweep(self) -> None:
        job = self._run(TaskSpec(["echo", "{}"], sweep=Sweep(1, 300)))
        assert [int(result.output) for result in job.results()] == list(range(1, 301))

    def small_jobs(self) -> None:
        for job in [self._cluster.submit(TaskSpec([TRUE])) for _ in range(20)]:
            self._see_through(job)

    def graph(self) -> None:
        self._run(
            TaskSpec(TRUE, type=TaskType.NODE_PREP),
            TaskSpec("seq 20000", name="loud", sweep=Sweep(1, 4)),
            TaskSpec("sleep 1", depends_on=("loud",), resources=Resources(2, 4)),
            TaskSpec(TRUE, type=TaskType.NODE_RELEASE),
        )

    def failure_and_retry(self) -> None:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            job = self._cluster.submit(TaskSpec("test {} != 7 -o -e mended", sweep=Sweep(1, 20), workdir=folder))
            assert job.wait(PATIENCE).state == "Failed"
            Path(folder, "mended").touch()
            job.retry()
            self._see_through(job)

    def cancel_of_daemons(self) -> None:
        job = self._cluster.submit(TaskSpec("trap '' TERM; (setsid sleep 9999 &); sleep 9999"), job=JobSpec(retries=99))
        time.sleep(2)
        job.cancel()
        assert job.wait(PATIENCE).state in ("Canceled", "Failed")

    def urgent_job(self) -> None:
        self._see_through(
            self._cluster.submit(TaskSpec("sleep 1", resources=Resources(3, 3)), job=JobSpec(priority=4000))
        )

    def slurm_script(self) -> None:
        options = "--parsable", "--ntasks=2", "--output=/dev/null", "--wrap=srun true; true"
        self._see_through(self._cluster.job(int(command("packhorse", "sbatch", *options))))

    def session(self) -> None:
        with packhorse.Executor(2) as executor:
            assert sum(executor.map(neg, range(5000), timeout=PATIENCE)) == -sum(range(5000))

    def diagnostics(self) -> None:
        """A node that is down fails the test, as it should."""
        shown = subprocess.run([BIN / "packhorse", "test", "run", "clockskew", "/timeout:60"], capture_output=True)
        assert b"Result" in shown.stdout, shown

    def console(self) -> None:
        with suppress(ConnectionError):  # The head may have been killed.
            visitor = Visitor(command("packhorse", "web", "--print").strip()).sign_in()
            for page in ("/", "/jobs", "/nodes"):
                visitor.get(page)


def status() -> dict[str, int]:
    found = json.loads(command("packhorse", "status", "--json"))
    return {"head": found["head"]["pid"], **{node["name"]: node["pid"] for node in found["nodes"]}}


class Faults:
    def __init__(self, seed: int, head_is_spared_from: float) -> None:
        self._random, self._spared_from = random.Random(seed), head_is_spared_from

    def _pid(self, *daemons: str) -> psutil.Process:
        return psutil.Process(status().get(self._random.choice(daemons)) or 2**30)

    def kill_the_head(self) -> bool:
        if time.monotonic() > self._spared_from:
            return False
        self._pid("head").kill()
        return True

    def kill_a_node_manager(self) -> bool:
        self._pid(*NODES[1:]).kill()
        return True

    def kill_a_runner(self) -> bool:
        runners = [runner for server in self._pid(*NODES).children() for runner in server.children()]
        return bool(runners) and not self._random.choice(runners).kill()

    def kill_a_fork_server(self) -> bool:
        return bool([server.kill() for server in self._pid(*NODES[1:]).children()])

    def freeze_a_daemon(self) -> bool:
        """For long enough, at times, that a node is given up."""
        daemon = self._pid("head", *NODES)
        daemon.send_signal(signal.SIGSTOP)
        try:
            time.sleep(self._random.uniform(1, 12))
        finally:
            daemon.send_signal(signal.SIGCONT)
        return True

    def force_a_node_offline(self) -> bool:
        command("packhorse", "node", "drain", self._random.choice(NODES), "/reason:soak", "/force")
        return True


def methods(owner: object) -> list[Callable[[], object]]:
    return [getattr(owner, name) for name in vars(type(owner)) if not name.startswith("_")]


def cgroups(home: Home) -> list[Path]:
    memos = Path(home.state).glob("nodes/*/*cgroup")
    return [Path(path) for memo in memos if memo.read_text() for path, _, _ in os.walk(memo.read_text())]


def processes(home: Home) -> list[psutil.Process]:
    def is_ours(info: dict) -> bool:
        is_daemon = any(word.startswith(home.root) for word in info["cmdline"] or ())
        return is_daemon or (info["environ"] or {}).get("CCP_DATA") == home.state

    return [process for process in psutil.process_iter(["cmdline", "environ"]) if is_ours(process.info)]


def megabytes(home: Home, pattern: str) -> float:
    return sum(path.stat().st_size for path in Path(home.state).glob(pattern) if path.is_file()) / 1e6


def sample(home: Home) -> dict[str, float]:
    pids, found = status(), {}
    for name in ("head", NODES[0]):
        daemon = psutil.Process(pids.get(name) or 2**30)
        found |= {f"Memory of {name}, MB": daemon.memory_info().rss / 1e6, f"Descriptors of {name}": daemon.num_fds()}
    return found | {
        "Processes": len(processes(home)),
        "Cgroups": len(cgroups(home)),
        "The store, MB": megabytes(home, "packhorse.db*"),
        "The nodes' files, MB": megabytes(home, "nodes/**/*"),
    }


def soak(home: Home, minutes: float, seed: int) -> tuple[Counter[str], list[dict[str, float]]]:
    done, samples, over = Counter[str](), [], threading.Event()
    faults = methods(Faults(seed, time.monotonic() + minutes * 12))

    def work(pieces: list[Callable[[], object]]) -> None:
        for piece in cycle(pieces):
            piece()
            done[piece.__name__] += 1
            if over.wait(0.5):
                return

    def disturb() -> None:
        for fault in cycle(faults):
            if over.wait(5):
                return
            with suppress(psutil.NoSuchProcess):
                done[fault.__name__] += fault()
            command("packhorse", "up")
            command("packhorse", "node", "online", "/all")  # Killing an Epilog's runner drains a node too.

    def measure() -> None:
        while not over.wait(5):
            with suppress(psutil.NoSuchProcess, FileNotFoundError):
                samples.append(sample(home))

    with packhorse.Cluster() as cluster, ThreadPoolExecutor(5) as pool:
        pieces = methods(Workload(cluster, Path(home.root)))
        threads = [pool.submit(disturb), pool.submit(measure), *(pool.submit(work, pieces[at::3]) for at in range(3))]
        for thread in threads:
            thread.add_done_callback(lambda _: over.set())
        over.wait(minutes * 60)
        over.set()
        for thread in threads:
            thread.result()
        command("packhorse", "node", "online", "/all")
        finish(cluster.submit(TaskSpec([TRUE], resources=Resources(2 * len(NODES), 2 * len(NODES)))))
    return done, samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    home = Home(tempfile.mkdtemp(prefix="packhorse-soak-"))
    os.environ["PACKHORSE_HOME"] = os.environ["PACKHORSE_SYSTEM_DIR"] = home.root
    os.environ.pop("CCP_SCHEDULER", None)
    print(f"If it fails, the logs stay in {home.state}.", flush=True)
    command("packhorse", "up", f"--nodes={len(NODES)}", "--cores=2")
    try:
        command("cluscfg", "setparams", *SETTINGS)
        done, samples = soak(home, options.minutes, options.seed)
        tasks = [each for each in processes(home) if "PACKHORSE_ATTEMPT" in (each.info["environ"] or {})]
        groups = cgroups(home)
    finally:
        command("packhorse", "down")

    print(", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in sorted(done.items())))
    print("Medians of the last quarter, beside those of the second as the baseline:")
    print_heading()
    quarter = len(samples) // 4
    for name in samples[0]:
        early, late = (
            median(each[name] for each in part) for part in (samples[quarter:][:quarter], samples[-quarter:])
        )
        report(name, f"{late:,.1f}", f"{early:,.1f}", late / (early or 1), "<=", 1.1 if "MB" in name else 1.25)
    left = {
        "Tasks' processes after the last job": len(tasks),
        "Processes after `down`": len(processes(home)),
        "Cgroups after `down`": sum(path.exists() for path in groups),
        "Tracebacks in the logs": sum(log.read_text().count("Traceback") for log in Path(home.state).glob("*.log")),
    }
    for name, count in left.items():
        report(name, "", "", count, "<=", 0, "")
    if any(left.values()):
        sys.exit(1)
    shutil.rmtree(home.root)


if __name__ == "__main__":
    main()
