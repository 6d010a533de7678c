"""The accounting commands and `packhorse quota` on a real cluster. test_against_sacct.py compares them with Slurm's."""

import json
import re
import sys

import pytest

import packhorse
from tests.support.cluster import until_file, wait_until

_BURN = "import time; block = b'x' * 50 * 2**20\nwhile time.process_time() < 0.3: pass"


def sbatch(cluster, *words):
    return int(cluster.packhorse("sbatch", "--parsable", *words[:-1], "--wrap", words[-1]).stdout)


def rows(cluster, command, *words, **options):
    return [line.split("|") for line in cluster.packhorse(command, "-nP", *words, **options).stdout.splitlines()]


def test_steps_show_what_their_ranks_used_and_seff_sets_it_beside_the_request(shared):
    (shared.work / "burn.py").write_text(_BURN)
    job = sbatch(shared, "-n2", "--mem-per-cpu=200M", f"srun -J burn {sys.executable} burn.py")
    shared.wait(job)
    whole, batch, step = rows(shared, "sacct", "-j", job, "--units=M", "-oJobName,NTasks,MaxRSS,TotalCPU,ReqMem")
    assert (whole[4], batch[:2], step[:2]) == ("400M", ["batch", "1"], ["burn", "2"])
    assert 50 < float(step[2].removesuffix("M")) < 80
    seconds = [float(row[3].partition(":")[2]) for row in (whole, batch, step)]
    assert seconds[2] >= 0.6 and seconds[0] == pytest.approx(seconds[1] + seconds[2], abs=0.003)
    assert rows(shared, "sacct", "-Xj", job, "-oTotalCPU") == [[whole[3]]]
    report = shared.packhorse("seff", job).stdout
    assert "State: COMPLETED (exit code 0)" in report
    assert 25 < float(re.search(r"Memory Efficiency: ([\d.]+)% of 400.00 MB", report)[1]) < 60
    end = rows(shared, "sacct", "-Xj", job, "-oEnd", env={"SLURM_TIME_FORMAT": "%s"})
    assert end == [[str(int(shared.info(job).end_time.timestamp()))]]
    assert "burn.py" in shared.packhorse("sacct", "-B", "-j", job).stdout


def test_a_job_that_is_killed_for_its_memory_says_so(shared):
    (shared.work / "burn.py").write_text(f"{_BURN}\ntime.sleep(60)")
    shared.wait(job := sbatch(shared, "--mem=20M", f"{sys.executable} burn.py"), "Failed")
    assert rows(shared, "sacct", "-j", job, "-oState,ExitCode") == [["OUT_OF_MEMORY", "0:125"]] * 2


def test_sstat_shows_running_steps(shared):
    job = sbatch(shared, "-n2", f"srun sh -c '{until_file('end')}'")
    wanted = [[f"{job}.0", "2"]]
    wait_until(lambda: rows(shared, "sstat", "-j", job, "-oJobID,NTasks") == wanted, "the step")
    ((name, memory),) = rows(shared, "sstat", "-j", f"{job}.batch", "-oJobID,MaxRSS", "--noconvert")
    assert name == f"{job}.batch" and int(memory) > 2**20


def test_waiting_elements_are_one_row_unless_they_are_named(shared):
    array = sbatch(shared, "--hold", "--array=0-6:2,7-9", "true")
    assert rows(shared, "sacct", "-j", array, "-oJobID,State") == [[f"{array}_[0,2,4,6,7-9]", "PENDING"]]
    named = rows(shared, "sacct", "-j", f"{array}_4", "-j", array - 1, "-oJobID,JobIDRaw")
    assert named == [[f"{array}_4", str(array - 4)], [f"{array}_8", str(array - 1)]]
    assert len(rows(shared, "sacct", "--array", "-j", array)) == 7


def test_elements_that_wait_for_nodes_are_one_row_beside_those_that_run(shared):
    array = sbatch(shared, "--array=1-9", "--exclusive", until_file("end"))
    expected = [*([f"{array}_{index}", "RUNNING"] for index in (1, 2, 3)), [f"{array}_[4-9]", "PENDING"]]
    wait_until(lambda: rows(shared, "sacct", "-Xj", array, "-oJobID,State") == expected, "three to start")
    shared.packhorse("scontrol", "hold", f"{array}_6")
    assert rows(shared, "sacct", "-Xj", array, "-oJobID,State") == expected


def test_a_sweep_is_one_job_with_one_step_and_its_name_stays_on_its_line(shared):
    shared.wait(job := shared.submit("/parametric:1-20", "/jobname:two\x1b[2Jlines", "true"))
    assert rows(shared, "sacct", "-j", job, "-oJobName,State") == [
        ["two [2Jlines", "COMPLETED"],
        ["batch", "COMPLETED"],
    ]
    assert json.loads(shared.packhorse("sacct", "--json", "-j", 10**9).stdout)["jobs"] == []


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("sacct -o JobID,Nonsense", 'Invalid field requested: "Nonsense"'),
        ("sacct -j 7x", "Bad job/step specified: 7x"),
        ("sacct -S 2030-13", "Invalid time specification"),
        ("sacct -S now -E now-1hour", "after end time"),
        ("sacct --units=X", "Invalid unit type"),
        ("sacctmgr add account lab", "`packhorse quota set project:NAME members="),
        ("sacctmgr modify user ann set MaxWall=1:00", "The limit MaxWall is not supported"),
        ("sacctmgr modify user ann where account=lab set MaxJobs=1", "The condition account=lab"),
        ("quota set ann cores=1", "is not user:NAME or project:NAME"),
        ("quota set user:ann core=1", "Did you mean"),
        ("quota set user:ann cores=-2", "is not a whole number"),
        ("quota set user:ann members=bob", "Only a project has members"),
        ("quota remove project:none", "There is no quota for project:none"),
    ],
)
def test_bad_input_is_named(shared, words, problem):
    done = shared.packhorse(*words.split(), status=None)
    assert done.returncode and problem in done.stderr and not done.stdout


def test_a_quota_is_one_thing_in_every_interface(shared):
    shared.wait(earlier := sbatch(shared, "-ALab", "true"))
    shared.packhorse("quota", "set", "project:Lab", "cores=3", "memory=2G", "core-hours=10", "period=week")
    shared.packhorse("sacctmgr", "-i", "modify", "account", "lab", "set", "GrpTRES=gres/gpu=1", "GrpJobs=9")
    listed = rows(shared, "sacctmgr", "list", "account", "lab", "format=GrpTRES,GrpTRESMins,GrpJobs")
    assert listed == [["cpu=3,gres/gpu=1,mem=2G", "cpu=600", "9"]]
    with shared.api() as cluster:
        (quota,) = cluster.quotas()
        assert (quota.subject, quota.stated.jobs) == ("project:lab", 9) and quota.used.core_hours > 0, earlier

        running, waiting = (sbatch(shared, "-Alab", "-n2", "--mem=99", until_file("end")) for _ in range(2))
        assert shared.packhorse("squeue", "-hj", waiting, "-o%r").stdout == "AssocGrpCpuLimit\n"
        assert "The quota of project:lab is 3 cores" in shared.packhorse("why", waiting).stdout
        assert "2 of 3" in shared.packhorse("quota", "list").stdout
        assert shared.packhorse("sprio", "-hj", f"{running},{waiting}", "-o%i %Y").stdout == f"{waiting} 2000\n"
        assert "quota" in shared.packhorse("srun", "-Alab", "-n4", "--mem=99", "true", status=1).stderr
        me = shared.info(running).run_as
        assert rows(shared, "sacctmgr", "-s", "list", "user", me, "format=account%256") == [["lab"]]
        assert ["lab", me] in rows(shared, "sshare", "-U", "--format", "Account%256,User")

        cluster.set_quota("project:lab", cores=4)
        wait_until(lambda: shared.info(waiting).state == "Running", "the job to start")
        with pytest.raises(packhorse.InvalidRequest):
            cluster.set_quota("project:lab", cores=-5)
        cluster.remove_quota("project:lab")
        assert cluster.quotas() == []
    assert 'PATCH /quotas {"subject":"project:lab","cores":4}' in shared.packhorse("audit").stdout
