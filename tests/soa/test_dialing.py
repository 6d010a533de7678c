"""What a host does when it cannot connect, with a stand-in for the network, the clock and the head."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from packhorse import PackhorseError, Unavailable
from packhorse.soa import dialing
from packhorse.soa.messages import Hello, Ticket
from packhorse.soa.opening import new_credentials
from packhorse.soa.wire import tls_context

TICKET = Ticket(address="192.0.2.2", credentials=None, patience=60, folder="", service="toy")


@pytest.fixture
def world(monkeypatch):
    world = SimpleNamespace(now=0, head_back_at=0, reachable=None, canceled_at=None)

    def connect(address, *_):
        if address != world.reachable:
            raise ConnectionRefusedError  # As from a firewall.
        return SimpleNamespace(job_id=7, address=address)

    def job(_job_id):
        if world.now < world.head_back_at:
            raise Unavailable("It is away.")

    def sleep(seconds):
        world.now += seconds

    monkeypatch.setenv("CCP_JOBID", "7")
    monkeypatch.setattr("packhorse.soa.wire.CONNECT_SECONDS", 120)
    monkeypatch.setattr(dialing, "Channel", connect)
    monkeypatch.setattr(dialing, "time", SimpleNamespace(monotonic=lambda: world.now, sleep=sleep))
    monkeypatch.setattr(dialing, "discovery", SimpleNamespace(find=lambda: None))
    monkeypatch.setattr(dialing, "Client", lambda *_, **__: SimpleNamespace(job=job))
    monkeypatch.setattr(dialing, "stop_job", lambda *_: setattr(world, "canceled_at", world.now))
    return world


def test_it_reaches_a_broker_without_waiting(world):
    world.reachable = "192.0.2.2"
    assert (dialing.reach(TICKET, Hello("n1", 1)).address, world.now) == ("192.0.2.2", 0)


@pytest.mark.parametrize(("head_back_at", "canceled_at"), [(0, 62), (1001, 1062)])
def test_it_cancels_the_job_only_after_a_live_broker_could_have_excluded_its_node(world, head_back_at, canceled_at):
    world.head_back_at = head_back_at
    with pytest.raises(PackhorseError, match="broker has gone"):
        dialing.reach(TICKET, Hello("n1", 1))
    assert world.canceled_at == canceled_at


@pytest.mark.parametrize("dying", [False, True])
def test_a_listener_is_no_proof_of_a_broker_however_long_it_takes_to_die(world, dying):
    context = tls_context(credentials := new_credentials(), broker=False)
    with ThreadPoolExecutor(1) as thread, socket.create_server(("127.0.0.1", 0)) as listener:
        probing = thread.submit(dialing.cancel_job_if_orphaned, listener.getsockname(), context)
        with listener.accept()[0] as connection:
            listener.close()
            if not dying:
                tls_context(credentials, broker=True).wrap_socket(connection, server_side=True).close()
        probing.result()
    assert (world.canceled_at is not None) == dying
