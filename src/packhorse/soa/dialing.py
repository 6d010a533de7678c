"""How a host reaches its broker, and ends a job that has none.

A host that cannot connect does not know whether the broker is dead or its own node is cut off. A live broker would
exclude the node, so a host that is still running well after that was due may cancel the job.
"""

import os
import ssl
import sys
import time
from contextlib import suppress

from packhorse.client import discovery
from packhorse.client.calls import Client
from packhorse.model.errors import PackhorseError, Unavailable
from packhorse.soa.head_client import stop_job
from packhorse.soa.messages import Hello, Ticket
from packhorse.soa.network import PREFIX_VARIABLE, is_loopback
from packhorse.soa.wire import Channel, connect

RETRY_SECONDS = 2
_GONE = "The session's broker has gone."


def reach(ticket: Ticket, hello: Hello) -> Channel:
    address, waited, problems = ticket.address, 0.0, set[str]()
    while waited <= ticket.patience:
        began = time.monotonic()
        try:
            channel = Channel(address, ticket.port, ticket.credentials, hello)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError) and is_loopback(address):
                raise _give_up(f"{_GONE} Or {hello.node} is another machine, and needs {PREFIX_VARIABLE}.") from None
            if (problem := f"Cannot reach the broker at {address}: {error.strerror or error}.") not in problems:
                problems.add(problem)
                print(problem, file=sys.stderr, flush=True)
        else:
            if channel.job_id != _job_id():
                raise _give_up(f"It is a copy of job {channel.job_id}. Only a client can open a session.")
            return channel
        spent = time.monotonic() - began + RETRY_SECONDS
        time.sleep(RETRY_SECONDS)
        with suppress(Unavailable):  # While the head is away, the broker can exclude nobody.
            Client(discovery.find(), retry_seconds=0).job(_job_id())
            waited += spent
    raise _give_up(_GONE)


def cancel_job_if_orphaned(address: tuple[str, int], context: ssl.SSLContext) -> None:
    """For a host whose connection has just ended. A refusal from where the broker was leaves no doubt."""
    for _ in range(2):  # A process that is dying may still have its listener, but resets where a broker would answer.
        try:
            connect(address, context).close()
            return
        except ConnectionRefusedError:
            _give_up(_GONE)
            return
        except OSError:
            pass


def _give_up(reason: str) -> PackhorseError:
    stop_job(Client(discovery.find()), _job_id(), reason)
    return PackhorseError(reason)


def _job_id() -> int:
    return int(os.environ["CCP_JOBID"])
