"""A node's display by itself, and the relay of a personal cluster."""

import asyncio
import os
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

from packhorse.model.protocol import x11
from packhorse.model.protocol.messages import DisplayRelay
from packhorse.node.posix.graphics import displays
from tests.support.cluster import is_alive, needs_program, wait_until

ORDER = SimpleNamespace(work_id="a", job_id=7, job_generation="first", attached=False, token="")


async def answer_to(offered, message):
    reader, writer = await asyncio.open_connection("127.0.0.1", offered.port)
    writer.write(message)
    try:
        return await asyncio.wait_for(reader.read(), 10)
    finally:
        writer.close()


@pytest.mark.parametrize("order", "<>")
def test_a_client_is_told_when_nobody_serves_the_display(tmp_path, order):
    async def visit():
        offered = (node := displays.Displays(tmp_path, patience=0.05)).open(ORDER, -1)
        try:
            return await answer_to(offered, x11.Greeting(order, 11, 0, 0, 0).showing(offered.cookie))
        finally:
            node.release(ORDER.work_id)

    answer = asyncio.run(visit())
    assert answer[0] == 0 and answer[8:].startswith(b"packhorse: no client serves the X11 display of job 7.")
    assert not list(tmp_path.iterdir())


def test_a_client_waits_longer_for_a_relay_that_is_there(tmp_path):
    async def visit():
        offered = (node := displays.Displays(tmp_path, patience=0.05)).open(ORDER, -1)
        slow = SimpleNamespace(send=asyncio.Queue().put, receive=asyncio.Event().wait)
        relay = asyncio.create_task(node.serve(ORDER, DisplayRelay(), slow))
        since = time.monotonic()
        await answer_to(offered, x11.Greeting("<", 11, 0, 0, 0).showing(offered.cookie))
        relay.cancel()
        node.release(ORDER.work_id)
        return time.monotonic() - since

    assert asyncio.run(visit()) >= 0.15


def test_silent_and_senseless_connections_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(displays, "_MOST_STRANGERS", 2)

    async def visit():
        offered = (node := displays.Displays(tmp_path)).open(ORDER, -1)
        silent = [await asyncio.open_connection("127.0.0.1", offered.port) for _ in range(3)]
        try:
            return await asyncio.wait_for(silent[0][0].read(), 5), await answer_to(offered, b"GET / HTTP/1")
        finally:
            node.release(ORDER.work_id)
            for _, writer in silent:
                writer.close()

    assert asyncio.run(visit()) == (b"", b"")


@pytest.fixture
def display():
    with subprocess.Popen(
        [needs_program("Xvfb"), "-displayfd", "1", "-nolisten", "tcp", "-noreset"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as server:
        yield {"DISPLAY": f":{int(server.stdout.readline())}", "XAUTHORITY": os.devnull}
        server.terminate()


def test_retry_brings_a_new_relay_and_down_ends_one(cluster, display):
    line = f"test -e again && {needs_program('xdpyinfo')}"
    cluster.up().packhorse("run", "--x11", "sh", "-c", line, env=display, status=1)
    (cluster.work / "again").touch()
    assert "name of display:    127.0.0.1:" in cluster.packhorse("retry", 1, env=display).stdout

    cluster.packhorse("sbatch", "--x11", "--begin=now+1hour", f"--comment={cluster.work}", "--wrap=:", env=display)
    everyone = psutil.process_iter(["cmdline"])
    (relay,) = [each for each in everyone if f"--comment={cluster.work}" in (each.info["cmdline"] or ())]
    cluster.packhorse("down")
    wait_until(lambda: not is_alive(relay.pid), "the relay to leave")
    assert not cluster.status()["head"]["pid"]
