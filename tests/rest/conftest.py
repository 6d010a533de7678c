import getpass
import socket
from contextlib import closing

import pytest

pytest.register_assert_rewrite("tests.rest.helpers")

from packhorse.client.wire import trust  # noqa: E402
from tests.rest.helpers import Rest  # noqa: E402
from tests.support.cluster import RealCluster  # noqa: E402


@pytest.fixture(scope="session")
def listening(tmp_path_factory):
    """Two nodes of two cores, shared by all of these tests. They leave no job running."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with closing(RealCluster(tmp_path_factory.mktemp("rest"))) as cluster:
        said = cluster.packhorse("up", "--nodes", 2, "--cores", 2, "--listen", address).stdout
        with open(said.partition("with the certificate ")[2].splitlines()[0].removesuffix(".")) as file:
            context = trust.context_for(file.read())
        yield address, context, cluster.packhorse("token", "create", getpass.getuser()).stdout.strip()


@pytest.fixture
def rest(listening):
    address, context, token = listening
    with closing(Rest(address, context, f"LAB\\{getpass.getuser().upper()}", token)) as client:
        yield client
