from functools import partial

import pytest

from tests.hpcpack.helpers import end_all_jobs


@pytest.fixture
def shared(shared):
    """The shared cluster, cleared of whatever the test leaves running."""
    yield shared
    end_all_jobs(shared)


@pytest.fixture
def node(shared):
    return partial(shared.packhorse, "node")


@pytest.fixture
def clusrun(shared):
    return partial(shared.packhorse, "clusrun")
