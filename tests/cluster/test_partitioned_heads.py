"""Three heads, a node and PostgreSQL, each in a network namespace of its own."""

import re
from collections import Counter
from contextlib import closing

import pytest

from tests.support import postgres
from tests.support.cluster import until_file, wait_until

HEADS = "head", "second", "third"


@pytest.fixture
def trio(networked_site):
    site = networked_site
    with closing(postgres.Server(site=site)) as server:
        url, places = server.new_database(), {name: f"{site.host(name)}:443" for name in HEADS}
        site.address = ",".join(places.values())
        for name in HEADS:
            words = "head", "--database", url, "--listen", places[name], "--address", site.address, "--setup-only"
            printed = site.run(*site.on(name), "packhorse", *words, env=on(site, name)).stdout
            site.join_token = printed.split()[1] if printed else site.join_token
        site.start_head().start_node("node1", cores=4)
        for name in HEADS[1:]:
            site.start_standby(name)
            wait_until(lambda name=name: stands_by(site, name), name)
        yield site


def on(site, name):
    return {"PACKHORSE_SYSTEM_DIR": str(site.system_dir(name))}


def stands_by(site, name):
    return site.log(name).endswith("another head is in charge\n")


def terms(site):
    """Which head has had each."""
    return sorted((int(term), name) for name in HEADS for term in re.findall(r"for term (\d+)", site.log(name)))


def test_a_head_that_is_cut_off_is_replaced_once_and_stands_by_when_it_is_back(trio):
    elsewhere = on(trio, "node1") | {
        "PACKHORSE_TOKEN": trio.client().create_token("root"),
        "CCP_SCHEDULER": trio.address,
    }

    def call(*words):
        return trio.run(*trio.on("node1"), "packhorse", *words, env=elsewhere).stdout

    def submit(*words):
        return call("job", "submit", f"/workdir:{trio.work}", *words).split()[-1].rstrip(".")

    held = submit(f"echo $$ >> held; {until_file('go')}")
    sweep = submit("/numcores:1-2", "/parametric:1-300", "echo $PACKHORSE_INDEX >> swept; sleep 0.1")
    wait_until(lambda: trio.lines("held") and trio.lines("swept"), "the work to start")
    # At first the node and the client can still reach it.
    for count, only_from in enumerate(("database", None), 1):
        victim = terms(trio)[-1][1]
        trio.cut_off(victim, only_from)
        call("wait", submit(f"echo {count} >> singles"))
        wait_until(lambda victim=victim: "cannot use the database" in trio.log(victim).splitlines()[-1], "its retreat")
        trio.reconnect(victim)
        wait_until(lambda victim=victim: stands_by(trio, victim), "its return")
        assert [term for term, _ in terms(trio)] == list(range(1, count + 2))
    (trio.work / "go").touch()
    for job in (held, sweep):
        call("wait", job)
    assert (len(trio.lines("held")), trio.lines("singles")) == (1, ["1", "2"])
    assert Counter(trio.lines("swept")) == Counter(map(str, range(1, 301)))
