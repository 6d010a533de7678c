"""A private PostgreSQL server on loopback. With PACKHORSE_TEST_DATABASE=postgresql, all tests' clusters live in it."""

import atexit
import os
import pwd
import shutil
import signal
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
    def __init__(self, *, synced=False, site=None):
        """With a `site` that has namespaces, it is one more host there."""
        installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))  # Debian keeps them off the PATH.
        self._bin = Path(installed[-1] if installed else cluster.needs_program("initdb")).parent
        self._folder = Path(tempfile.mkdtemp(prefix="ph-postgres-"))
        self._account = {"user": "nobody"} if os.getuid() == 0 else {}  # It refuses to run as root.
        if self._account:
            shutil.chown(self._folder, "nobody")
        self.host, self.port = site.host("database") if site else "127.0.0.1", cluster.reserve_port()
        self._site = site
        self._names, self._synced = count(1), synced
        # A locale that sorts otherwise than SQLite does.
        options = "--no-sync", "-Uadmin", "-Atrust", "-EUTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en"
        words = self._bin / "initdb", *options, self._folder
        subprocess.run(words, check=True, capture_output=True, cwd="/", **self._account)
        (self._folder / "pg_hba.conf").write_text("local all all trust\nhost all all samenet trust\n")
        self.start()
        self.execute("CREATE ROLE packhorse LOGIN")

    def start(self):
        words = [self._bin / "postgres", "-D", self._folder, "-k", self._folder, "-h", self.host, f"-p{self.port}"]
        account = self._account
        if self._site:  # Only root can enter a namespace.
            words, account = [*self._site.on("database"), f"--setuid={pwd.getpwnam('nobody').pw_uid}", *words], {}
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(words + ["-F"] * (not self._synced), stderr=log, cwd="/", **account)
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
        return f"postgresql://packhorse@{self.host}:{self.port}/{name}"

    def execute(self, statement, url=None):
        url = url or f"postgresql://admin@/postgres?host={self._folder}&port={self.port}"
        with psycopg.connect(url, autocommit=True) as session:
            cursor = session.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(psycopg.OperationalError):
            return self.execute("SELECT 1")
