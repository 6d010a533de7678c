"""Files that others have published. They are not ours to ship, so the tests that read them need to be told where."""

import os
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "samples"
"""Files of the same kinds that we wrote, which are always there."""


def folder(name):
    if not (root := os.environ.get("PACKHORSE_TEST_CORPUS")):
        pytest.skip("PACKHORSE_TEST_CORPUS names no folder of real files")
    return Path(root, name)
