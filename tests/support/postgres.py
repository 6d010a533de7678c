"""A private PostgreSQL server on loopback. With PACKHORSE_TEST_DATABASE=postgresql, all tests' clusters live in it."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

import psycopg

from tests.support import cluster


def is_chosen():
    return os.environ.get("PACKHORSE_TEST_DATABASE") == "postgresql"


@cache
def shared_server():
    server = Server()
    atexit.register(server.close)
    return server


class Server:
    def __init__(self, *, synced=False):
        installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))  # Debian keeps them off the PATH.
        self._bin = Path(installed[-1] if installed else cluster.needs_program("initdb")).parent
        self._folder = Path(tempfile.mkdtemp(prefix="ph-postgres-"))
        self._account = {"user": "nobody", "cwd": "/"} if os.getuid() == 0 else {}  # It refuses to run as root.
        if self._account:
            shutil.chown(self._folder, "nobody")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._names, self._synced = count(1), synced
        # A locale that sorts otherwise than SQLite does.
        options = "--no-sync", "-Uadmin", "-Atrust", "-EUTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en"
        subprocess.run([self._bin / "initdb", *options, self._folder], check=True, capture_output=True, **self._account)
        self.start()
        self.execute("CREATE ROLE packhorse LOGIN")

    def start(self):
        words = [self._bin / "postgres", "-D", self._folder, "-k", self._folder, "-h", "127.0.0.1", f"-p{self.port}"]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(words + ["-F"] * (not self._synced), stderr=log, **self._account)
        cluster.wait_until(self._answers, "PostgreSQL")

    def stop(self):
        """As in a crash."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self, options="", *, by_socket=False):
        """Its URL, for an account with no special rights."""
        name = f"cluster{next(self._names)}"
        self.execute(f"CREATE DATABASE {name} OWNER packhorse {options}")
        if by_socket:  # For a head in a network namespace.
            return f"postgresql://packhorse@/{name}?host={self._folder}&port={self.port}"
        return f"postgresql://packhorse@127.0.0.1:{self.port}/{name}"

    def execute(self, statement, url=None):
        with psycopg.connect(url or f"postgresql://admin@127.0.0.1:{self.port}/postgres", autocommit=True) as session:
            cursor = session.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(psycopg.OperationalError):
            return self.execute("SELECT 1")
