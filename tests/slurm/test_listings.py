"""What the commands say of waiting jobs, steps, licences and drained nodes, on a real cluster."""

import getpass
import time
from datetime import datetime, timedelta

from packhorse.slurm.commands.squeue_fields import FIELDS, STEP_FIELDS
from tests.slurm.test_commands import client_of, sbatch, scontrol, shown, squeue
from tests.support.cluster import wait_until


def test_a_waiting_job_is_expected_when_those_before_it_have_used_their_time(shared):
    words = "-wnode1", "--exclusive", "-t10", "--wrap=sleep 600"
    first = sbatch(shared, *words)
    scontrol(shared, "wait_job", first)
    array, last = sbatch(shared, "-a1-2", *words), sbatch(shared, *words)
    began = datetime.fromisoformat(shown(shared, "job", first)["StartTime"])
    rows = [line.split() for line in squeue(shared, "--start", "-h")]
    assert [(row[0], row[7]) for row in rows] == [(f"{array}_[1-2]", "node1"), (str(last), "node1")]
    assert [round((datetime.fromisoformat(row[5]) - began) / timedelta(minutes=1)) for row in rows] == [10, 30]
    assert squeue(shared, "-rh", f"-j{array}", "-o%S")[0] == rows[0][5]
    assert f"it will start at {rows[1][5][:16].replace('T', ' ')}." in shared.packhorse("why", last).stdout
    tried = shared.packhorse("sbatch", "--test-only", *words)
    start = datetime.fromisoformat(tried.stderr.split()[6])
    assert (tried.stdout, round((start - began) / timedelta(minutes=1))) == ("", 40)
    assert "allocation failure" in shared.packhorse("sbatch", "--test-only", "-n999", "--wrap=x", status=1).stderr
    assert len(squeue(shared, "-h")) == 3


def test_a_running_job_shows_its_steps_licences_script_and_every_field(shared):
    with client_of(shared) as client:
        client.set_parameters({"Licenses": "solver:3"})
    job = sbatch(shared, "-n2", "-Lsolver:2", "--mem=1G", "--wckey=tool", "--wrap=srun -Jfit sleep 600")
    wait_until(lambda: squeue(shared, "-hs", "-o%i %j %A") == [f"{job}.0 fit 2", f"{job}.batch batch 1"])
    assert shown(shared, "step", f"{job}.0")["Name"] == "fit"
    assert [shown(shared, "lic")[key] for key in ("Total", "Used", "Free")] == ["3", "2", "1"]
    assert scontrol(shared, "write", "batch_script", job, "-").stdout == "#!/bin/sh\nsrun -Jfit sleep 600\n"
    assert squeue(shared, "-h", "--noconvert", "-LSolver", "--running-under=9", "-o%m %w") == ["1024M tool"]
    assert [squeue(shared, "-h", word) for word in ("--notme", "-qother", "--running-over=9")] == [[]] * 3

    def values(fields, *words):
        (line,) = squeue(shared, *words, "-hO", ",".join(f"{field.name}:|" for field in fields))
        return dict(zip((field.name for field in fields), line.split("|")[:-1], strict=True))

    assert values(FIELDS)["StdOut"] == f"{shared.work}/slurm-{job}.out"
    assert values(STEP_FIELDS, "-s", f"{job}.0")["NumTasks"] == "2"


def test_sinfo_says_who_drained_a_node_and_when(shared):
    before = int(time.time())
    shared.packhorse("scontrol", "update", "nodename=node2", "state=drain", "reason=bad disk")
    try:
        listed = shared.packhorse("sinfo", "-Rh", env={"SLURM_TIME_FORMAT": "%s"}).stdout.split()
    finally:
        shared.packhorse("scontrol", "update", "nodename=node2", "state=resume")
    assert before <= int(listed.pop(3)) <= time.time()
    assert listed == ["bad", "disk", getpass.getuser()[:9], "node2"]
    assert shared.packhorse("sinfo", "-ho%u %H").stdout == "Unknown Unknown\n"
