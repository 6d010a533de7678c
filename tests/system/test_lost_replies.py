"""The head commits a submission, and the client never hears of it."""

import json
import math
import os
import socket
import threading
from contextlib import closing, suppress

import pytest

from packhorse import JobSpec, TaskSpec, Unavailable
from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home, open_socket_path
from packhorse.model.api import NewJob


def read_message(stream):
    head, length = b"", 0
    while (line := stream.readline()).strip():
        head += line
        if line.lower().startswith(b"content-length:"):
            length = int(line.partition(b":")[2])
    return head and head + line + stream.read(length)


class Proxy:
    """Stands where the head of `home` would, passes requests on to a real one, and drops some replies."""

    def __init__(self, home, real_home):
        self.home, self.to_drop, self.dropped = home, 0, 0
        self._head = LocalEndpoint(real_home)
        os.makedirs(home.run)
        path, folder = open_socket_path(home.run)
        self._listener = socket.create_server(path, family=socket.AF_UNIX)
        os.close(folder)
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def _serve(self):
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as client, self._head.open() as head:
                    self._relay(client, head)

    def _relay(self, client, head):
        with client.makefile("rb") as requests, head.makefile("rb") as replies:
            while request := read_message(requests):
                head.sendall(request)
                reply = read_message(replies)
                if self.dropped < self.to_drop:
                    self.dropped += 1
                    return
                client.sendall(reply)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()


@pytest.fixture
def proxy(shared, tmp_path):
    with closing(Proxy(Home(str(tmp_path / "proxy")), Home(str(shared.home)))) as running:
        yield running


def ids_of(cluster, name):
    return [job["id"] for job in json.loads(cluster.packhorse("jobs", "--name", name, "--json").stdout)]


@pytest.mark.parametrize(
    "words", [("packhorse", "run", "--detach", "--name", "NAME", "--"), ("job", "submit", "/jobname:NAME")]
)
def test_a_command_that_misses_the_reply_tries_again_and_makes_one_job(shared, proxy, words):
    proxy.to_drop = 2
    through_proxy = {"PACKHORSE_HOME": proxy.home.root, "CCP_SCHEDULER": "localhost"}
    said = shared.run(*(word.replace("NAME", words[0]) for word in words), "true", env=through_proxy).stdout
    job_id = int(said.split()[-1].rstrip("."))
    assert (proxy.dropped, ids_of(shared, words[0])) == (2, [job_id])
    shared.wait(job_id)


def test_a_client_that_never_hears_back_says_that_it_cannot_tell(shared, proxy):
    proxy.to_drop = math.inf
    client = Client(LocalEndpoint(proxy.home), retry_seconds=0.2)
    with closing(client), pytest.raises(Unavailable, match="may or may not have been carried out"):
        client.create_job(NewJob(spec=JobSpec(name="in doubt"), tasks=[TaskSpec("true")]))
    (job_id,) = ids_of(shared, "in doubt")
    shared.wait(job_id)
