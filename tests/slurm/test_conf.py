import pytest

from packhorse.model.errors import InvalidRequest
from packhorse.slurm.conf import Import

CONF = """# A site
ClusterName=Lab
SlurmUser=slurm SlurmctldPort=6817
prolog = /etc/a  # first
PROLOG="/etc/with space/*"
Epilog=\\
/etc/b\\#1
PrologFlags=X11,Serial
TaskPlugin=task/affinity
Include %c.conf
"""


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_hook_settings_are_taken_and_everything_else_is_listed(tmp_path, encoding, ending):
    (tmp_path / "slurm.conf").write_text(CONF, encoding, newline=ending)
    (tmp_path / "lab.conf").write_text("HealthCheckProgram=/sbin/nhc\nNodeName=n[1-2] \\\n  CPUs=4")
    found = Import(tmp_path / "slurm.conf")
    assert found.values == {
        "SlurmctldUser": "slurm",
        "Prolog": "/etc/a,/etc/with space/*",
        "Epilog": "/etc/b#1",
        "PrologFlags": "Alloc",
        "HealthCheckProgram": "/sbin/nhc",
        "HealthCheckInterval": "0",
    }
    assert [(place.rpartition("/")[2], text) for place, text in found.ignored] == [
        ("slurm.conf:2", "ClusterName=Lab"),
        ("slurm.conf:3", "SlurmctldPort=6817"),
        ("slurm.conf:8", "PrologFlags=X11,Serial"),
        ("slurm.conf:9", "TaskPlugin=task/affinity"),
        ("lab.conf:2", "NodeName=n[1-2] CPUs=4"),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Include slurm.conf", "includes itself"),
        ("Include other.conf", "does not exist"),
        ("Prolog=prolog.sh", "must be absolute"),
        ("Prolog=/etc/my hook", "'hook' after Prolog"),
        ("HealthCheckInterval=often", "Expected a number"),
    ],
)
def test_a_line_that_cannot_be_followed_is_named(tmp_path, line, cause):
    (tmp_path / "slurm.conf").write_text(f"\n{line}\n")
    with pytest.raises(InvalidRequest, match=f"slurm.conf:2: .*{cause}"):
        Import(tmp_path / "slurm.conf")
