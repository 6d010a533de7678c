"""Sessions of an ordinary user, on a system-wide cluster whose machines each have a network of their own."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from packhorse.model.api import NodeChange
from packhorse.soa.messages import TICKET_VARIABLE
from tests.support.cluster import is_alive, wait_until
from tests.support.site import Site, sh

CLIENT = """
import json, sys, packhorse
job = packhorse.JobSpec(resources=packhorse.Resources(2, 2))
with packhorse.Session("toy", job=job) as session:
    futures = [session.submit("hold") for _ in range(2)]
    print(session.job_id, flush=True)
    print(json.dumps([future.result() for future in futures]))
"""


@pytest.fixture(scope="module")
def _site():
    site = Site(namespaces=True)
    try:
        site.alice, site.bob = site.add_user("alice"), site.add_user("bob")
        site.start_head()
        for name in ("n1", "n2"):
            site.start_node(name, cores=1)
        site.folder.joinpath("services").mkdir()
        shutil.copy(Path(__file__).with_name("toy_service.py"), site.folder / "services")
        site.folder.joinpath("services/toy.toml").write_text("Service = 'toy_service:Toy'\nSessionIdleTimeout = 1000")
        site.cluscfg("setenvs", f"CCP_SERVICEREGISTRATION_PATH={site.folder}/missing;{site.folder}/services")
        site.token = site.packhorse("token", "create", site.alice).stdout.strip()
        yield site
    finally:
        site.close()


@pytest.fixture
def site(_site):
    for path in _site.work.iterdir():
        path.unlink()
    return _site


def client_on(site, machine, **variables):
    as_alice = ["setpriv", f"--reuid={site.alice}", f"--regid={site.alice}", "--init-groups"]
    if machine != "head":
        variables |= {"CCP_SCHEDULER": site.address, "PACKHORSE_TOKEN": site.token, "PACKHORSE_SYSTEM_DIR": "/none"}
    return site.started(*site.on(machine), *as_alice, site.python, "-c", CLIENT, env=variables)


def both_hosts(site):
    wait_until(lambda: len(list(site.work.glob("held-*"))) == 2, "both hosts")
    return [int(path.name.partition("-")[2]) for path in site.work.glob("held-*")]


def connections(site, machine):
    return site.run(*site.on(machine), "ss", "-Htn").stdout


def test_hosts_on_several_nodes_serve_their_owner_across_a_restart_of_the_head(site):
    with client_on(site, "head") as client:
        job_id = int(client.stdout.readline())
        hosts = both_hosts(site)
        assert {Path(f"/proc/{pid}").owner() for pid in hosts} == {site.alice}
        seen = {user: site.job("export", job_id, user=user, status=None).stdout for user in (site.alice, site.bob)}
        assert [TICKET_VARIABLE in text for text in seen.values()] == [True, False]
        site.kill()
        (site.work / "go").touch()
        site.start_head()
        output, errors = client.communicate(timeout=120)
    assert sorted(node for node, _ in json.loads(output)) == ["n1", "n2"], errors
    assert site.client().wait(job_id, 60).state == "Finished"


def test_the_prefix_picks_the_network_and_hosts_end_a_job_whose_client_and_broker_were_killed(site):
    for number, name in enumerate(("n1", "n2"), 1):
        sh(*site.on(name), "ip", "address", "add", f"10.78.0.{number}/24", "dev", "eth0")
    with client_on(site, "n1", WCF_NETWORKPREFIX="10.78.0.0/24") as client:
        job_id = int(client.stdout.readline())
        hosts, (broker,) = both_hosts(site), psutil.Process(client.pid).children()
        assert "10.78.0.1:" in connections(site, "n2")
        client.kill()
        broker.kill()
    info = site.client().wait(job_id, 60)
    assert (info.state, "broker has gone" in info.error_message) == ("Canceled", True)
    assert not any(map(is_alive, hosts))
    assert all((site.work / f"exited-{pid}").exists() for pid in hosts)


def test_a_remote_client_is_reached_where_it_reaches_the_head_and_outlasts_a_node(site):
    with client_on(site, "n1") as client:
        job_id = int(client.stdout.readline())
        both_hosts(site)
        assert f"{site.hosts['n1']}:" in connections(site, "n2")
        site.cut_off("n2")
        site.client().change_node("n2", NodeChange(remote=True))  # So that only n2 can be given up.
        site.cluscfg("setparams", "HeartbeatInterval=0.1", "InactivityCount=100000", "InactivityCountAzure=2")
        (site.work / "go").touch()
        output, errors = client.communicate(timeout=120)
    assert [node for node, _ in json.loads(output)] == ["n1", "n1"], errors
    assert site.client().wait(job_id, 60).state == "Finished"
