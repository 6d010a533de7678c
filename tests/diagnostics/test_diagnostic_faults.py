"""Three hosts in namespaces of their own, of which n3 is broken in every way that a built-in test looks for."""

import sys
import sysconfig
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from packhorse.model import api
from tests.support.cluster import needs_program, until_file, wait_until
from tests.support.site import Site, sh

OWN_HOST = """
cd {folder}
hostname host-{name}
mount -t tmpfs tmpfs /dev/shm
mount -t sysfs sysfs sys
for each in class/net devices/virtual/net; do mount --bind sys/$each /sys/$each; done
# A mount on /etc/passwd itself would fall away when another test adds an account.
mount -t overlay -o lowerdir={etc}:/etc overlay /etc
if [ {name} = n3 ]; then mount -t tmpfs -o size=1m tmpfs share; mount --bind broken patches; fi
exec "$@"
"""
ASK = """
import http.client, ssl, sys
address, authority = sys.argv[1:]
context = ssl.create_default_context(cafile=authority)
for token, method, path in map(str.split, sys.stdin):
    connection = http.client.HTTPSConnection(address, context=context)
    connection.request(method, "/api/v1" + path, headers={"Authorization": "Bearer " + token})
    print(connection.getresponse().status)
"""
FIREWALL = """
add table inet w; add chain inet w i { type filter hook input priority 0; }
add rule inet w i tcp flags & (syn | ack) == syn reject with tcp reset
"""


@pytest.fixture(scope="module")
def tested():
    with closing(Site(namespaces=True)) as site:
        site.ann, site.bob = site.add_user("ann"), site.add_user("bob")
        accounts, groups = Path("/etc/passwd").read_text(), Path("/etc/group").read_text()
        hosts = "127.0.0.1 localhost\n10.77.0.2 host-n1\n10.77.0.3 host-n2\n10.77.0.4 host-n3\n"
        files = {
            "etc/hosts": hosts,
            "etc/passwd": accounts + "carol:x:54321:54321::/:/bin/sh\n",
            "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "etc/group": groups,
            "etc3/group": groups,
            "etc3/hosts": hosts.replace("0.2 ", "0.9 ").replace("host-n2", "old-n2"),
            "etc3/passwd": accounts + "carol:x:54322:54321::/:/bin/sh\n",
            "etc3/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "patches/solver-1.0.dist-info/METADATA": "Name: solver\nVersion: 1.0\n",
            "patches/pricing.py": "def price(x):\n    return x\n",
            "broken/solver-0.9.dist-info/METADATA": "Name: solver\nVersion: 0.9\n",
            "broken/sitecustomize.py": "import time\ntime.time = lambda now=time.time: now() + 600\n",
            "broken/mpi4py/__init__.py": "",
            "services/pricing.toml": 'Service = "pricing:price"\n',
            "share/.keep": "",
            "sys/.keep": "",
        }
        for name, content in files.items():
            (site.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (site.folder / name).write_text(content)
        site.start_head(TaskCancelGracePeriod=1)
        search_path = f"{site.folder / 'patches'}:{site.env['PYTHONPATH']}"
        variables = {"PYTHONPATH": search_path, "CCP_SERVICEREGISTRATION_PATH": str(site.folder / "services")}
        site.client().set_variables(variables)
        for name in ("n1", "n2", "n3"):
            own = OWN_HOST.format(folder=site.folder, name=name, etc="etc3" if name == "n3" else "etc")
            prefix = ["unshare", "--uts", "--mount", "sh", "-ec", own, "sh"]
            site.start_node(name, "--gpus", int(name == "n3"), cores=1, prefix=prefix)
        site.client().take_offline("n2", api.NodeOutage(reason="Being looked at."))
        yield site


@pytest.mark.parametrize(
    ("alias", "parameters", "complaint"),
    [
        ("dnstest", {}, "host-n1 resolves to 10.77.0.9, and has 10.77.0.2"),
        ("clockskew", {"tolerance": "60000"}, "ms ahead of the head's"),
        ("diskspace", {"paths": "{}/share", "minpercent": "0", "minmegabytes": "2"}, "share has only 1 MB free"),
        ("sharedfolder", {"path": "{}/share", "seconds": "0"}, "cannot be seen"),
        ("software", {}, "Python package solver is '0.9', not '1.0'"),
        ("userids", {"first": "54000"}, "User carol is 'uid 54322, gid 54321', not 'uid 54321, gid 54321'"),
        ("gpu", {}, "It should have 1 working GPU"),
        ("serviceloading", {}, "No module named 'pricing'"),
    ],
)
def test_the_broken_node_is_named(lab, alias, parameters, complaint):
    if alias == "gpu" and Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has a GPU")
    given = {name: value.format(lab.cluster.folder) for name, value in parameters.items()}
    sound = ["n2"] if alias in ("clockskew", "diskspace", "gpu", "serviceloading") else ["n1", "n2"]  # For a majority.
    run, findings = lab.outcome(alias, nodes=[*sound, "n3"], parameters=given)
    assert (run.result, run.failed_nodes) == ("Failure", ["n3"]), findings
    assert complaint in findings.nodes["n3"].message
    assert {findings.nodes[name].result for name in sound} <= {"Success", "Complete"}
    assert [path.name for path in (lab.cluster.folder / "share").iterdir()] == [".keep"]


def test_a_firewall_shows_as_a_column_of_the_heat_map(lab):
    sh(*lab.cluster.on("n3"), needs_program("nft"), FIREWALL)
    try:
        run, findings = lab.outcome("ping", parameters={"megabytes": "1", "count": "5"})
    finally:
        sh(*lab.cluster.on("n3"), "nft", "delete table inet w")
    assert run.failed_nodes == ["n3"] and "to n3: Connection refused." in findings.nodes["n3"].message, findings
    working = findings.nodes["n3"].peers["n2"]
    assert working.latency_us > 0 and working.megabytes_per_second > 0
    assert lab.report(run.id).count('<td class="broken" title="n1 to n3: Connection refused.">') == 2


@pytest.mark.parametrize("kind", ["mpich", "openmpi5"])
def test_mpi_runs_between_sound_nodes_and_names_the_one_without_its_library(lab, kind):
    launcher = Path(needs_program("mpiexec.mpich" if kind == "mpich" else "prterun"))
    if find_spec("mpi4py") is None:
        needs_program("mpi4py")
    if kind == "mpich":
        library = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "libmpich.so.12")
        (lab.cluster.folder / "libmpi.so.12").symlink_to(library)
        variables = {"MPI4PY_LIBMPI": str(library), "LD_LIBRARY_PATH": str(lab.cluster.folder), "UCX_TLS": "tcp,self"}
    else:
        launcher = launcher.with_name("mpiexec")
        variables = {"MPI4PY_LIBMPI": str(launcher.parent.parent / "lib/libmpi.so.40")}
    lab.client.set_variables(variables)
    try:
        parameters = {"mpiexec": str(launcher), "python": sys.executable, "peers": "1", "seconds": "120"}
        run, findings = lab.outcome("mpipingpong", parameters=parameters)
    finally:
        lab.client.set_variables(dict.fromkeys(variables))
    assert run.failed_nodes == ["n3"] and "cannot load mpi4py" in findings.nodes["n3"].message, findings
    working = findings.nodes["n1"].peers["n2"]
    assert working.latency_us > 0 and working.megabytes_per_second > 0


def test_job_submission_runs_as_the_chosen_account_and_names_the_node_where_it_cannot(lab):
    site = lab.cluster
    sh(
        "nsenter",
        f"--mount=/proc/{site.pid('n3')}/ns/mnt",
        "mount",
        "-t",
        "tmpfs",
        "-o",
        "ro",
        "tmpfs",
        f"{site.folder}/home-bob",
    )
    site.packhorse("test", "setcreds", f"/username:LAB\\{site.bob}")
    run, findings = lab.outcome("jobsubmission", nodes=["n1", "n3"])
    lab.set_account("")
    assert (run.run_as, run.failed_nodes) == (site.bob, ["n3"]), findings
    assert "Read-only file system" in findings.nodes["n3"].message
    assert "went through the queue and ran on n1" in run.message


def test_a_prestep_reaches_its_own_run_and_nothing_else_and_the_password_cannot_change_it(lab):
    site = lab.cluster
    tell = "echo $(cat $PACKHORSE_TOKEN_FILE) $DIAG_RUN_PASSWORD >secrets"
    add = "$PACKHORSE_PYTHON -m packhorse job add $DIAG_RUNSTEP_JOBID /requirednodes:n2 id -un"
    lab.define("adding", Pre=f"cd WORK; {tell}; {until_file('go')}; {add}", Post="true")
    earlier = lab.outcome("clockskew", nodes=["n1"])[0]
    run_id = lab.begin("adding", run_as=site.ann, nodes=["n2"])
    token, password = wait_until(lambda: site.lines("secrets"))[0].split()
    pre, main, post = (each.job_id for each in lab.run(run_id).jobs)

    def check(answers):
        words = *site.on("n1"), sys.executable, "-Sc", ASK, site.address, site.system_dir() / "head/authority.crt"
        statuses = map(int, site.run(*words, stdin="\n".join(answers).encode()).stdout.split())
        assert dict(zip(answers, statuses, strict=True)) == answers

    files = f"/diagnostics/runs/{run_id}/files"
    answers = {f"{token} GET /jobs/{post}": 200, f"{token} GET {files}": 200, f"{password} GET /jobs/{main}": 200}
    others = f"GET /jobs/{earlier.jobs[0].job_id}", f"GET /diagnostics/runs/{earlier.id}/files"
    beyond = *others, "GET /diagnostics/runs", "POST /tokens", f"POST /jobs/{post}/tasks"
    answers |= {f"{token} {request}": 403 for request in beyond}
    answers |= {f"{password} {request}": 403 for request in (*beyond, f"POST /jobs/{main}/tasks", f"PUT {files}")}
    check(answers)
    assert password in lab.client.job(pre).spec.env.values()
    assert password not in site.job("view", pre, "/detailed", user=site.bob).stdout
    (site.work / "go").touch()
    assert lab.wait(run_id).result == "Success"
    assert lab.findings(run_id).nodes["n2"].output == site.ann
    assert password not in site.packhorse("audit", "--json").stdout
    check({f"{password} GET /login": 401})


def test_a_node_that_is_down_fails_and_holds_up_no_other(lab):
    lab.cluster.stop("n3")
    wait_until(lambda: not lab.client.node("n3").connected)
    run, findings = lab.outcome("ping", parameters={"megabytes": "1", "count": "5"})
    assert run.failed_nodes == ["n3"] and "not connected" in findings.nodes["n3"].message
    assert list(findings.nodes["n1"].peers) == ["n2"]
