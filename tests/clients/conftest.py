import subprocess
from contextlib import closing

import pytest

from tests.hpcpack.helpers import end_all_jobs
from tests.support.clients import CLIENTS_BIN, ClientCluster
from tests.support.cluster import needs_program
from tests.support.site import needs_root


@pytest.fixture(scope="module")
def _client_cluster(tmp_path_factory):
    needs_root()
    needs_program(CLIENTS_BIN / "python")
    words = "unshare", "--net", "sh", "-ec", f"{needs_program('ip')} link set lo up; echo; exec cat"
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "there is no network namespace"
        with closing(ClientCluster(tmp_path_factory.mktemp("clients"), holder)) as cluster:
            yield cluster


@pytest.fixture
def slurm(_client_cluster, tmp_path):
    _client_cluster.work = tmp_path
    yield _client_cluster
    end_all_jobs(_client_cluster)
