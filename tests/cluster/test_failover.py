"""Two heads on one real PostgreSQL. Tasks keep their own record of what ran."""

import errno
import gc
import os
import signal
import ssl
import subprocess
import threading
from collections import Counter
from contextlib import closing, contextmanager

import psutil
import pytest

from packhorse import Sweep, TaskSpec
from packhorse.client.wire import trust
from packhorse.model.api import JobFilter, NewJob
from tests.support import postgres
from tests.support.cluster import until_file, wait_until
from tests.support.heads import HEADS, TwoHeads


@pytest.fixture(scope="module")
def pair():
    with closing(postgres.Server()) as server, closing(TwoHeads(server)) as site:
        site.set_up()
        yield site


@contextmanager
def work_that_must_come_through(pair):
    """A long task, a sweep and a stream of submits are all under way inside the block."""
    for path in pair.work.iterdir():
        path.unlink()
    client, accepted, over = pair.remote(), {}, threading.Event()

    def submit(command, **task):
        return client.create_job(NewJob(tasks=[TaskSpec(command, workdir=str(pair.work), **task)])).job_id

    def keep_submitting():
        while not over.wait(0.1):
            accepted[len(accepted)] = submit(f"echo {len(accepted)} >> singles")

    # At its end it calls the head, which by then is another.
    held = submit(f"echo $$ >> held; {until_file('go')}; job view $CCP_JOBID")
    second_half = f"[ $PACKHORSE_INDEX -lt 200 ] || {until_file('go')}"
    sweep = submit(f"echo $PACKHORSE_INDEX >> swept; sleep 0.02; {second_half}", sweep=Sweep(1, 300))
    wait_until(lambda: pair.lines("held") and len(pair.lines("swept")) > 10, "the work to start")
    submitter = threading.Thread(target=keep_submitting)
    submitter.start()
    try:
        wait_until(lambda: accepted, "a submit")
        yield
        before = len(accepted)
        wait_until(lambda: len(accepted) > before + 1, "submits to go on")
    finally:
        over.set()
        submitter.join()
        (pair.work / "go").touch()
    for job in (held, sweep, *accepted.values()):
        assert client.wait(job, 60).state == "Finished"
    assert len(pair.lines("held")) == 1
    assert Counter(pair.lines("swept")) == Counter(map(str, range(1, 301)))
    assert Counter(pair.lines("singles")) == Counter(map(str, accepted))
    assert max(job.id for job in client.jobs(JobFilter())) == max(accepted.values())


def other(name):
    return HEADS[name == "head"]


def test_the_standby_takes_over_from_a_head_that_is_killed(pair):
    victim = pair.settle()
    with work_that_must_come_through(pair):
        pair.kill(victim)
        wait_until(lambda: pair.term(other(victim)), "the takeover")
    pair.start(victim)


def test_a_frozen_head_is_replaced_and_changes_nothing_when_it_wakes(pair):
    victim = pair.settle()
    with work_that_must_come_through(pair):
        os.kill(pair.pid(victim), signal.SIGSTOP)
        try:
            term = wait_until(lambda: pair.term(other(victim)), "the takeover")
            wait_until(lambda: pair.remote().node("node1").connected, "the node to follow")
        finally:
            os.kill(pair.pid(victim), signal.SIGCONT)
        assert pair.settle() == other(victim)
    assert (pair.term(victim), pair.term(other(victim))) == (None, term)
    assert "no longer in charge" in pair.log(victim)
    assert not psutil.Process(pair.pid(victim)).children()
    local = {"PACKHORSE_SYSTEM_DIR": str(pair.system_dir(victim))}
    assert "stands by" in pair.job("list", env=local, status=1).stderr


def test_work_goes_on_across_a_crash_of_the_database(pair):
    pair.settle()
    with work_that_must_come_through(pair):
        pair.server.stop()
        wait_until(lambda: not any(map(pair.term, HEADS)), "the head to step down")
        pair.server.start()


def test_a_login_and_a_join_command_name_every_head(pair):
    elsewhere = {"PACKHORSE_SYSTEM_DIR": os.devnull, "PACKHORSE_HOME": str(pair.folder / "elsewhere")}
    pair.packhorse("login", pair.heads, env=elsewhere, stdin=pair.token.encode())
    assert pair.packhorse("token", "join", env=elsewhere).stdout.split()[-1] == pair.heads
    assert "node1" in pair.packhorse("node", "list", f"/scheduler:{pair.places[pair.active()]}", env=elsewhere).stdout


@pytest.mark.parametrize("fault", [ssl.SSLEOFError(), TimeoutError(), OSError(errno.EHOSTUNREACH, "No route")])
def test_a_client_tries_again_if_a_head_fails_just_after_it_has_answered(pair, monkeypatch, fault):
    connect, faults = trust.connect, [fault, None, fault]

    def unsteady(address, context):
        if context.verify_mode == ssl.CERT_REQUIRED and faults and (due := faults.pop()):
            raise due
        return connect(address, context)

    monkeypatch.setattr(trust, "connect", unsteady)
    client = pair.remote()
    for _ in ("its first connection", "a later one"):
        with closing(client):
            assert [node.name for node in client.nodes()] == ["node1"]
    assert faults == []


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_client_that_is_dropped_stops_watching_for_a_takeover(pair):
    before = set(threading.enumerate())
    pair.remote().nodes()
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before, "its threads to end")


def test_a_head_that_is_in_charge_again_can_stop_its_hook_and_has_kept_nothing_else(site):
    site.use_postgresql()
    prolog = site.folder / "prolog"
    trap = "trap 'echo $$ >> told; exit' INT TERM"
    prolog.write_text(f"#!/bin/sh\ncd {site.work}; {trap}; echo $$ >> began; {until_file('never')}\n")
    prolog.chmod(0o755)
    site.start_head(PrologSlurmctld=prolog).start_node("node1")
    job = site.submit("true")
    wait_until(lambda: site.lines("began"), "the hook")
    postgres.shared_server().execute("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'")
    wait_until(lambda: site.log("head").count("@head connected") == 2, "the next term")
    site.job("cancel", job)
    assert (site.client().wait(job, 60).state, site.lines("told")[:1]) == ("Canceled", site.lines("began"))
    wait_until(lambda: len(psutil.Process(site.pid()).children()) == 1, "the old fork server to go")
    opened = subprocess.run(["ls", "-l", f"/proc/{site.pid()}/fd"], capture_output=True, text=True).stdout
    assert opened.count("/hooks/runners\n") == 1
