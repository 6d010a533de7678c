import pytest

from tests.support.site import Site


def _site(**options):
    site = Site(**options)
    yield site
    site.close()


@pytest.fixture
def site():
    """A site on loopback. Nothing is started: call `start_head` and `start_node`."""
    yield from _site()


@pytest.fixture
def networked_site():
    """The same, with each host in a network namespace of its own."""
    yield from _site(namespaces=True)
