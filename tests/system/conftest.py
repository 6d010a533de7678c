import pytest


@pytest.fixture
def api(shared, monkeypatch):
    """The Python API, connected to the shared cluster and called from its work folder."""
    monkeypatch.chdir(shared.work)
    with shared.api() as connection:
        yield connection
