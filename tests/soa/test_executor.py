import asyncio
import os
import re
import signal
import sys
import threading
import time
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest

from packhorse import Executor, JobSpec, RemoteError, Session, Unavailable
from packhorse.client import discovery
from packhorse.client.calls import Client
from packhorse.model import api
from tests.support.cluster import wait_until

ROOT = Path(__file__).parent.parent.parent
SCRIPT = """
import dataclasses, pathlib, time, packhorse, beside

@dataclasses.dataclass
class Point:
    x: int

def moved(point):
    return Point(point.x + beside.STEP)

def late():
    time.sleep(0.2)
    pathlib.Path("late").touch()

executor = packhorse.Executor(1)
print(executor.submit(moved, Point(1)).result() == Point(3), executor.job_id)
executor.submit(late)
"""
CHANGING_SCRIPT = """
import packhorse, sqlite3
options, futures, connection = {}, [], sqlite3.connect(":memory:")
with packhorse.Executor(1) as executor:
    for number in range(3):
        options["number"] = number
        futures.append(executor.submit(lambda: (number, options["number"])))
    print([future.result() for future in futures])
    def cell(): return "old"
    first = executor.submit(cell)
    def cell(): return "new"
    print(first.result(), executor.submit(cell).result())
    print(*executor.submit(lambda: connection.total_changes).exception().__notes__)
"""
WAITING_SCRIPT = """
import packhorse
executor = packhorse.Executor(1, python="./wrapper")
print(executor.job_id, flush=True)
executor.submit(abs, 1).result()
"""
FLOODING_SCRIPT = """
import ctypes, os, packhorse, pathlib, select

def flood():
    written = 0
    while written < 200 * 2**20 and select.select([], [1], [], 1)[1]:
        written += os.write(1, b"x" * 4096)
    pathlib.Path(f"wrote-{written}").touch()
    return written + ctypes.PyDLL(None).write(1, b"x" * 10**6, 10**6)  # With the global lock held.

with packhorse.Executor(1) as executor:
    print("", executor.submit(flood).result())
"""


def holder():
    """A function that travels by value, as this module cannot be imported by its name."""

    def hold(name):
        Path("held").touch()
        while not os.path.exists(name):
            time.sleep(0.01)
        return name

    return hold


async def in_executor(executor, *call):
    return await asyncio.get_running_loop().run_in_executor(executor, *call)


def test_it_runs_functions_as_any_executor_does(services):
    with Executor(2) as executor:
        assert isinstance(executor, futures.Executor)
        assert executor.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert list(executor.map(lambda a, b: a * b, range(3000), range(5000), chunksize=7)) == [
            n * n for n in range(3000)
        ]
        results = executor.map(divmod, [1, 1], [1, 0])
        assert next(results) == (1, 0)
        with pytest.raises(ZeroDivisionError) as caught:
            next(results)
        assert isinstance(caught.value.__cause__, RemoteError)
        assert executor.submit(sys.exit, 3).exception().code == 3
        assert "cannot pickle" in str(executor.submit(id, threading.Lock()).exception())
        assert "cannot pickle" in str(executor.submit(lambda: threading.Lock()).exception())

        executor.submit(time.sleep, 0.01).add_done_callback(
            lambda _: threading.current_thread() is threading.main_thread() or pytest.fail("Not an Exception")
        )
        assert asyncio.run(in_executor(executor, abs, -2)) == 2
        chained = futures.Future()
        executor.submit(abs, -1).add_done_callback(lambda done: chained.set_result(executor.submit(str, done.result())))
        assert chained.result(60).result(60) == "1"
        with futures.ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda n: executor.submit(abs, -n).result(), range(200))) == list(range(200))
        with pytest.raises(TimeoutError):
            next(executor.map(holder(), ["go"], timeout=0.05))
        Path("go").touch()
    for late in (lambda: executor.submit(abs, 1), lambda: executor.map(abs, [])):
        with pytest.raises(RuntimeError):
            late()
    executor.shutdown()
    assert services.info(executor.job_id).state == "Finished"
    with pytest.raises(ValueError, match="max_workers"):
        Executor(0)


def test_what_is_canceled_never_runs_and_what_runs_cannot_be_canceled(services):
    executor = Executor(1)
    first = executor.submit(holder(), "go")
    rest = [executor.submit(os.mkdir, f"ran-{number}") for number in range(10)]
    services.await_files("held")
    assert (first.running(), first.cancel(), rest[5].cancel()) == (True, False, True)
    assert futures.wait([rest[5]], timeout=0).done
    executor.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in rest[1:])
    Path("go").touch()
    wait_until(lambda: services.info(executor.job_id).state == "Finished")
    executor.shutdown()
    assert first.result(0) == "go"
    assert [path.name for path in Path().glob("ran-*")] == ([] if rest[0].cancelled() else ["ran-0"])


def test_a_script_uses_its_own_classes_and_modules_and_its_calls_finish_before_it_exits(services):
    Path("code").mkdir()
    Path("code/beside.py").write_text("STEP = 2")
    Path("code/script.py").write_text(SCRIPT)
    same, job_id = services.run(sys.executable, "code/script.py").stdout.split()
    assert (same, Path("late").exists(), services.info(int(job_id)).state) == ("True", True, "Finished")


def test_a_python_that_is_no_host_is_reported_and_ctrl_c_does_not_wait_for_the_calls(services):
    Path("wrapper").write_text("#!/bin/sh\necho No licence")
    Path("wrapper").chmod(0o755)
    with services.started(sys.executable, "-c", WAITING_SCRIPT) as client:
        job_id = int(client.stdout.readline())
        assert client.stderr.readline().endswith(b"will be tried again: No licence\n")
        client.send_signal(signal.SIGINT)
        client.wait(120)
    assert services.info(job_id).state == "Finished"


def test_a_lambda_sees_the_globals_of_its_moment_and_a_global_that_cannot_travel_is_named(services):
    assert services.run(sys.executable, "-c", CHANGING_SCRIPT).stdout.splitlines() == [
        "[(0, 0), (1, 1), (2, 2)]",
        "old new",
        "The call uses the global `connection`. Have an initializer make it on each host.",
    ]


def test_a_folder_that_the_node_lacks_is_an_error(services, monkeypatch):
    for opened, call in ((Executor, [os.getcwd]), (partial(Session, "toy"), [1])):
        (folder := services.work / "only here").mkdir()
        monkeypatch.chdir(folder)
        with opened(job=JobSpec(hold_until=datetime.now(UTC) + timedelta(days=1))) as session:
            future = session.submit(*call)
            monkeypatch.chdir(services.work)
            folder.rmdir()
            with closing(Client(discovery.find())) as client:
                client.modify_job(session.job_id, api.JobChange(spec={"hold_until": None}))
            with pytest.raises(Unavailable, match=r"folder .*only here cannot be entered on node\d: No such file"):
                future.result()
        assert "cannot be entered" in services.info(session.job_id).error_message


def test_a_call_that_is_killed_for_memory_says_so(services):
    def hog():
        _held = b"x" * 400 * 2**20
        time.sleep(60)

    with Executor(1, job=JobSpec(process_memory=150)) as executor:
        with pytest.raises(BrokenProcessPool, match="memory limit of 150 MB"):
            executor.submit(hog).result()
        assert executor.submit(abs, -1).result() == 1


def test_calls_wait_while_nobody_reads_the_clients_output_and_none_of_it_is_lost(services):
    with services.started(sys.executable, "-c", FLOODING_SCRIPT) as client:
        (mark,) = services.await_files("wrote-*")
        output, total = client.communicate(timeout=120)[0].split()
    assert int(mark.name.removeprefix("wrote-")) < 200 * 2**20
    assert len(output) == int(total)


def test_the_examples_in_the_manual_run(services):
    blocks = re.findall(
        r"```(?:python|toml)\n(?:# (\S+)\n)?(.*?)```", (ROOT / "docs/services.md").read_text(), re.DOTALL
    )
    Path("services").mkdir()
    for name, text in blocks:
        if name:
            Path(name).write_text(text)
    script = "".join(text for name, text in blocks if not name)
    done = services.run(sys.executable, "-c", script, env={"CCP_SERVICEREGISTRATION_PATH": "services"})
    assert done.stdout == "333283335000\nTrue\n1229\n"


def test_the_option_prices_agree_with_the_formula(services):
    rows = services.run(sys.executable, ROOT / "examples/options/price.py", "--paths", 100_000).stdout.splitlines()[1:]
    assert len(rows) == 5
    for _strike, simulated, error, exact in (map(float, row.split()) for row in rows):
        assert abs(simulated - exact) < 4 * error < 0.3
