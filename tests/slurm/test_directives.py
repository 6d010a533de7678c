"""The lines of other batch systems in a script."""

import pytest

from packhorse.slurm.commands.sbatch_directives import directives
from packhorse.slurm.options import Failure
from packhorse.slurm.tables.sbatch import COMMAND


def read(*lines, **options):
    return directives("\n".join(["#!/bin/sh", *lines]), **options)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("#PBS -N fit -q long -A lab -o out -e err -d /w", "-J fit -p long -A lab -o out -e err -D /w"),
        ("#PBS -l nodes=2:ppn=4:gpus=1,walltime=1:30:00", "-N2 --ntasks-per-node=4 --gpus-per-node=1 -t 1:30:00"),
        ("#PBS -l nodes=a+b -l mem=4gb", "-w a,b --mem=4gb"),
        ("#PBS -l select=2:ncpus=8:mpiprocs=4:mem=1gb", "-N2 -c2 --mincpus=8 --ntasks-per-node=4 --mem=1gb"),
        ("#PBS -l accelerator=true", "--gpus-per-node=1"),
        ("#PBS -m abe -M ann@lab.test", "--mail-type=FAIL,BEGIN,END --mail-user=ann@lab.test"),
        ("#PBS -J 1-9:2 -W depend=afterok:7 -r n -h", "-a 1-9:2 -d afterok:7 --no-requeue --hold"),
        ("#PBS -V -v A=1,B -j oe", "--export=ALL,A=1,B"),
        (
            "#BSUB -J fit -n 2,4 -W 1:30 -M 2048 -m 'a b' -x",
            "-J fit -n4 -t 1:30:00 --mem-per-cpu=2048K -w a,b --exclusive",
        ),
        ("#BSUB -cwd /w -q long -W 30", "-D /w -p long -t 30"),
        ("#@ x11 = 1", "--x11=1"),
        ("# @ wall_clock_limit = 00:10:00  # why", "-t 00:10:00"),
        ("# @ output = fit.$(jobid).out", "-o fit.%j.out"),
        ("#@total_tasks=4", "-n4"),
        ("#SLURM -n\N{NO-BREAK SPACE}4", "-n4"),
        ("# @param x is a comment", ""),
        ("#SLURM is a comment too", ""),
    ],
)
def test_a_line_means_these_options_of_sbatch(line, options):
    found, expected = read(line), COMMAND.parse(options.split())
    assert (found.values, found.refused, found.ignored) == (expected.values, expected.refused, [])


def test_what_has_no_effect_is_named():
    found = read("#@ mpi2 = 1", "#PBS -S /bin/bash -l pmem=1gb,nodes=1:fast")
    assert found.ignored == ["#@ mpi2", "#PBS -S", "#PBS -l pmem", "#PBS -l fast"]


def test_pbs_lines_beat_sbatch_lines_and_may_follow_a_command_unless_they_are_ignored():
    lines = "#@ job_name = first", "#SBATCH -J second", "true", "#PBS -N third"
    assert [read(*lines).values["job-name"], read(*lines, foreign=False).values["job-name"]] == ["third", "second"]
    assert read("#SBATCH --ignore-pbs", "#PBS -nonsense").values == {"ignore-pbs": ""}
    assert read(*["true"] * 101, "#PBS -N late").values == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("#PBS -y", "Invalid #PBS directive: option -y not recognized"),
        ("#BSUB -J a b", "b is no option"),
        ("#PBS -l select=1:ncpus=2+1:ncpus=4", "A job has one shape"),
        ("#PBS -N 'open", "line 2: Unmatched quote"),
        ("#SBATCH hetjob", "#SBATCH hetjob is not supported"),
    ],
)
def test_a_line_that_cannot_be_honoured_is_refused(line, message):
    with pytest.raises(Failure, match=message):
        COMMAND.checked(read(line))


def test_a_pbs_script_runs_and_its_output_folder_is_made(shared):
    lines = "-N fit -o logs/%x/out -l nodes=2:ppn=1 -W umask=027 -S /bin/sh"
    script = f"#!/bin/sh\n#PBS {lines}\nsrun -o ranks/%t echo $SLURM_NTASKS $(umask)\necho done\n"
    (shared.work / "job.pbs").write_text(script)
    assert shared.packhorse("sbatch", "-W", "job.pbs").stderr == "sbatch: Packhorse ignores #PBS -S\n"
    assert (shared.work / "logs/fit/out").read_text() == "done\n"
    assert [(shared.work / "ranks" / rank).read_text() for rank in "01"] == ["2 0027\n"] * 2
