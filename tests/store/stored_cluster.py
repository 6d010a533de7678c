"""Stores a cluster as a power cut would leave it, with what its API said just before.

As root: `python -m tests.store.stored_cluster tests/store/released/cluster-REVISION.tar.xz`
"""

import ctypes
import http.client
import json
import shutil
import signal
import socket
import sys
import tarfile
from contextlib import closing, suppress
from pathlib import Path

import psutil

from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from tests.support.cluster import RealCluster, is_alive, until_file, wait_until

FOLDER = Path("/tmp/packhorse-stored")
HOST = "lab"
GO = "$CCP_DATA/go"
"""The tasks that were running end once this file exists."""
TEMPLATE = """<JobTemplate Name="Short"><TemplateItem PropertyName="Project" Default="cfd" /></JobTemplate>"""
TEST = """<DiagnosticTests><DiagnosticTest Name="Echo" Alias="echo" Company="Lab" Suite="Own" Description="Says so">
<RunStep Command="echo sound"/></DiagnosticTest></DiagnosticTests>"""
_NEW_HOST_NAME = 0x04000000  # CLONE_NEWUTS
_OF_ONE_BOOT = {
    *("run", "spools", "identity", "jobs", "filter-bin", "machine.json"),
    *("cgroup", "memory-cgroup", "cpuset-cgroup", "pids-cgroup", "devices-cgroup"),
}
"""These describe the machine, and are made anew after a reboot. Logs and private keys are left out too."""
_CLUSTER = (
    *("/jobs", "/nodes", "/cluster/parameters", "/cluster/variables", "/templates", "/reservations", "/tokens"),
    *("/audit", "/pools", "/diagnostics/tests", "/diagnostics/runs", "/diagnostics/runs/1/findings"),
)


def get(cluster, path):
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = LocalEndpoint(Home(str(cluster.home))).open()
        connection.request("GET", f"/api/v1{path}")
        reply = connection.getresponse()
        body = reply.read()
        assert reply.status == 200, (path, body)
        return json.loads(body) if "json" in reply.headers["Content-Type"] else body.decode()


def _fill(cluster):
    def submit(name, *words, state=None):
        job = int(cluster.job("submit", f"/jobname:{name}", "/workdir:/", *words).stdout.split()[-1].rstrip("."))
        wait_until(lambda: state in (None, cluster.info(job).state), f"{name} to be {state}")
        return job

    def stubborn(name, action):
        job = submit(name, f"trap '' TERM; touch {FOLDER}/{name}; sleep 600")
        wait_until((FOLDER / name).exists)
        cluster.job(action, job, "/message:Enough.")

    cluster.up(nodes=2, cores=3, TtlCompletedJobs=36_500, TaskCancelGracePeriod=3600, Licenses="solver:2")
    cluster.cluscfg("setenvs", "SITE=Zürich")
    cluster.packhorse("node", "modify", "node2", "/addgroups:Big Memory")
    cluster.packhorse("token", "create", "--expires", "36500d")
    for name, text, tool in (("template.xml", TEMPLATE, "jobtemplate"), ("test.xml", TEST, "test")):
        (cluster.work / name).write_text(text)
        cluster.packhorse(tool, "add", name)
    cluster.packhorse("test", "run", "echo")
    reservation = "reservationname=far", "nodes=node2", "users=root", "starttime=2099-01-01T00:00:00", "duration=60"
    cluster.packhorse("scontrol", "create", "reservation", *reservation)

    submit("finished", "/jobtemplate:Short", "/parametric:1-3", "/env:A=b", "seq *000", state="Finished")
    submit("failed", "/parametric:1-3", f"echo *; test * != 2 -o -e {GO}", state="Failed")
    cluster.job("cancel", submit("canceled", until_file(GO), state="Running"))
    draft = cluster.new("/jobname:configuring", "/customproperties:colour=red")
    for words in (["/type:NodePrep"], ["/name:first"], ["/depend:first"], ["/type:NodeRelease"]):
        cluster.job("add", draft, "/workdir:/", *words, "echo %SITE%")
    stubborn("canceling", "cancel")
    stubborn("finishing", "finish")
    running = submit("running", "/license:solver:1", "/parametric:1-9", f"[ * = 1 ] || {until_file(GO)}")
    wait_until(lambda: (counts := cluster.info(running).counts).finished and counts.running == 4)
    submit("queued", f"/parentjobids:{running}", "true")
    array = "--job-name=array", "--array=1-2", f"--dependency=afterok:{running}", "--chdir=/", "--output=/dev/null"
    cluster.packhorse("sbatch", *array, "--export=NONE", "--wrap=true")
    cluster.packhorse("node", "drain", "node1", "/reason:A fan rattles.")

    (slow := FOLDER / "filter").write_text("#!/bin/sh\nexec sleep 600\n")
    slow.chmod(0o755)
    cluster.cluscfg("setparams", f"SubmissionFilterProgram={slow}", "SubmissionFilterTimeout=600")
    with cluster.started("job", "submit", "/jobname:filtered", "/workdir:/", "true"):
        wait_until(lambda: get(cluster, "/jobs")[0]["state"] == "ExternalValidation")
    cluster.cluscfg("setparams", "SubmissionFilterProgram=/bin/true")


def _answers(cluster):
    paths = list(_CLUSTER)
    for job in get(cluster, "/jobs"):
        paths += [f"/jobs/{job['id']}{part}" for part in ("", "/history", "/tasks", "/results")]
        if job["spec"]["name"] == "finished":
            paths.append(f"/jobs/{job['id']}/tasks/1/subtasks/3/output")
    return {path: get(cluster, path) for path in paths}


def _cut_the_power(cluster):
    daemons = [psutil.Process(cluster.pid(node)) for node in (None, "node1", "node2")]
    everything = {*daemons, *cluster.processes(), *(child for each in daemons for child in each.children(True))}
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in everything:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_until(lambda: not any(is_alive(process.pid) for process in everything))


def _portable(member):
    path = Path(member.name)
    return None if _OF_ONE_BOOT & {*path.parts} or path.suffix in (".log", ".crt", ".key") else member


def store(target):
    if ctypes.CDLL(None).unshare(_NEW_HOST_NAME):
        sys.exit("This needs root.")
    socket.sethostname(HOST)
    with closing(RealCluster(FOLDER)) as cluster:
        _fill(cluster)
        (FOLDER / "answers.json").write_text(json.dumps(_answers(cluster), indent=1))
        _cut_the_power(cluster)
        with tarfile.open(target, "x:xz") as archive:
            archive.add(FOLDER / "answers.json", "answers.json")
            archive.add(cluster.home / HOST, "state", filter=_portable)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    store(sys.argv[1])
