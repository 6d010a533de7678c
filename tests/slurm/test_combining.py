"""What sbatch makes of dependencies on arrays, and scontrol of a reservation's flags."""

import getpass

import pytest

from packhorse.model.errors import InvalidRequest
from packhorse.slurm import dependencies
from tests.slurm.test_commands import client_of, sbatch, scontrol, shown, squeue


def test_dependencies_on_an_array_and_on_its_elements_combine(shared):
    array = sbatch(shared, "-a1-2", "--begin=now+1hour", "--wrap=true")
    wanted = {
        "after:A": ["Started", "Started"],
        "afterany:A,afternotok:A_*": ["AnyUnsuccessful", "AnyUnsuccessful"],
        "afternotok:A_1:A_2": ["Unsuccessful", "Unsuccessful"],
        "afternotok:A,afterok:A_1": ["Finished", "AnyUnsuccessful"],
        "afternotok:A:A_2": ["Ended", "Unsuccessful"],
    }
    with client_of(shared) as client:
        for text, conditions in wanted.items():
            fields = dependencies.resolve(client, text.replace("A", str(array)))
            parents = {job: fields["parent_conditions"].get(job, "Finished") for job in fields["parent_jobs"]}
            assert parents == dict(zip((array - 1, array), conditions, strict=True))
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
