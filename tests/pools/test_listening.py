"""Where a personal cluster serves the nodes of its pools."""

import os
from types import SimpleNamespace

import pytest

from packhorse.cli import node_pools
from packhorse.model.errors import InvalidRequest
from tests.support.cluster import reserve_port


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """Each address that the cluster is told to listen on, on a machine whose name stands for 127.0.0.7."""
    addresses = []
    monkeypatch.setenv("PACKHORSE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename="127.0.0.7"))
    monkeypatch.setattr(node_pools.cluster, "arrange", lambda listen: addresses.append(listen))
    return addresses


def test_it_listens_only_on_the_address_that_the_nodes_dial(opened, capsys):
    port = reserve_port()
    for dialed in ("", f"127.0.0.1:{port}"):
        with node_pools._open_to_nodes(None, dialed):
            pass
    assert (opened[0][0], opened[1]) == ("127.0.0.7", ("127.0.0.1", port))
    assert "No other machine can reach that" in capsys.readouterr().err


def test_an_address_that_is_not_this_machines_opens_nothing(opened):
    with pytest.raises(InvalidRequest, match="--listen"), node_pools._open_to_nodes(None, "203.0.113.9:8443"):
        pass
    assert not opened
