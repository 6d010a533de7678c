"""The same jobs on a real Slurm with its accounts, and on Packhorse. The same questions get the same answers."""

import json
import re
from contextlib import closing

import pytest

from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.model.api import JobChange
from tests.support.cluster import RealCluster, needs_program, until_file, wait_until
from tests.support.real_slurm import real_slurm

_CONF = """JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
SelectTypeParameters=CR_CPU_Memory
AccountingStoreFlags=job_comment
SchedulerParameters=batch_sched_delay=0
PartitionName=ComputeNodes Nodes=ALL State=UP
"""
_BEGUN = "touch $SLURM_JOB_NAME.began; exec sleep 999"
_JOBS = {
    "steps": ("-n2", "-t5", "--mem=1G", "--comment=why", "srun -n2 true; srun -n2 -J own sh -c 'exit 2'; true"),
    "fails": ("exit 3",),
    "killed": ("kill -9 $$",),
    "canceled": (f"srun sh -c '{_BEGUN}'",),
    "requeued": (_BEGUN,),
    "never-ran": ("--hold", "true"),
    "runs": ("-N2", f"srun -J part sh -c 'touch runs.began; {until_file('end')}'"),
    "times-out": ("-t1", _BEGUN),
    "loses-node": ("--no-requeue", "--nodelist=NODE3", _BEGUN),
    "too-late": ("-t1", "--deadline=now+65", "-N2", "--exclusive", "true"),
}
"""Their ids count from 1. Arrays come after them, since Slurm gives an element its id only when it starts."""
_IDS = {name: number for number, name in enumerate(_JOBS, 1)}
_ALIKE = ",".join(str(_IDS[name]) for name in ("steps", "fails", "killed", "canceled", "never-ran", "runs"))


class Side:
    """One of the two schedulers, after it has run the jobs."""

    def __init__(self, cluster, folder, prefix, env, node):
        self.cluster, self.folder, self.prefix, self.env, self.node = cluster, folder, prefix, env, node
        folder.mkdir()

    def run(self, name, *words, env=None, **options):
        command = [*self.prefix, name] if self.prefix else [needs_program(name)]
        return self.cluster.run(*command, *words, cwd=self.folder, env=self.env | (env or {}), **options).stdout

    def submit(self, name, *words):
        common = f"-J{name}", "-Alab", "-pComputeNodes", "--mem=100M", f"--exclude={self.node}3"
        options = [word.replace("NODE", self.node) for word in words[:-1]]
        kept = common[:-1] if any("nodelist" in word for word in options) else common
        return int(self.run("sbatch", "--parsable", *kept, *options, "--wrap", words[-1]))

    def start(self):
        assert [self.submit(name, *words) for name, words in _JOBS.items()] == [*_IDS.values()]
        self.array = self.submit("array", "--hold", "--array=1-9%2", "true")

    def disturb(self):
        for name in ("canceled", "requeued", "runs", "times-out", "loses-node"):
            wait_until((self.folder / f"{name}.began").exists, name)
        # Slurm writes a job into its accounts some seconds late, and differently if it has ended by then.
        wait_until(lambda: "runs|RUNNING" in self.states() and self.run("sacct", "-nj", self.array), "the accounts")
        self.run("scancel", _IDS["canceled"], _IDS["never-ran"])
        self.run("scontrol", "requeuehold", _IDS["requeued"])
        self.run("scontrol", "update", f"nodename={self.node}3", "state=down", "reason=test")
        # No option of Slurm's gives a limit of less than a minute.
        if self.prefix:
            with closing(Client(LocalEndpoint(Home(str(self.cluster.home))))) as client:
                client.modify_job(_IDS["times-out"], JobChange(spec={"runtime": 2}))
        else:
            self.run("scontrol", "update", f"jobid={_IDS['times-out']}", "endtime=now+2")

    def states(self):
        return self.run("sacct", "-nP", "-oJobName,State", "-j", ",".join(map(str, _IDS.values())))

    def running(self):
        """The jobs that run, or have a step that does."""
        lines = self.run("sacct", "-DnP", "-oJobID,State", "-j", ",".join(map(str, _IDS.values()))).splitlines()
        return {re.split("[.|]", line)[0] for line in lines if line.endswith("RUNNING")}

    def is_settled(self):
        states = self.states()
        return self.running() <= {"7", "8"} and "requeued|PENDING" in states and "allocation" not in states

    def answer(self, *words, **options):
        """Without what must differ: the names of nodes, and the digits of times."""
        text = self.run("sacct", *words, **options).replace(f"{self.node}[", "n[")
        text = re.sub(rf"\b{self.node}[12]\b", "NODE", text)
        text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "MOMENT".ljust(19), text)
        return re.sub(rf"\b{self.array}_", "A_", text)


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    top = tmp_path_factory.mktemp("sacct")
    with closing(RealCluster(top)) as cluster, real_slurm(cluster, top / "s", _CONF, 3, 8, accounting=True) as env:
        theirs = Side(cluster, top / "theirs", [], env, "n")
        ours = Side(cluster.up(nodes=3, cores=8), top / "ours", ["packhorse"], {}, "node")
        theirs.run("sacctmgr", "-i", "add", "account", "lab")
        theirs.run("sacctmgr", "-i", "add", "user", "root", "account=lab")
        for step in (Side.start, Side.disturb):
            for side in (theirs, ours):
                step(side)
        for side in (theirs, ours):
            wait_until(lambda side=side: side.is_settled(), "the jobs to end")
        yield theirs, ours


def assert_alike(sides, *words, **options):
    theirs, ours = (side.answer(*words, **options) for side in sides)
    assert ours == theirs != ""


@pytest.mark.parametrize(
    "words",
    [
        "",
        "-X",
        "-b",
        "-n -p",
        "--parsable2 --delimiter=; -o JobID,JobIDRaw,State,ExitCode,DerivedExitCode,User,UID,Group,Comment",
        "-o jobid%5,jobname%-3,state%20,alloccpus%2 -o acc,exit",
        "-P -o JobID,Submit,Start,End,NNodes,NCPUS,NTasks,AllocNodes,ReqCPUS,ReqNodes,Timelimit,TimelimitRaw -j1,2,4",
        "-X -o JobID,ReqMem,ReqTRES%50,AllocTRES%50",
        "-XP -o JobID,ReqMem,ReqTRES --units=G",
        "-XP -o JobID,ReqMem --units=K",
        "-XP -o JobID,ReqMem --noconvert",
        "-XP -o JobID,Start,End,NodeList",
        "-X --name=fails,runs",
        "-X -s F,CA",
        "-X -i 2",
        "-X -k 5",
    ],
)
def test_jobs_and_steps_are_shown_alike(sides, words):
    assert_alike(sides, *([] if "-j1" in words else ["-j", _ALIKE]), *words.split())


def test_every_field_has_slurms_title_and_width(sides):
    names = ",".join(sides[0].run("sacct", "-e").split())
    for words in (["-o", names], ["-P", "-o", names], ["-l"]):
        assert_alike(sides, "-j", "999", *words)


def test_steps_can_be_named(sides):
    assert_alike(sides, "-P", "-j", "1.1,2.batch", "-j", "3")


def test_waiting_elements_are_one_row(sides):
    theirs, ours = (side.answer("-P", "-j", side.array, "-o", "JobID,State,NodeList,Start") for side in sides)
    assert ours == theirs and "A_[1-9%2]|PENDING" in ours


@pytest.mark.parametrize("words", ["", "-D"])
def test_a_requeued_job_is_shown_alike(sides, words):
    assert_alike(sides, "-P", "-j", _IDS["requeued"], "-o", "JobID,State,ExitCode,Start,End", *words.split())


@pytest.mark.parametrize(
    "words",
    [
        "",
        "-s R",
        "-s CD",
        "-s CD,F -S now-1hour -E now",
        "-s R -S now-1hour -E now",
        "-s RQ -D -S now-1hour -E now",
        "-S now-2hours -E now-1hour",
        "-S 2020-01-01 -u root -A lab",
        "-A other",
    ],
)
def test_periods_and_states_choose_the_same_jobs(sides, words):
    """Slurm leaves out a job that was canceled while it was held, and lists a requeued one later."""
    names = ",".join(name for name in _JOBS if name not in ("never-ran", "too-late", "times-out"))
    theirs, ours = (side.answer("-XP", "-oJobName", f"--name={names},array", *words.split()) for side in sides)
    assert sorted(ours.split()) == sorted(theirs.split())


def test_json_has_slurms_names_and_values(sides):
    """Slurm 22.05 gives every exit code as 0, so no failure is compared."""
    theirs, ours = (json.loads(side.run("sacct", "--json", "-j", "3,4,7"))["jobs"] for side in sides)
    differing = {"cluster", "priority", "qos", "working_directory", "time", "tres", "range", "list", "reservation"}

    def compare(our, their, path):
        if isinstance(our, dict):
            assert our.keys() <= their.keys(), path
            for key in our.keys() - differing:
                compare(our[key], their[key], [*path, key])
        elif isinstance(our, list):
            for pair in zip(our, their, strict=True):
                compare(*pair, path)
        elif path[-1] != "nodes" and path[-2:] != ["step", "job_id"]:
            assert our == their, path

    compare(ours, theirs, [])
    assert ours[0]["time"].keys() == theirs[0]["time"].keys()


@pytest.mark.parametrize(
    "words",
    [
        "sstat -a -j 7 -o JobID,NTasks",
        "sstat -j 1",
        "sacctmgr -P list association format=User,Account,GrpTRES,MaxJobs where user=root account=lab",
        "sacctmgr list association user=nobody account=none",
        "sacctmgr list user withassoc name=nobody account=none",
        "sshare -A none -U -l",
    ],
)
def test_the_other_commands_print_the_same_tables(sides, words):
    for side in sides:
        side.run("sacctmgr", "-i", "modify", "user", "root", "set", "GrpTRES=cpu=99,mem=10G", "MaxJobs=50", status=None)
    theirs, ours = (side.run(*words.split()) for side in sides)
    assert ours == theirs != ""


def test_each_way_to_end_has_the_same_name(sides):
    """Slurm looks at time limits only twice a minute, so this comes last."""
    for side in sides:
        for state in ("TIMEOUT", "DEADLINE"):
            wait_until(lambda side=side, state=state: state in side.states(), f"{state} on {side.node}1", 90)
    assert_alike(sides, "-XP", "-oJobName,State", "-j", "8,9,10")
    for side in sides:
        wait_until(lambda side=side: side.running() == {"7"}, "the script to end")
    assert_alike(sides, "-P", "-oJobID,State,ExitCode", "-j", "8")
