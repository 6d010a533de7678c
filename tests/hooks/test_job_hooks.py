"""When the hooks of jobs and tasks run, what they are told, and what they can say."""

import pytest

from packhorse.model.api import JobChange
from tests.hpcpack.helpers import submit_tasks, write_script
from tests.support.cluster import is_alive, wait_until

ROUND_A_JOB = ("PrologSlurmctld", "Prolog", "TaskProlog", "TaskEpilog", "Epilog", "EpilogSlurmctld")
AWKWARD = {"A": "a=b=c", "B": "x;y", "C": "1,2", "D": " two words ", "E": "$(date)", "F": "'it' \"is\" \\n é", "G": ""}


def test_hooks_surround_node_preparation_and_release(personal):
    personal.trace_hooks(*ROUND_A_JOB)
    prepare, task, release = map(personal.tracer, ("prepare", "task", "release"))
    tasks = ["/type:NodePrep", prepare], [task], ["/type:NodeRelease", release]
    personal.wait(job := submit_tasks(personal.cluster, *tasks, job=["/numcores:1"]))

    inner = [name for each in ("prepare", "task", "release") for name in ("TaskProlog", each, "TaskEpilog")]
    assert personal.order() == ["PrologSlurmctld", "Prolog", *inner, "Epilog", "EpilogSlurmctld"]
    for each in personal.trace():
        assert each.env.get("SLURM_JOB_ID") == (str(job) if each.name in ROUND_A_JOB else None), each.name


def test_a_sweep_has_job_hooks_once_and_task_hooks_for_each_run(personal):
    personal.trace_hooks(*ROUND_A_JOB)
    personal.packhorse("run", "--sweep", "1-6", "--", personal.tracer("task"))

    order = personal.order()
    assert (order[0], order[-1], order.count("task")) == ("PrologSlurmctld", "EpilogSlurmctld", 6)
    for node in {each.node for each in personal.trace()} - {None}:
        first, *middle, last = personal.order(node)
        assert (first, last) == ("Prolog", "Epilog")
        assert sorted(middle) == sorted(["TaskProlog", "task", "TaskEpilog"] * middle.count("task"))


def test_clusrun_runs_no_hook(personal):
    personal.trace_hooks(*ROUND_A_JOB)
    personal.packhorse("clusrun", personal.tracer("task"))
    assert personal.order() == ["task", "task"]


@pytest.mark.parametrize("hook", ["Prolog", "TaskProlog"])
def test_exported_values_reach_the_task_as_they_were_printed(personal, hook):
    lines = [f"export {name}={value}" for name, value in AWKWARD.items()]
    lines += ["unset GONE", " export INDENTED=1", "export BARE", "print hello  there", "chatter", "export  LAST =1"]
    (personal.work / "lines").write_text("\n".join(lines))
    personal.set(**{hook: personal.script("speak", "cat lines")})
    job = personal.sbatch(f"exec {personal.tracer('task')}", env={"GONE": "1"})

    assert personal.output(job) == ["hello  there"] * (hook == "TaskProlog")
    (task,) = personal.trace()
    assert task.env.items() >= (AWKWARD | {"LAST": "1"}).items()
    assert not task.env.keys() & {"GONE", "INDENTED", "BARE"}


def test_the_users_task_hooks_are_nearest_to_the_task(personal):
    personal.set(TaskProlog=personal.tracer("site-prolog", "echo export A=site"), TaskEpilog=personal.tracer("site"))
    own = {"PROLOG": personal.tracer("own-prolog", 'echo "export A=$A,own"'), "EPILOG": personal.tracer("own")}
    personal.wait(personal.submit(*(f"/env:SLURM_TASK_{key}={own[key]}" for key in own), personal.tracer("task")))
    assert personal.order() == ["site-prolog", "own-prolog", "task", "own", "site"]
    assert personal.trace()[2].env["A"] == "site,own"


def test_a_failed_task_prolog_gives_the_task_its_exit_code(personal):
    personal.set(TaskProlog=personal.script("refuse", "echo no licence >&2; exit 7"))
    personal.trace_hooks("TaskEpilog")
    personal.wait(job := personal.submit(personal.tracer("task")), "Failed")
    (result,) = personal.cluster.results(job)
    assert (result.exit_code, personal.order(), personal.reasons()) == (7, ["TaskEpilog"], {})
    assert "no licence" in result.error_message


@pytest.mark.parametrize("ending", ["cancel", "forced cancel", "time limit"])
def test_epilogs_run_when_a_task_is_stopped(personal, ending):
    personal.trace_hooks("TaskEpilog", "Epilog")
    job = personal.submit(personal.gated("task"))
    personal.wait_for("task.began")
    if ending == "time limit":
        personal.client.modify_job(job, JobChange(spec={"runtime": 1}))
    else:
        personal.cancel(job, force=ending == "forced cancel")
    personal.wait(job, "Canceled")
    assert personal.order() == ["TaskEpilog", "Epilog"]
    assert personal.trace()[1].env["PACKHORSE_JOB_STATE"] == "Canceled"


def test_a_pattern_runs_its_executables_backwards(personal):
    for name in ("10-a", "20-b", "30-c"):
        personal.tracer(f"hooks.d/{name}", "exit 1" * (name == "20-b"))
    (personal.work / "hooks.d/README").write_text("These run round every job.\n")
    personal.set(Prolog=f"{personal.work}/hooks.d/*", Epilog=f"{personal.work}/hooks.d/*", JobRetryCount=0)
    personal.wait(personal.sbatch("true"), "Failed")
    assert personal.order() == ["30-c", "20-b", "30-c", "20-b", "10-a"]  # Only prologs stop at a failure.


def test_what_a_hook_leaves_running_is_killed(personal):
    personal.set(Prolog=personal.script("prolog", "setsid sleep 100 & echo $! > pid"))
    personal.wait(personal.sbatch("true"))
    assert not is_alive(int(personal.cluster.lines("pid")[0]))


def test_scripts_that_cannot_run_are_refused_when_they_are_set(personal):
    work = personal.work
    (work / "plain").write_text("#!/bin/sh\n")
    write_script(work / "bare", "true", first_line="")
    write_script(work / "dos", "true", first_line="#!/bin/sh\r\n")
    write_script(work / "alien", "true", first_line="#!/no/such/shell\n")
    for setting, complaint in {
        f"Prolog={work}/missing": "does not exist",
        f"EpilogSlurmctld={work}/plain": "is not executable",
        f"TaskProlog={work}/bare": "does not begin with #!",
        f"HealthCheckProgram={work}/dos": "has Windows line endings",
        f"ResvProlog={work}/alien": "needs /no/such/shell",
        "Epilog=relative": "must be absolute",
        "TaskPlugin=nothing": "no plugin named nothing",
        "SlurmdUser=no-such-account": "there is no account",
    }.items():
        assert complaint in personal.cluster.cluscfg("setparams", setting, status=1).stderr
        assert personal.client.parameters()[setting.partition("=")[0]] == ""
    assert "matches no executable file" in personal.set(Prolog=f"{work}/*.sh")[0]


def test_a_failing_health_check_drains_its_node_until_it_passes(personal):
    check = personal.script("check", 'echo >> "runs-$SLURMD_NODENAME"; ! cat "$SLURMD_NODENAME" 2>/dev/null')
    (personal.work / "node1").write_text("the fan has stopped\n")
    personal.set(HealthCheckProgram=check, HealthCheckInterval=0.1)
    assert wait_until(personal.reasons) == {"node1": f"HealthCheckProgram: the fan has stopped ({check}, exit code 1)"}

    job = personal.sbatch("true", "-w", "node1")
    assert personal.client.job(job).state == "Queued"
    personal.packhorse("scontrol", "update", "nodename=node2", "state=drain", "reason=by hand")
    runs = len(personal.cluster.lines("runs-node2"))
    (personal.work / "node1").unlink()
    personal.wait(job)
    wait_until(lambda: len(personal.cluster.lines("runs-node2")) > runs + 1, "more checks")
    assert personal.reasons() == {"node2": "by hand"}
