"""Seeded requests for jobs and steps, and what a scheduler makes of one."""

import re
import shlex
import shutil
from random import Random
from typing import NamedTuple

from tests.support.cluster import wait_until

NODES, CORES = 3, 4
_SIZES = {
    "--nodes": (0.5, "1 1 2 2 2 3 3 1-2 2-3 1-3 4"),
    "--ntasks": (0.65, "1 2 2 3 3 4 4 5 6 7 9 13"),
    "--cpus-per-task": (0.3, "1 2 2 2 3 4 5"),
    "--ntasks-per-node": (0.25, "1 1 2 2 3 4 5"),
    "--distribution": (0.25, "block cyclic cyclic plane=2 block:block cyclic:cyclic"),
    "--nodelist": (0.1, "NODE2 NODE[1-2] NODE3,NODE1 NODE[1-3] NODE9"),
    "--exclude": (0.08, "NODE1 NODE2 NODE[2-3]"),
    "--overcommit": (0.06, ""),
    "--job-name": (0.1, "a b.c"),
}
_OF_JOBS = {
    "--exclusive": (0.12, ""),
    "--mem": (0.12, "100 1G 2048M 9G"),
    "--mem-per-cpu": (0.08, "100 1G 2G"),
    "--mincpus": (0.05, "2 3"),
    "--ntasks-per-core": (0.04, "1"),
    "--time": (0.15, "5 1:30 1-0 0 soon"),
    "--partition": (0.08, "ComputeNodes ComputeNodes other"),
    "--account": (0.08, "lab"),
    "--export": (0.08, "ALL NONE ALL,A=1"),
}
_ENDINGS = ("exit 0",) * 4 + ("exit 3", "exit $SLURM_PROCID", "kill -9 $$", "[ $SLURM_PROCID = 0 ] || kill $$")
_RECORD = "/usr/bin/env >"


class Request(NamedTuple):
    """With srun, `job` describes the step too. With sbatch and salloc, the job's command runs `srun STEP`."""

    command: str
    job: dict
    step: dict
    ending: str

    def __str__(self):
        return " ".join([self.command, *_words(self.job), "/", *_words(self.step), "/", self.ending])


class Outcome(NamedTuple):
    status: int
    job: dict
    """The variables of the job's command, if it ran."""
    ranks: list
    """Those of each rank."""
    said: str

    @property
    def allocation(self):
        """Variables that describe the job. There are none if it was refused."""
        return self.job or next(iter(self.ranks), {})


def generate(seed):
    random = Random(seed)

    def choose(options, scale=1):
        chosen = (name for name, (chance, _) in options.items() if random.random() < chance * scale)
        return {name: random.choice(options[name][1].split(" ")) for name in chosen}

    command, job = random.choice(("srun", "srun", "sbatch", "sbatch", "sbatch", "salloc")), choose(_SIZES | _OF_JOBS)
    if command == "salloc":
        job.pop("--export", None)
    step = {} if command == "srun" else choose(_SIZES | {"--exact": (0.15, "")}, random.choice((0, 0.6, 0.6)))
    if step and random.random() < 0.6:  # Or most steps would be too large for their jobs.
        job |= {"--nodes": random.choice("23"), "--exclusive": ""}
    if step.keys() & {"--nodelist", "--exclude"}:  # It must not matter which idle nodes a scheduler prefers.
        job = {name: job[name] for name in _OF_JOBS if name in job} | {"--nodes": "3", "--exclusive": ""}
    return Request(command, job, step, random.choice(_ENDINGS))


def _words(options, node="NODE"):
    return [f"{name}={value}".rstrip("=").replace("NODE", node) for name, value in options.items()]


class Scheduler:
    """Slurm or Packhorse, by the `env` that leads to its commands. Its nodes' names begin with `node`."""

    def __init__(self, cluster, folder, env, node):
        self._cluster, self._folder, self._env, self._node = cluster, folder, env, node

    def outcome(self, request):
        """It has the cluster to itself, so that the choice of nodes can be compared."""
        self._folder.mkdir()
        rank = "/bin/sh", "-c", f"{_RECORD} rank.$SLURM_PROCID; {request.ending}"
        srun = shutil.which("srun", path=self._env["PATH"])
        step = shlex.join([srun, *_words(request.step, self._node), *rank])
        (script := self._folder / "script").write_text(f"#!/bin/sh\n{_RECORD} job\ntrap ': > ended' EXIT\n{step}\n")
        operands = {"srun": rank, "salloc": ("/bin/sh", script), "sbatch": ("--parsable", "--output=out", script)}
        done = self._run(request.command, *_words(request.job, self._node), *operands[request.command])
        if is_queued := request.command == "sbatch" and not done.returncode:
            wait_until((self._folder / "ended").exists, f"the script of {request}", timeout=30)
        wait_until(lambda: not self._run("squeue", "-h").stdout, f"the end of {request}", timeout=30)
        status, said = done.returncode, done.stderr
        if is_queued:
            shown = self._run("scontrol", "show", "job", done.stdout.strip()).stdout
            status, said = int(re.search(r" ExitCode=(\d+):0", shown)[1]), said + (self._folder / "out").read_text()
        ranks = sorted(self._folder.glob("rank.*"), key=lambda path: int(path.suffix[1:]))
        outcome = Outcome(status, self._variables(self._folder / "job"), list(map(self._variables, ranks)), said)
        shutil.rmtree(self._folder)
        return outcome

    def _run(self, *words):
        return self._cluster.run("timeout", 30, *words, env=self._env, cwd=self._folder, status=None)

    def _variables(self, path):
        text = path.read_text().replace(str(self._folder), "FOLDER") if path.exists() else ""
        text = re.sub(rf"\b{self._node}(?=[\[\d])", "NODE", text)
        return dict(re.findall(r"^(SLURMD?_\w+)=(.*)", text, re.MULTILINE))
