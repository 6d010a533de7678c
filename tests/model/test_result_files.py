"""Whatever a run does to the folder of its results harms neither the node manager nor the runs after it."""

import os
import subprocess
import sys

import pytest

from packhorse.model.protocol.messages import AttemptResult, Outcome
from packhorse.node import run_files
from packhorse.node.posix.result_folders import ResultFolders


@pytest.fixture
def folder(tmp_path):
    yield (made := ResultFolders(tmp_path).provide("work", "ann", -1))
    subprocess.run(["rm", "-rf", made], check=True)


def test_a_node_manager_starts_beside_a_tree_that_is_too_deep_to_remove(tmp_path, folder):
    path = folder
    for _ in range(sys.getrecursionlimit()):
        os.mkdir(path := f"{path}/d")
    (stale := tmp_path / folder / "gone.1.json").write_text("{}")
    ResultFolders(tmp_path).finish_adoption()
    assert not stale.exists()


def test_a_folder_that_a_run_has_closed_is_open_for_the_next(tmp_path, folder):
    os.chmod(folder, 0o400)
    assert ResultFolders(tmp_path).provide("next", "ann", -1) == folder
    assert os.stat(folder).st_mode & 0o777 == 0o700


def test_a_run_that_cannot_reach_the_folder_has_reported_nothing(folder, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    ended = AttemptResult(1, Outcome.EXITED, 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", refuse)  # Nothing else would keep root out.
        patch.setattr(run_files, "remove", lambda path: None)
        run_files._take_result(f"{folder}/work.1.json", ended)
    assert ended == AttemptResult(1, Outcome.EXITED, 0)
