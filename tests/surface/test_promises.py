"""No public name, flag or route disappears, and none is added unawares."""

import json
import subprocess
import sys

import pytest

import packhorse
from tests.surface import inventory


@pytest.fixture(scope="module")
def offered():
    """From a new process, since other tests register routes and commands of their own."""
    script = "import json, tests.surface.inventory as i; print(json.dumps(i.offered(), default=list))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=inventory.PROMISED.parents[2])
    return {thing: set(parts) for thing, parts in json.loads(printed).items()}


def test_all_that_was_promised_is_still_offered(offered):
    assert list(inventory.broken(inventory.promised(), offered)) == []


def test_all_that_is_offered_has_been_promised(offered):
    assert inventory.unlisted(inventory.promised(), offered) == [], "Make these private, or run `make surface`."


@pytest.mark.parametrize(
    ("wait", "missed"),
    [
        (lambda self, timeout=None, poll=1, *, progress=False: None, []),
        (lambda self, seconds=None, *, progress=False: None, ["timeout", "timeout@1"]),
        (lambda self, poll=1, timeout=None, *, progress=False: None, ["timeout@1"]),
        (lambda self, timeout, *, progress=False: None, ["timeout!"]),
    ],
)
def test_a_changed_signature_is_noticed(monkeypatch, wait, missed):
    old = {thing: set(parts) for thing, parts in inventory.python_names()}
    monkeypatch.setattr(packhorse.Job, "wait", wait)
    new = {thing: set(parts) for thing, parts in inventory.python_names()}
    assert list(inventory.broken(old, new)) == [f"python Job.wait(): {part}" for part in missed]
