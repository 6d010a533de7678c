"""What sbatch makes of dependencies on arrays, and scontrol of a reservation's flags."""

import getpass

import pytest

from packhorse.model.api import JobFilter, Receipt
from packhorse.model.errors import InvalidRequest
from packhorse.slurm import dependencies
from packhorse.slurm.commands.sbatch import _wait
from tests.slurm.test_commands import client_of, sbatch, scontrol, shown, squeue
from tests.support.cluster import until_file


def test_dependencies_on_an_array_and_on_its_elements_combine(shared):
    array = sbatch(shared, "-a1-2", "--begin=now+1hour", "--wrap=true")
    first, last = array - 1, array
    wanted = {
        "after:A": ({}, {array: "Started"}),
        "afterany:A,afternotok:A_*": ({}, {array: "AnyUnsuccessful"}),
        "afternotok:A_1:A_2": ({first: "Unsuccessful", last: "Unsuccessful"}, {}),
        "afternotok:A,afterok:A_1": ({first: "Finished"}, {array: "AnyUnsuccessful"}),
        "afternotok:A:A_2": ({last: "Unsuccessful"}, {array: "AnyUnsuccessful"}),
    }
    with client_of(shared) as client:
        for text, conditions in wanted.items():
            fields = dependencies.resolve(client, text.replace("A", str(array)))
            parents = {job: fields["parent_conditions"].get(job, "Finished") for job in fields["parent_jobs"]}
            assert (parents, fields["parent_arrays"]) == conditions
        with pytest.raises(InvalidRequest, match="both succeed and fail"):
            dependencies.resolve(client, f"afterok:{array},afternotok:{array}")
    handler = sbatch(shared, f"-dafternotok:{array}", "--wrap=true")
    shared.packhorse("scancel", f"{array}_1")
    assert squeue(shared, "-h", f"-j{handler}", "-o%r") == ["Dependency"]


def test_a_reservations_flags_add_up(shared):
    terms = "reservationname=flagged", "nodes=ALL", "starttime=now+1day", "duration=5", f"users={getpass.getuser()}"
    scontrol(shared, "create", *terms, "flags=maint", "flags=ignore_jobs")
    scontrol(shared, "update", terms[0], "flags=ignore_jobs")
    assert "MAINT" in shown(shared, "reservation", "flagged")["Flags"]
    scontrol(shared, "update", terms[0], "flags=-maint")
    assert "MAINT" not in shown(shared, "reservation", "flagged")["Flags"]
    scontrol(shared, "delete", terms[0])


def test_an_array_of_a_million_is_shown_held_changed_and_canceled_in_ranges(shared):
    array = sbatch(shared, "-H", "-a0-1999998:2%3", "-o/dev/null", "--wrap=true")
    after = sbatch(shared, f"-dafternotok:{array}", "-o/dev/null", "--wrap=true")

    def rows(*words, columns="%K %r"):
        return sorted(squeue(shared, "-h", f"-o{columns}", *words))

    assert rows(f"-j{array}") == rows(f"-j{array},{array}_[2-99]") == ["0-1999998:2%3 JobHeldUser"]
    assert rows(f"-j{after}", columns="%E") == [f"afternotok:{array}_*(unfulfilled)"]
    assert rows("-r", f"-j{array}_[5-8]", columns="%i %A") == [
        f"{array}_6 {array - 999_996}",
        f"{array}_8 {array - 999_995}",
    ]
    assert "(1,000,000 jobs of an array)" in shared.packhorse("jobs", "--limit=2").stdout
    scontrol(shared, "update", f"jobid={array}_[1000-1999998]", "comment=late")
    assert rows("-r", f"-j{array}_[998,1000,1999998]", columns="%K %k") == ["1000 late", "1999998 late", "998 (null)"]
    shared.packhorse("scancel", f"{array}_[6-1999996]")
    assert rows(f"-j{array}") == ["0,2,4%3 JobHeldUser", "1999998 JobHeldUser"]
    assert rows(f"-j{array}", "-tCA", columns="%K") == ["1000-1999996:2%3", "6-998:2%3"]
    scontrol(shared, "release", array)
    shared.wait(after)
    assert rows(f"-j{array}", "-tCD", columns="%K") == ["0", "1999998", "2", "4"]


def test_waiting_for_an_array_remembers_a_failure_that_is_purged_meanwhile(shared, monkeypatch):
    line = f"[ $SLURM_ARRAY_TASK_ID = 1 ] && exit 7; {until_file('go')}"
    array = sbatch(shared, "-a1-2", "-o/dev/null", "--wrap", line)
    shared.wait(array - 1, "Failed")
    with client_of(shared) as client:
        job, polls = client.job, []

        def purge_after_one_look(job_id, wait=0):
            if len(polls) == 1:
                client.purge(0)
                (shared.work / "go").touch()
            polls.append(job_id)
            return job(job_id, wait if len(polls) > 1 else 0)

        monkeypatch.setattr(client, "job", purge_after_one_look)
        assert _wait(client, Receipt(array - 1, array_id=array)) == 7
        assert [each.id for each in client.jobs(JobFilter(array=array))] == [array]


def test_our_commands_take_the_id_of_an_array_for_all_of_it(shared):
    array = sbatch(shared, "-a1-3", "-o/dev/null", "--wrap=test $SLURM_ARRAY_TASK_ID = 3 -o -e mended")
    assert f"Job {array - 1} is Failed" in shared.packhorse("wait", array, status=1).stderr
    (shared.work / "mended").touch()
    shared.packhorse("retry", array)
    assert [shared.info(array - back).requeue_count for back in (2, 1, 0)] == [1, 1, 0]

    array = sbatch(shared, "-a1-100000", "--begin=now+1hour", "--wrap=true")
    scontrol(shared, "update", f"JobId={array}_[5-9]", "TimeLimit=5")
    shared.packhorse("hold", array)
    assert sorted(squeue(shared, "-h", f"-j{array}", "-o%i %l %r")) == [
        f"{array}_[1-4,10-100000] UNLIMITED JobHeldUser",
        f"{array}_[5-9] 5:00 JobHeldUser",
    ]
    assert "a name for Slurm's commands" in shared.packhorse("cancel", "1_2", status=2).stderr
    shared.packhorse("wait", array, "--timeout=0", status=124)
    shared.packhorse("cancel", array)
    assert squeue(shared, "-h", f"-j{array}") == []
