"""Whatever is typed, our parsers give a result or an error that is meant for the user, and do so promptly.

Each test is seeded. PACKHORSE_TEST_ROUNDS multiplies the rounds.
"""

import os
import shlex
import time
from contextlib import contextmanager
from importlib import import_module
from random import Random

import pytest

from packhorse.cli.tools import subcommands_of
from packhorse.hpcpack import ids, specs, syntax, tool
from packhorse.hpcpack.powershell.bridge import CMDLETS
from packhorse.model.commands import HPC_PACK_TOOLS, SLURM_TOOLS
from packhorse.model.errors import NotFound, PackhorseError
from packhorse.model.spec import checks
from packhorse.model.spec.grammar import MOMENT
from packhorse.model.spec.properties import changed, parse_value, properties
from packhorse.model.spec.settings import Settings
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.values import MAX_TEXT
from packhorse.slurm.commands import sbatch

ROUNDS = int(os.environ.get("PACKHORSE_TEST_ROUNDS", "1"))
VALID = shlex.split(r"""
    '' 1 0 -1 2-4 '4-*' auto 1.5 1e-3 1:02:30 2-03:04:05 Infinite true no Highest-5 a,b a:1,b:2 'lic:*' A=1;B=2
    0,3..5,min..max 1-9:2 -5--1 0-15:4,20%2 4G '2031-01-02 03:04' 0001-01-01T00:00+23:59 9999-12-31T23:59:59-23:59
    0001-01-01T00:00Z 9999-12-31T23:59Z '12/31/2031 1:05 PM' now+1hour teatime -memory,cores 'a&b|c' /bin/x
    '\\host\share=/mnt;D:=/d' Alloc,NoHold NodePrep Union 022 'n[01-03,7]' gpu:2 afterok:1:2 BEGIN,END ALL,A=1
    ann@example.org mail.example.org:25 [::1]:25 1.2.3 !!
""")
ODD = [
    *" \t\n\r\0,;:=-+*?./\\\"'`#%&|^$@()[]{}<>_",
    *("\udc80", "\u0663", "\u00b2", "\u0130", "\u017f", "\u2013", "\u201c", "\u201d", "\u00a0", "\U0001f40e"),
    *("..", "--", "nan", "inf", "1e999", "2147483648", "9" * 19, "9" * 400, "9" * 5000, "x" * 2000),
]
SUBCOMMANDS = [each for name in HPC_PACK_TOOLS for each in subcommands_of(name).values()]
PROPERTIES = [
    (blank, known) for blank in (JobSpec(), TaskSpec("x"), Settings()) for known in properties(type(blank)).values()
]
GRAMMARS = {
    *(known.grammar for _, known in PROPERTIES),
    *(flag.grammar for subcommand in SUBCOMMANDS for flag in subcommand.flags.values()),
    *(parameter.grammar for cmdlet in CMDLETS.values() for parameter in cmdlet.parameters.values()),
}


def mutated(random, text):
    for _ in range(random.choice((0, 0, 1, 1, 2, 4))):
        start = random.randint(0, len(text))
        end = start + random.choice((0, 0, 1, 3))
        text = text[:start] + random.choice(random.choice((ODD, ODD, VALID))) + text[end:]
    return text


def value(random):
    return mutated(random, random.choice(VALID))


class Tally:
    """Counts both outcomes, so that a test fails if its inputs never get far or never go wrong."""

    def __init__(self):
        self.accepted = self.refused = 0

    @contextmanager
    def trying(self, *given):
        began = time.process_time()
        try:
            yield
            self.accepted += 1
        except PackhorseError as error:
            assert str(error).strip()
            self.refused += 1
        except Exception as error:
            error.add_note(f"The input was {given!r:.2000}")
            raise
        assert time.process_time() - began < 2, f"{given!r:.300} took too long"

    @property
    def saw_both(self):
        return min(self.accepted, self.refused) > (self.accepted + self.refused) / 50


def test_a_property_takes_a_value_that_it_can_show_or_refuses_it():
    tally = Tally()
    for blank, known in PROPERTIES:
        random = Random(known.name)
        for text in [*VALID, "\udc80", *(value(random) for _ in range(100 * ROUNDS))]:
            with tally.trying(known.name, text):
                spec = changed(blank, {known.field: parse_value(known.name, known.grammar, text)})
                assert isinstance(known.show(spec), str)
                if check := {JobSpec: checks.checked_job, TaskSpec: checks.checked_task}.get(type(spec)):
                    check(spec)
    assert tally.saw_both


@pytest.mark.parametrize(
    ("zone", "text"), [("EST5", "0001-01-01 00:00:00+00:00"), ("JST-9", "9999-12-31 23:59:00+00:00")]
)
def test_a_time_at_the_edge_of_the_calendar_is_shown_in_any_zone(zone, text):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            assert MOMENT.show(MOMENT.parse(text)) == text
    finally:
        time.tzset()


def test_a_grammar_gives_a_value_or_a_short_error():
    tally = Tally()
    for grammar in GRAMMARS:
        random = Random(grammar.form)
        for text in (value(random) for _ in range(200 * ROUNDS)):
            with tally.trying(grammar.form, text):
                try:
                    parse_value("It", grammar, text)
                except PackhorseError as error:
                    assert len(str(error)) < 1500
                    raise
    assert tally.saw_both


@pytest.mark.parametrize("unit", ["1", " ", "a", ",", ";", ":", "=", "a,", "; ", ";a", "1..", "/"])
def test_no_grammar_is_slow_on_the_longest_text(unit):
    tally, run = Tally(), unit * (MAX_TEXT // len(unit))
    for grammar in GRAMMARS:
        with tally.trying(grammar.form, unit):
            parse_value("It", grammar, f"1{run}!")
    assert tally.saw_both


def test_hpc_packs_flags():
    tally, random = Tally(), Random(1)
    busiest = [each for each in SUBCOMMANDS if each.takes_command]
    for _ in range(6000 * ROUNDS):
        subcommand = random.choice(random.choice((SUBCOMMANDS, busiest)))
        flags = {**subcommand.flags, **tool.COMMON_FLAGS}
        names = random.choices(list(flags), k=random.randrange(4))
        words = [random.choice(("/", "/", "-", "--", "\u2013")) + f"{name}:{value(random)}" for name in names]
        words += [value(random) for _ in range(random.randrange(3))]
        words = [mutated(random, word) if random.random() < 0.2 else word for word in words]
        with tally.trying(words):
            arguments = syntax.parse(words, subcommand, flags)
            if "depend" in flags:
                specs.task_spec(arguments, shares_flags_with_job="jobname" in flags)
    assert tally.saw_both


def test_ids(monkeypatch):
    monkeypatch.setenv("CCP_NO_JOB_ID", "true")
    tally, random = Tally(), Random(2)
    for _ in range(1000 * ROUNDS):
        parse, text = random.choice(((ids.job_id, "12"), (ids.task_id, "1.2"), (ids.task_id, "1.2.3")))
        with tally.trying(text := mutated(random, text)):
            parse(text)
    assert tally.saw_both


def slurm_words(random, command):
    words = []
    for spelling in random.choices([row.spelling for row in command.rows if row.is_option], k=random.randint(1, 3)):
        option = random.choice(spelling.replace("[", "=").partition("=")[0].split(","))
        forms = ([option, value(random)], [option + "=" * option.startswith("--") + value(random)])
        words += random.choice(forms) if "=" in spelling else [option]
    return [mutated(random, word) if random.random() < 0.2 else word for word in words]


@pytest.mark.parametrize("name", SLURM_TOOLS)
def test_slurms_options(name):
    tally, random, command = Tally(), Random(name), import_module(f"packhorse.slurm.commands.{name}").COMMAND
    for _ in range(1000 * ROUNDS):
        with tally.trying(words := slurm_words(random, command)):
            command.parse(words)
    assert tally.saw_both


class EmptyCluster:
    def jobs(self, wanted):
        return iter(())

    def job(self, job_id):
        raise NotFound(f"There is no job {job_id}.")

    def parameters(self):
        return {}


def test_the_lines_of_other_batch_systems(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tally, random = Tally(), Random(4)
    starts = [f"#PBS -{letter} " for letter in "aJlmpvW"] + [f"#BSUB -{letter} " for letter in "mMnW"]
    starts += [f"#PBS -l {name}=" for name in ("nodes", "nodes=2:ppn", "select=1:ncpus=4:mpiprocs", "walltime")]
    starts += [f"#@ {name} = " for name in ("x11", "node", "wall_clock_limit", "other")]
    for _ in range(500 * ROUNDS):
        with tally.trying(script := f"#!/bin/sh\n{random.choice(starts)}{value(random)}\n"):
            sbatch.new_job(sbatch.directives(script), EmptyCluster(), "job.sh", script)
    assert tally.saw_both


def test_sbatch_lines_up_to_the_request_that_they_make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tally, random = Tally(), Random(3)
    for _ in range(2500 * ROUNDS):
        join = random.choice((shlex.join, " ".join))
        lines = [f"#SBATCH {join(slurm_words(random, sbatch.COMMAND))}" for _ in range(random.randint(1, 2))]
        with tally.trying(script := "\n".join(["#!/bin/sh", *lines, "true"])):
            try:
                sbatch.new_job(sbatch.directives(script), EmptyCluster(), "job.sh", script)
            except OSError as error:  # A node list with a slash is a file. The command prints this as one line.
                raise PackhorseError(error) from None
    assert tally.saw_both
