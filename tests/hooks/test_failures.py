"""Hooks that fail, hang or are cut short, and daemons that die while they run."""

import subprocess
from contextlib import closing

from tests.hooks.bench import Bench
from tests.support.cluster import busy_cores, is_alive, until_file, wait_until

ON_NODE2 = '[ "$SLURMD_NODENAME" = node2 ] || exit 0'


def test_a_failed_prolog_drains_and_requeues_a_bounded_number_of_times(personal):
    prolog = personal.script("prolog", 'mkdir "scratch-$SLURMD_NODENAME"; seq 300000; echo the disk is full; exit 1')
    personal.set(Prolog=prolog, Epilog=personal.script("epilog", 'rmdir "scratch-$SLURMD_NODENAME"'), JobRetryCount=1)
    info = personal.wait(personal.sbatch("touch ran"), "Failed")

    assert "JobRetryCount is used up" in info.error_message
    assert not [*personal.work.glob("scratch-*"), *personal.work.glob("ran")]
    assert personal.reasons().keys() == {"node1", "node2"}
    for reason in personal.reasons().values():
        assert all(part in reason for part in (str(prolog), f"job {info.id}", "exit code 1", "the disk is full"))


def test_a_failed_head_prolog_starts_nothing_and_drains_nothing(personal):
    personal.trace_hooks("Prolog", "Epilog", "EpilogSlurmctld")
    personal.set(PrologSlurmctld=personal.tracer("refuse", "exit 7"), JobRetryCount=1)
    personal.wait(personal.submit(personal.tracer("task")), "Failed")
    assert (personal.order(), personal.reasons()) == (["refuse", "EpilogSlurmctld"] * 2, {})


def test_cancel_stops_a_prolog_and_drains_nothing(personal):
    personal.set(Prolog=personal.gated("prolog", "echo $$ > pid"), Epilog=personal.tracer("Epilog"))
    job = personal.submit(personal.tracer("task"))
    personal.wait_for("prolog.began")
    personal.cancel(job)
    personal.wait(job, "Canceled")
    assert (personal.order(), personal.reasons()) == (["Epilog"], {})
    assert not is_alive(int(personal.cluster.lines("pid")[0]))


def test_a_prolog_that_times_out_drains_its_node(personal):
    personal.set(Prolog=personal.gated("prolog", ON_NODE2), PrologEpilogTimeout=1, JobRetryCount=0)
    personal.wait(personal.sbatch("true", "-w", "node2"), "Failed")
    assert "timed out" in personal.reasons()["node2"]


def test_batch_start_timeout_requeues_without_draining(personal):
    personal.set(Prolog=personal.gated("prolog", "[ ! -e prolog.began ] || exit 0"), BatchStartTimeout=1)
    job = personal.sbatch("echo $SLURM_RESTART_COUNT")
    assert (personal.output(job), personal.reasons()) == (["1"], {})
    assert "BatchStartTimeout ran out" in personal.history(job)


def test_an_epilog_that_hangs_drains_only_its_node(cluster):
    with closing(Bench(cluster.up(nodes=4, cores=1))) as bench:
        bench.set(Epilog=bench.gated("epilog", ON_NODE2), PrologEpilogTimeout=2)
        bench.wait(bench.sbatch("true", "-N4"))
        assert bench.reasons().keys() == {"node2"}
        assert "timed out" in bench.reasons()["node2"]
        assert busy_cores(cluster) == 0


def test_a_task_epilog_that_hangs_is_ended_and_changes_no_result(personal):
    personal.set(TaskEpilog=personal.gated("epilog"), PrologEpilogTimeout=1)
    personal.wait(job := personal.submit("true"))
    assert "timed out" in personal.history(job)
    assert personal.reasons() == {}


def test_an_epilog_holds_only_its_own_jobs_cores(personal):
    personal.set(Epilog=personal.gated("epilog", '[ "$SLURM_JOB_NAME" = slow ] || exit 0'))
    slow = personal.sbatch("true", "-w", "node1", "-J", "slow")
    personal.wait_for("epilog.began")
    personal.wait(personal.sbatch("true", "-w", "node1"))
    assert not personal.client.job(slow).state.ended


def test_cleaning_up_after_one_job_spares_its_neighbour(personal):
    personal.set(JobScratch=f"TMPDIR={personal.work}")
    line = 'sleep 100 & echo $! > "$TMPDIR/pid"; echo "$TMPDIR" > {0}; ' + until_file("{0}.gate")
    first, second = (personal.sbatch(line.format(name), "-w", "node1") for name in "ab")
    folders = [personal.work / wait_until(lambda name=name: personal.cluster.lines(name))[0] for name in "ab"]
    pids = [int((folder / "pid").read_text()) for folder in folders]
    with personal.cluster.started("sh", stdin=subprocess.PIPE) as login:
        personal.open_gate("a")
        personal.wait(first)
        assert login.poll() is None
    assert [folder.exists() for folder in folders] == [is_alive(pid) for pid in pids] == [False, True]
    personal.open_gate("b")
    personal.wait(second)


def test_a_prolog_that_ends_while_the_head_is_dead_is_heard_of(personal):
    prolog = personal.gated("prolog", "echo $$ >> pids", "echo export FROM=prolog; echo I was $$")
    personal.set(Prolog=prolog, Epilog=personal.tracer("Epilog"))
    job = personal.sbatch("echo $FROM")
    personal.wait_for("prolog.began")
    personal.cluster.kill()
    personal.open_gate("prolog")
    wait_until(lambda: not is_alive(int(personal.cluster.lines("pids")[0])), "the prolog to end")
    personal.cluster.up(nodes=2)
    assert (personal.output(job), personal.reasons()) == (["prolog"], {})
    pids = personal.cluster.lines("pids")  # A second one if the job has moved to a node that was back sooner.
    assert f"ok. Last output: I was {pids[0]}" in personal.history(job)
    assert personal.order() == ["Epilog"] * len(pids)


def test_an_epilog_stays_owed_while_its_node_is_unreachable(personal):
    personal.trace_hooks("Prolog", "Epilog")
    personal.set(PrologFlags="Alloc", HeartbeatInterval=0.5, InactivityCount=4)
    job = personal.sbatch(str(personal.gated("task")), "-N2")
    personal.wait_for("task.began")
    wait_until(lambda: personal.order("node2"), "the second prolog")
    personal.cluster.kill("node2")
    personal.open_gate("task")
    personal.wait(job)

    assert "unreachable" in personal.history(job).lower()
    assert {node.name: node.state for node in personal.client.nodes()} == {"node1": "Online", "node2": "Unreachable"}
    assert (personal.order("node1"), personal.order("node2")) == (["Prolog", "Epilog"], ["Prolog"])

    following = personal.sbatch("true", "-w", "node2")
    personal.cluster.up(nodes=2)
    personal.wait(following)
    seen = [(each.name, int(each.env["SLURM_JOB_ID"])) for each in personal.trace() if each.node == "node2"]
    assert seen == [("Prolog", job), ("Epilog", job), ("Prolog", following), ("Epilog", following)]
