"""Parsl and Toil."""

from tests.support.cluster import wait_until


def test_parsl_computes_on_two_nodes_and_sees_a_block_fail(slurm):
    report = slurm.program("with_parsl.py")
    squares, nodes = zip(*report.pop("squares"), strict=True)
    assert (squares, sorted(nodes)) == ((4, 9), ["node1", "node2"])
    assert report == {"states": ["FAILED", "RUNNING"], "cancel": [True]}
    wait_until(lambda: not slurm.run("squeue", "-h").stdout, "Parsl's blocks to end")


def test_toil_retries_a_job_that_was_killed(slurm):
    options = "--batchSystem=slurm --slurmTime=5:00 --retryCount=1 --statePollingWait=1 --publishWorkflowMetrics=no"
    report = slurm.program("with_toil.py", "./store", *options.split(), env={"TOIL_HISTORY": "False"})
    assert report["cores"] == "2"
    first = slurm.info(int(slurm.lines("first")[0]))
    assert (first.state, first.spec.runtime) == ("Canceled", 300)
    slurm.wait(int(report["job"]), "Finished")
