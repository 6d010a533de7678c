"""The hooks of `srun`, and when `salloc` waits for Prolog."""

import pytest

from tests.support.cluster import until_file, wait_until


def test_sruns_options_replace_its_own_hooks(personal):
    personal.trace_hooks("SrunProlog", "SrunEpilog")
    task = personal.tracer("task")
    personal.packhorse("srun", f"--prolog={personal.tracer('own')}", task, "one")
    personal.packhorse("srun", "--epilog=none", task)
    assert personal.order() == ["own", "task", "SrunEpilog", "SrunProlog", "task"]
    assert personal.trace()[0].arguments == f"{task} one"


def test_a_failed_srun_prolog_keeps_the_step_from_starting(personal):
    personal.set(SrunProlog=personal.tracer("refuse", "exit 7"), SrunEpilog=personal.tracer("SrunEpilog"))
    personal.packhorse("srun", personal.tracer("task"), status=1)
    assert (personal.order(), personal.reasons()) == (["refuse", "SrunEpilog"], {})


def test_variables_name_the_users_task_hooks_for_steps_and_not_for_the_script(personal):
    own = {"SLURM_TASK_PROLOG": str(personal.tracer("before")), "SLURM_TASK_EPILOG": str(personal.tracer("after"))}
    personal.wait(personal.sbatch(f"srun {personal.tracer('task')}", env=own))
    assert personal.order() == ["before", "task", "after"]


def test_a_steps_task_epilog_runs_when_the_job_is_canceled(personal):
    personal.trace_hooks("TaskEpilog", "Epilog")
    job = personal.sbatch(f"srun {personal.gated('task')}")
    personal.wait_for("task.began")
    personal.cancel(job)
    personal.wait(job, "Canceled")
    assert personal.order() == ["TaskEpilog", "TaskEpilog", "Epilog"]


def test_without_flags_prolog_waits_for_a_nodes_first_step(personal):
    personal.trace_hooks("Prolog")
    personal.packhorse("salloc", "-N2", "sh", "-c", f"{personal.tracer('command')}; packhorse srun -N2 true")
    assert personal.order() == ["command", "Prolog", "Prolog"]


@pytest.mark.parametrize("flags", ["Alloc", "Alloc,NoHold"])
def test_with_alloc_prolog_runs_everywhere_and_only_nohold_lets_the_command_overtake_it(personal, flags):
    prolog = personal.gated("prolog", "echo began >> events", "echo ended >> events")
    personal.set(Prolog=prolog, PrologFlags=flags)
    line = f"echo command >> events; {until_file('prolog.gate')}; packhorse srun -N2 sh -c 'echo step >> events'"
    early = ["began", "began", "command"] if "NoHold" in flags else ["began", "began"]
    with personal.cluster.started("packhorse", "salloc", "-N2", "sh", "-c", line) as salloc:
        wait_until(lambda: sorted(personal.cluster.lines("events")) == early, "the prologs")
        personal.open_gate("prolog")
        assert salloc.wait(40) == 0
    late = personal.cluster.lines("events")[len(early) :]
    if "NoHold" in flags:
        assert (late[0], late[-1], sorted(late)) == ("ended", "step", ["ended", "ended", "step", "step"])
    else:
        assert late == ["ended", "ended", "command", "step", "step"]
