"""A task is its owner's: it has the owner's rights and no others, and nothing of the node manager's."""

import grp
import json
import os
import pwd
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import until_file, wait_until
from tests.support.site import Site, sh


@pytest.fixture(scope="module")
def site():
    site = Site()
    try:
        site.team = site.add_group("team")
        site.ann, site.bob = site.add_user("ann", [site.team]), site.add_user("bob")
        site.start_head().start_node("n1")
        yield site
    finally:
        site.close()


def submit(site, user, *words, workdir=None):
    done = site.job("submit", f"/workdir:{workdir or site.work}", *words, user=user)
    return int(done.stdout.split()[-1].rstrip("."))


def output(site, user, *words):
    job = submit(site, user, *words)
    site.wait(job)
    return site.results(job)[0].output.decode()


def failure(site, job):
    site.wait(job, "Failed")
    return site.results(job)[0].error_message


def folder(site, name, mode, user=-1, group=-1):
    (path := site.folder / name).mkdir()
    shutil.chown(path, user, group)
    path.chmod(mode)
    return path


def test_a_task_has_its_owners_ids_groups_and_home(site):
    ann = pwd.getpwnam(site.ann)
    text = output(site, site.ann, "grep -E '^(Uid|Gid|Groups|CapEff):' /proc/self/status; echo env $USER $HOME")
    found = {line.split()[0]: line.split()[1:] for line in text.splitlines()}
    assert (found["Uid:"], found["Gid:"]) == ([str(ann.pw_uid)] * 4, [str(ann.pw_gid)] * 4)
    assert set(map(int, found["Groups:"])) == {ann.pw_gid, grp.getgrnam(site.team).gr_gid}
    assert (int(found["CapEff:"][0], 16), found["env"]) == (0, [site.ann, ann.pw_dir])


def test_the_list_of_jobs_names_their_owners_or_keeps_to_ones_own(site):
    own, other = (site.wait(submit(site, user, "true")).id for user in (site.ann, site.bob))
    everyone, mine = (site.packhorse("jobs", *words, user=site.ann).stdout.splitlines() for words in ([], ["--mine"]))
    ends = [(row.split()[0], row.split()[-1]) for row in everyone[:3]]
    assert ends == [("Id", "Owner"), (str(other), site.bob), (str(own), site.ann)]
    assert mine[1].split()[0] == str(own)


def test_a_runner_goes_on_to_its_users_next_job_but_never_to_anothers(site):
    users, gate = [site.ann, site.ann, site.bob, site.ann], until_file("next")
    jobs = [submit(site, user, "/numcores:2", f"{gate}; echo $PPID $(id -un)") for user in users]
    (site.work / "next").touch()
    site.wait(jobs[-1])
    runners, names = zip(*(site.results(job)[0].output.decode().split() for job in jobs), strict=True)
    assert list(names) == users
    assert runners[0] == runners[1]
    assert runners[2] not in (runners[0], runners[3])


def test_a_folder_that_only_the_owners_group_can_enter_serves_for_its_streams(site):
    shared = folder(site, "team", 0o070, "nobody", site.team)
    (shared / "in").write_text("data\n")
    words = "/stdin:in", "/stdout:out", "/stderr:err", "cat"
    site.wait(submit(site, site.ann, *words, workdir=shared))
    assert (shared / "out").read_text() == "data\n"
    assert {path.name: path.owner() for path in shared.iterdir()} == {"in": "root", "out": site.ann, "err": site.ann}

    message = failure(site, submit(site, site.bob, *words, workdir=shared))
    assert message == f"On n1: cannot enter the working directory {shared}: Permission denied."


@pytest.mark.parametrize(("flag", "role"), [("stdin", "input"), ("stdout", "output"), ("stderr", "error")])
def test_a_link_does_not_lead_a_stream_to_what_only_root_may_open(site, flag, role):
    secret = site.folder / f"secret-{flag}"
    secret.write_text("root's")
    secret.chmod(0o600)
    site.run("ln", "-s", secret, flag, user=site.ann)
    message = failure(site, submit(site, site.ann, f"/{flag}:{flag}", "cat"))
    assert message == f"On n1: cannot open the {role} file {site.work / flag}: Permission denied."
    assert secret.read_text() == "root's"


def test_a_user_can_put_a_link_in_no_folder_of_the_node_but_that_for_results(site):
    own = os.path.dirname(output(site, site.ann, "echo $PACKHORSE_RESULT").strip())
    folders = [site.system_dir("n1"), *filter(Path.is_dir, site.system_dir("n1").rglob("*"))]
    assert {"jobs", "spools", "output", "runners"} < {path.name for path in folders}
    line = f"for each in {' '.join(map(str, folders))}; do ln -s /nowhere $each/link 2>&- && echo $each; done; echo end"
    assert output(site, site.ann, line).split() == [own, "end"]


def test_a_task_has_no_descriptor_of_ours_and_cannot_look_into_its_runner(site):
    assert output(site, site.ann, "ls /proc/self/fd").split() == ["0", "1", "2", "3"]  # The last is the listing's.
    complaints = output(site, site.ann, "ls /proc/$PPID/fd; cat /proc/$PPID/environ; true").splitlines()
    assert [line.endswith("Permission denied") for line in complaints] == [True, True]


def test_an_account_that_the_node_lacks_fails_the_task_and_says_so(site):
    gone = site.add_user("gone")
    blocker = submit(site, site.ann, "/numcores:2", until_file("removed"))
    job = submit(site, gone, "true")
    sh("userdel", gone)
    (site.work / "removed").touch()
    site.wait(blocker)
    assert failure(site, job) == f"On n1: this node has no account named {gone}."


def test_the_token_is_in_its_owners_file_alone_and_dies_with_the_job(site):
    line = f"echo $PACKHORSE_TOKEN_FILE > token-path; {until_file('seen')}"
    job = submit(site, site.ann, line)
    path = Path(wait_until(lambda: site.lines("token-path"), "the task")[0])
    token = path.read_text()
    assert site.run("cat", path, user=site.ann).stdout == token
    assert "Permission denied" in site.run("cat", path, user=site.bob, status=1).stderr
    as_task = {"CCP_SCHEDULER": site.address, "PACKHORSE_TOKEN": token}
    site.job("view", job, env=as_task)

    credential = json.loads((site.system_dir("n1") / "node/node.json").read_text())["credential"]
    seen = [site.log("head"), site.log("n1")]
    seen += [file.read_text(errors="replace") for file in site.system_dir("n1").glob("node/spools/*")]
    for process in psutil.Process(site.pid("n1")).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seen.append(repr(process.as_dict(["cmdline", "environ"])))
    assert str(path) in "".join(seen)
    assert [secret for secret in (token, credential, site.join_token) if secret in "".join(seen)] == []

    site.kill("n1")
    site.start_node("n1")
    assert path.read_text() == token
    (site.work / "seen").touch()
    site.wait(job)
    assert not path.exists()
    site.job("view", job, env=as_task, status=1)


def test_a_task_can_change_no_file_in_the_nodes_folder(site):
    state = site.system_dir("n1")
    probe = (
        f'for file in "$0" "$PACKHORSE_TOKEN_FILE"; do test -r "$file" && echo readable; chmod u+w "$file"; done; '
        f"touch probed; {until_file('listed')}"
    )
    log = site.work / "probe.log"
    done = site.packhorse("sbatch", "--parsable", f"-D{site.work}", f"-o{log}", "--wrap", probe, user=site.ann)
    wait_until((site.work / "probed").exists, "the task")
    files = [path for path in state.rglob("*") if path.is_file()]
    assert {"script", "token"} <= {path.name.partition("-")[0] for path in files}
    assert {path.owner() for path in files} == {"root"}
    assert site.run("sh", "-c", 'for f; do test ! -w "$f" || echo "$f"; done', "-", *files, user=site.ann).stdout == ""
    (site.work / "listed").touch()
    site.wait(int(done.stdout))
    assert log.read_text().count("readable") == log.read_text().count("Operation not permitted") == 2


def test_an_admin_job_is_not_pinned(site):
    done = site.packhorse("clusrun", "/nodes:n1", "echo cpus=$(nproc)")
    assert f"cpus={len(os.sched_getaffinity(0))}" in done.stdout


def test_a_node_manager_that_is_not_root_runs_only_its_own_accounts_jobs(site):
    ann = pwd.getpwnam(site.ann)
    folder(site, "n2", 0o755, site.ann)
    site.start_node("n2", prefix=["setpriv", f"--reuid={ann.pw_uid}", f"--regid={ann.pw_gid}", "--init-groups"])
    try:
        assert output(site, site.ann, "/requestednodes:n2", "id -un").split() == [site.ann]
        assert failure(site, submit(site, site.bob, "/requestednodes:n2", "true")) == (
            f"On n2: its node manager is not root, so it runs jobs as {site.ann} only, and not as {site.bob}."
        )
    finally:
        site.packhorse("node", "offline", "n2")
