"""The tables that share the tests out among `make`'s targets."""

import re
from pathlib import Path

import pytest

from tests import tiers
from tests.support.site import needs_root

ROOT = Path(__file__).parents[1]


def test_every_pattern_names_a_test():
    tests = [
        f"{path.relative_to(ROOT)}::{name}"
        for path in ROOT.glob("tests/**/test_*.py")
        for name in re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE)
    ]
    assert [pattern for pattern in tiers.PATTERNS if not any(tiers.matches(test, pattern) for test in tests)] == []


def test_only_a_heavy_test_may_use_root():
    with pytest.raises(AssertionError, match="must be listed"):
        needs_root()


def test_the_demo_installs_the_versions_that_are_tested():
    demo, tested = (
        set(re.findall(r"^[\w.-]+==\S+", (ROOT / name).read_text(), re.MULTILINE))
        for name in ("requirements-demo.txt", "requirements.txt")
    )
    assert set() < demo < tested
