import pytest

from tests.hpcpack.helpers import end_all_jobs


@pytest.fixture
def shared(shared):
    """The shared cluster, cleared of whatever the test leaves running."""
    yield shared
    end_all_jobs(shared)
