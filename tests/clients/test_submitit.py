"""submitit, and Hydra's launcher that is built on it."""

from tests.support.clients import PROGRAMS


def test_submitit_gets_results_sees_each_ending_and_resumes_from_checkpoints(slurm):
    report = slurm.program("with_submitit.py")
    assert "ZeroDivisionError" in report.pop("raised")
    assert report == {
        "mapped": [1, 4, 9],
        "spread": [[rank, rank % 2, rank // 2, 4, ["node1", "node2"]] for rank in range(4)],
        "gpus": "2",
        "resumed": [[2, "1"], [2, "1"]],
        "states": ["COMPLETED", "COMPLETED", "COMPLETED", "FAILED", "FAILED", "CANCELLED by 0"],
    }


def test_hydra_sweeps_as_an_array_and_reports_the_run_that_fails(slurm):
    words = "python", PROGRAMS / "with_hydra.py", "--multirun", "hydra/launcher=submitit_slurm", "+x=3,4,0"
    assert "ZeroDivisionError" in slurm.client(*words, status=1)
    assert (slurm.lines("share-3"), slurm.lines("share-4")) == (["4 0"], ["3 1"])
