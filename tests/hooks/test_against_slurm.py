"""The same hook scripts on real Slurm and on Packhorse. They may differ only as docs/hooks.md says."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from packhorse.node.posix.process.account import system_variables
from tests.support.cluster import needs_program, wait_until
from tests.support.real_slurm import real_slurm

TESTS = Path(__file__).parents[1]
GROUPS = {
    "head": ("PrologSlurmctld", "EpilogSlurmctld"),
    "node": ("Prolog", "Epilog"),
    "srun": ("SrunProlog", "SrunEpilog"),
    "task": ("TaskProlog", "TaskEpilog", "own-prolog", "own-epilog", "script", "task"),
}
HOOKS = [name for names in GROUPS.values() for name in names if name[0].isupper()]


@pytest.fixture
def slurm(site):
    """The variables that lead Slurm's commands to a cluster like the site's, which has the same hooks."""
    site.trace_hooks(*HOOKS)
    lines = [f"{name}={site.work / name}" for name in HOOKS] + ["SchedulerParameters=batch_sched_delay=0", ""]
    with real_slurm(site.cluster, site.work / "s", "\n".join(lines), nodes=2, cores=2) as env:
        yield env


def test_hooks_see_what_they_see_under_slurm(site, slurm):
    step = f"--task-prolog={site.tracer('own-prolog')}", f"--task-epilog={site.tracer('own-epilog')}"
    step += str(site.tracer("task")), "one"
    script = site.tracer("script", f"srun -n2 {' '.join(step)}\nexit 3")
    asked = "-N2", "--comment=why", "--account=lab"
    differences = set()
    for name, *words in [("sbatch", *asked, script), ("srun", *asked, *step)]:
        theirs = _trace(site, [needs_program(name), *words], slurm)
        ours = _trace(site, ["packhorse", name, *words], {})
        assert ours.keys() == theirs.keys()
        for place in theirs:
            assert [each.name for each in ours[place]] == [each.name for each in theirs[place]], (name, place)
            for our, their in zip(ours[place], theirs[place], strict=True):
                assert (our.user, our.arguments) == (their.user, their.arguments), our.name
                assert our.folder == ("/" if our.user == "root" else their.folder), our.name
                differences.update(_differences(our, their))

    documented = list(_documented())
    assert not sorted(each for each in differences if not any(_covers(row, each) for row in documented))
    assert not [row for row in documented if not any(_covers(row, each) for each in differences)]


def _trace(site, words, env):
    """What ran, by the place where it did. Nothing orders one place against another."""
    site.forget_trace()
    # What a login would set, so that the result does not depend on who runs the tests.
    login = {"USER": site.user, "LOGNAME": site.user, "SHELL": "/bin/sh", "PWD": str(site.work), "TMPDIR": "/tmp"}
    site.cluster.run(*words, user=site.user, env=system_variables() | login | env)
    wait_until(lambda: site.order().count("Epilog") == 2 and "EpilogSlurmctld" in site.order(), "the epilogs")
    places = defaultdict(list)
    for each in site.trace():
        places["head" if each.name in GROUPS["head"] else each.node or "login"].append(each)
    return places


def _differences(our, their):
    group = next(group for group, names in GROUPS.items() if our.name in names)
    for name in our.env.keys() | their.env.keys():
        if our.env.get(name) != their.env.get(name):
            yield group, "Not set" if name not in our.env else "Another value" if name in their.env else "Added", name


def _documented():
    section = (TESTS.parent / "docs/hooks.md").read_text().partition("## Differences from Slurm")[2]
    for kind, groups, names in re.findall(r"^\| (Not set|Added|Another value) \| (.*?) \| (.*?) \|", section, re.M):
        for pattern in re.findall("`(.*?)`", names):
            yield groups.split(", "), kind, pattern


def _covers(row, difference):
    (groups, kind, pattern), (group, found, name) = row, difference
    return group in groups and kind == found and fnmatchcase(name, pattern)
