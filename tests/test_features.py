"""docs/features.md backs each claim with a test that exists. The tests are parsed, as collecting them is slow."""

import ast
import re
from pathlib import Path

TESTS = Path(__file__).parent
PAGE = (TESTS.parent / "docs/features.md").read_text()
NAMED = re.compile(r"`(test_\w+)`")


def test_every_test_that_the_page_names_exists():
    named, defined = set(NAMED.findall(PAGE)), set()
    for path in TESTS.rglob("test_*.py"):
        if not named.isdisjoint(re.findall(r"def (test_\w+)", source := path.read_text())):
            defined |= {each.name for each in ast.parse(source).body if isinstance(each, ast.FunctionDef)}
    assert named
    assert sorted(named - defined) == []


def test_every_feature_has_a_status_and_unless_it_is_absent_a_test():
    rows = re.findall(r"^\|(.*)\|(.*)\|(.*)\|$", PAGE, re.MULTILINE)
    features = [row for row in rows if row[1].strip() not in ("Status", "---")]
    assert features
    for feature, status, tests in features:
        assert re.match(r" (Works|Differs: |Stand-in: |Absent)", status), feature
        assert status.startswith(" Absent") or NAMED.search(tests) or tests == " The same ", feature
