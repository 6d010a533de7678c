"""A cancel may land at any moment, and always leads to one final state."""

import os
import random
import signal

from packhorse import JobSpec, TaskSpec
from tests.support.cluster import busy_cores, is_alive, wait_until


def test_jobs_canceled_at_random_moments_each_end_once_and_return_their_cores(shared):
    chance = random.Random(1)
    with shared.api() as api:
        jobs, spared = [], []
        for _ in range(200):
            command = f"echo $CCP_JOBID >> ran; sleep {chance.choice([0, 0.002, 0.01, 0.05, 0.2])}"
            jobs.append(api.submit(TaskSpec(command, workdir=str(shared.work))))
            spared.append(jobs[-1])
            while spared and chance.random() < 0.45:
                spared.pop(chance.randrange(len(spared))).cancel(force=chance.random() < 0.2)
        for job in spared:
            job.cancel()
        endings = [job.wait(60) for job in jobs]
        for job in jobs:
            job.cancel()
        assert [job.info() for job in jobs] == endings
        assert api.submit(TaskSpec("true")).wait(60).state == "Finished"
    assert {info.state for info in endings} <= {"Canceled", "Finished"}
    ran = [int(line) for line in shared.lines("ran")]
    assert len(ran) == len(set(ran))
    assert {info.id for info in endings if info.state == "Finished"} <= set(ran)
    assert busy_cores(shared) == 0


def test_a_job_on_a_frozen_node_is_canceled_at_the_heartbeat_limit_and_killed_when_it_thaws(cluster):
    cluster.up(nodes=2, TaskCancelGracePeriod=0.2)
    manager = cluster.pid("node1")
    with cluster.api() as api:
        task = TaskSpec("echo $$ >> pid; exec sleep 1000", workdir=str(cluster.work))
        job = api.submit(task, job=JobSpec(requested_nodes=("node1",)))
        wait_until(lambda: cluster.lines("pid"))
        os.kill(manager, signal.SIGSTOP)
        try:
            job.cancel()
            job.cancel()
            assert api.submit(TaskSpec("true"), job=JobSpec(requested_nodes=("node2",))).wait(60).state == "Finished"
            assert job.info().state == "Canceling"
            cluster.cluscfg("setparams", "HeartbeatInterval=0.3")
            ending = job.wait(60)
            assert ending.state == "Canceled"
            assert cluster.status()["nodes"][0]["state"] == "Unreachable"
        finally:
            os.kill(manager, signal.SIGCONT)
        (pid,) = cluster.lines("pid")
        wait_until(lambda: not is_alive(int(pid)), "the old attempt to be killed")
        assert api.submit(TaskSpec("true"), job=JobSpec(requested_nodes=("node1",))).wait(60).state == "Finished"
        assert job.info() == ending
    assert busy_cores(cluster) == 0
