from contextlib import closing

import pytest

from tests.hooks.bench import Bench
from tests.support.cluster import RealCluster
from tests.support.site import Site


@pytest.fixture(scope="module")
def _personal(tmp_path_factory):
    with closing(RealCluster(tmp_path_factory.mktemp("hooks"))) as cluster:
        yield cluster.up(nodes=2, cores=2)


@pytest.fixture
def personal(_personal):
    """node1 and node2, of two cores each."""
    with closing(Bench(_personal)) as bench:
        yield bench


@pytest.fixture(scope="module")
def _site():
    with closing(Site()) as site:
        site.ann, site.bob = site.add_user("ann"), site.add_user("bob")
        site.plugins = site.folder / "plugins"
        site.plugins.mkdir()
        site.env["PYTHONPATH"] += f":{site.plugins}"
        site.env.pop("PYTHONUNBUFFERED", None)  # It would hide a plugin's output being lost.
        site.start_head()
        for name in ("n1", "n2"):
            site.start_node(name)
        yield site


@pytest.fixture
def site(_site):
    """n1 and n2, of two cores each, run by root and joined over TLS. The jobs are ann's."""
    with closing(Bench(_site, _site.ann)) as bench:
        yield bench
