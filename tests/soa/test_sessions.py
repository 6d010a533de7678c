"""Sessions on a personal cluster of two nodes with one core each."""

import io
import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest

import packhorse
from packhorse import JobSpec, RemoteError, Resources, Session, Unavailable
from packhorse.client import discovery
from packhorse.client.calls import Client
from packhorse.model import api
from packhorse.soa.core import ATTACH_SECONDS
from packhorse.soa.messages import TICKET_VARIABLE, Hello, Ticket, from_line
from packhorse.soa.opening import new_credentials
from packhorse.soa.wire import Channel
from tests.support.cluster import is_alive, wait_until

ONE, TWO = JobSpec(resources=Resources(1, 1)), JobSpec(resources=Resources(2, 2))
CLIENT = """
import os, time, packhorse
session = packhorse.Session("brief", job=packhorse.JobSpec(resources=packhorse.Resources(1, 1)))
session.submit("hold")
fork = os.fork()
if fork:
    print(session.job_id, fork, flush=True)
time.sleep(300)
"""
WAITING_CLIENT = """
import packhorse
session = packhorse.Session("toy", job=packhorse.JobSpec(env={"BROKEN_ON": "node1,node2"}))
print(session.job_id, flush=True)
session.submit(1).result()
"""


def held_by(services, count=1):
    return [int(path.name.partition("-")[2]) for path in services.await_files("held-*", count)]


def test_a_session_answers_calls_and_ends_with_its_job(services):
    services.register("rich", MessageThrottleStartThreshold=50, **{"EnvironmentVariables.GREETING": "hi"})
    with Session("Rich", job=TWO) as session:
        replies = {request: future.result() for request, future in session.as_completed(range(5000))}
        assert replies == {number: 2 * number for number in range(5000)}
        endless = itertools.count()
        assert len(list(itertools.islice(session.as_completed(endless), 10))) == 10
        assert session.submit("echo", value=(large := os.urandom(9_000_000))).result() == large
        assert session.submit("variable", "GREETING").result() == "hi"
        assert session.submit("variable", TICKET_VARIABLE).result() is None

        error = session.submit("fail").exception()
        assert (type(error), error.args, type(error.__cause__)) == (KeyError, ("missing",), RemoteError)
        assert 'toy_service.py", line' in error.__cause__.traceback
        with pytest.raises(RemoteError, match=r"(?s)On node\d:\nTraceback.*Private: only here"):
            session.submit("fail", private=True).result()
        held = [session.submit("hold") for _ in range(2)]
        hosts, broker = held_by(services, 2), services.broker()
        Path("go").touch()
    assert {future.result(0)[0] for future in held} == {"node1", "node2"}
    assert sorted(Path().glob("exited-*")) == sorted(Path(f"exited-{pid}") for pid in hosts)
    assert (services.info(session.job_id).state, broker.is_running()) == ("Finished", False)
    with pytest.raises(RuntimeError, match="closed"):
        session.submit(1)


def test_only_hosts_unpickle_and_only_a_holder_of_the_key_gets_in(services):
    class Marker:
        def __reduce__(self):
            return exec, ("import os; open(f'unpickled-{os.getpid()}', 'w').close()",)

    with Session("toy", job=ONE) as session, closing(Client(discovery.find())) as client:
        session.submit("echo", Marker()).result()
        _, host = session.submit("hold", ".").result()
        assert [path.name for path in Path().glob("unpickled-*")] == [f"unpickled-{host}"]
        broker = services.broker()
        (listener,) = [each.laddr for each in broker.net_connections() if each.status == psutil.CONN_LISTEN]
        assert listener.ip == "127.0.0.1"
        with pytest.raises(ConnectionError):
            Channel(*listener, new_credentials(), Hello("node1", 99))
        ticket = from_line(psutil.Process(host).environ()[TICKET_VARIABLE], Ticket)
        assert ticket.port == listener.port
        assert broker.cmdline()[1:] == ["-P", "-m", "packhorse.soa.broker"]
        assert psutil.Process(host).cmdline()[1:] == ["-P", "-m", "packhorse.soa.host"]

        copy = client.act_on_job(session.job_id, "clone").job_id
        client.act_on_job(copy, "submit")
        assert "It is a copy" in services.wait(copy, "Canceled").error_message
        assert session.submit(4).result() == 8


def test_the_job_grows_with_the_backlog_and_gives_idle_cores_back(services):
    services.register("elastic", ServiceHostIdleTimeout=0.3)
    with Session("elastic") as session:
        futures = [session.submit("hold") for _ in range(3)]
        held_by(services, 2)
        Path("go").touch()
        assert len({future.result() for future in futures}) == 2
        wait_until(lambda: len(services.info(session.job_id).allocation) == 1)
        assert list(Path().glob("exited-*"))
        assert session.submit(1).result() == 2


def test_a_long_call_holds_up_no_other_and_is_sent_again_up_to_the_limit_if_its_host_is_lost(services):
    services.register("once", MessageResendLimit=1)
    with Session("once", job=TWO) as session:
        futures = [session.submit("hold") if number == 700 else session.submit(number) for number in range(1500)]
        long = futures.pop(700)
        assert sum(future.result(60) for future in futures) == 2 * (sum(range(1500)) - 700)
        (first,) = held_by(services)
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: not is_alive(first))
        Path("go").touch()
        assert long.result()[1] != first
        with pytest.raises(Unavailable, match=r"lost its host 2 times.*MessageResendLimit"):
            session.submit("die").result()
        assert session.submit(1).result() == 2


def test_a_host_exits_in_good_order_when_it_or_its_job_is_canceled_but_not_when_its_fork_is_terminated(services):
    services.register("never", MessageResendLimit=0)
    with Session("never", job=ONE) as session, closing(Client(discovery.find())) as client:
        assert session.submit("fork").result() == -signal.SIGTERM
        assert session.submit("variable", "CCP_TASKINSTANCEID").result() == "1"

        futures = [session.submit("hold") for _ in range(2)]
        (first,) = held_by(services)
        client.act_on_task(session.job_id, 1, "cancel", api.TaskAction(subtask=1))
        services.await_files(f"exited-{first}")
        Path("go").touch()
        assert [future.result()[1] == first for future in futures] == [True, False]

        futures = [session.submit("hold", "never") for _ in range(5)]
        wait_until(futures[0].running)
        client.stop_job(session.job_id, "cancel", api.JobStop(message="Enough"))
        assert all("Enough" in str(future.exception()) for future in futures)
        with pytest.raises(Unavailable, match="Enough"):
            session.submit(1)
    assert len(list(Path().glob("exited-*"))) == 2


def test_nodes_where_no_host_comes_up_are_excluded_and_past_the_limit_the_job_is_canceled(services, capfd):
    services.register("impatient", EndpointNotFoundRetryPeriod=0.5)
    services.cluscfg("setparams", "ExcludedNodesLimit=1")
    with Session("impatient", job=JobSpec(env={"HUNG_ON": "node1,node2"})) as session:
        futures = [session.submit(number) for number in range(2)]
        assert all("ExcludedNodesLimit" in str(future.exception()) for future in futures)
    info = services.info(session.job_id)
    assert (info.state, len(info.spec.excluded_nodes)) == ("Canceled", 1)
    assert f"{info.spec.excluded_nodes[0]} is excluded" in capfd.readouterr().err


def test_a_service_that_does_not_load_says_why_at_once_and_ctrl_c_ends_its_job(services):
    with services.started(sys.executable, "-c", WAITING_CLIENT, start_new_session=True) as client:
        job_id = int(client.stdout.readline())
        assert b"ImportError: no solver here" in client.stderr.readline()
        os.killpg(client.pid, signal.SIGINT)
        client.wait(120)
    assert services.info(job_id).state == "Finished"


def test_submit_blocks_while_the_backlog_is_full_and_an_exception_in_the_block_abandons_it(services):
    services.register("narrow", MessageThrottleStartThreshold=3)
    with pytest.raises(ZeroDivisionError), Session("narrow", job=ONE) as session, ThreadPoolExecutor(1) as thread:
        submitted = []
        feeding = thread.submit(lambda: [submitted.append(session.submit("hold")) for _ in range(20)])
        held_by(services)
        wait_until(lambda: len(submitted) >= 5)  # Two are with the broker.
        blocked = not wait([feeding], 0.1).done, len(submitted)
        Path("go").touch()
        assert blocked == (True, 5)
        feeding.result()
        assert [future.exception() for future in submitted] == [None] * 20

        futures = [session.submit("hold", "never") for _ in range(4)]
        wait_until(futures[0].running)
        raise ZeroDivisionError
    assert isinstance(futures[0].exception(0), Unavailable)
    assert futures[-1].cancelled()
    assert services.info(session.job_id).state == "Finished"


def test_what_cannot_open_says_why_and_leaves_nothing(services):
    with pytest.raises(packhorse.NotFound, match="Did you mean toy"):
        Session("toys")
    with pytest.raises(packhorse.InvalidRequest, match="failed validation"):
        Session("toy", job=JobSpec(resources=Resources(3, 3)))
    with pytest.raises(packhorse.InvalidRequest, match="Try an Executor"):
        Session(abs)
    with pytest.raises(packhorse.InvalidRequest, match="Expected a JobSpec"):
        Session("toy", job={"priority": 1})
    with pytest.raises(packhorse.InvalidRequest, match=r"Expected `datetime.*job\.hold_until"):
        Session("toy", job=JobSpec(hold_until=5))
    assert not services.brokers()


def test_calls_go_on_while_the_head_is_away(services):
    with Session("toy", job=ONE) as session:
        host, head = session.submit("hold", ".").result(), services.pid()
        os.kill(head, signal.SIGSTOP)
        try:
            assert session.submit(1).result(60) == 2
        finally:
            os.kill(head, signal.SIGKILL)
        wait_until(lambda: not is_alive(head))
        assert session.submit("hold", ".").result() == host
    assert services.info(session.job_id).state == "Finished"


def test_a_killed_broker_fails_the_calls_and_the_client_cancels_a_job_that_has_no_host(services):
    with Session("toy", job=JobSpec(hold_until=datetime.now(UTC) + timedelta(days=1))) as session:
        future = session.submit(1)
        services.broker().kill()
        assert "broker has gone" in str(future.exception())
    services.wait(session.job_id, "Canceled")


def test_nothing_is_left_when_the_client_is_killed(services):
    services.register("brief", SessionIdleTimeout=0.2)
    with services.started(sys.executable, "-c", CLIENT) as client:
        job_id, fork = map(int, client.stdout.readline().split())
        try:
            (host,), broker = held_by(services), services.broker(client.pid)
            client.kill()
            assert "client has gone" in services.wait(job_id, "Canceled").error_message
        finally:
            os.kill(fork, signal.SIGKILL)
    wait_until(lambda: not is_alive(broker.pid), "the broker to exit")
    assert not is_alive(host)
    assert Path(f"exited-{host}").exists()


def test_ctrl_c_while_a_session_opens_leaves_no_job(services, monkeypatch):
    brokers = []

    class Interrupted(io.StringIO):
        def readline(self):
            raise KeyboardInterrupt

    def start(*arguments, popen=subprocess.Popen, **options):
        brokers.append(broker := popen(*arguments, **options))
        broker.stdout.close()  # Now, so that the broker cannot answer first however slow we are.
        broker.stdout = Interrupted()
        return broker

    monkeypatch.setattr(subprocess, "Popen", start)
    with pytest.raises(KeyboardInterrupt):
        Session("toy", job=JobSpec(name="interrupted"))
    brokers[0].wait(ATTACH_SECONDS - 1)
    with closing(Client(discovery.find())) as client:
        (job,) = (job for job in client.jobs(api.JobFilter()) if job.spec.name == "interrupted")
    assert "client has gone" in services.wait(job.id, "Canceled").error_message
