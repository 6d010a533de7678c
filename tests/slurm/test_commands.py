"""sbatch and the commands that watch and steer its jobs, on a real cluster."""

import getpass
import re
import sys
from contextlib import closing

import pytest

from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.model.api import JobChange, NodeChange
from tests.support.cluster import until_file, wait_until

DASK = """
from dask_jobqueue import SLURMCluster
from distributed import Client

local = {"host": "127.0.0.1", "dashboard_address": None}
worker = ["--host", "127.0.0.1", "--no-dashboard"]
options = {"cores": 1, "memory": "1GB", "nanny": False, "log_directory": "logs", "worker_extra_args": worker}
with SLURMCluster(n_workers=1, scheduler_options=local, **options) as cluster, Client(cluster) as client:
    print(*client.submit(lambda: (sum(range(101)), __import__("os").environ["SLURM_JOB_ID"])).result(timeout=120))
"""


def client_of(cluster):
    return closing(Client(LocalEndpoint(Home(str(cluster.home)))))


def sbatch(cluster, *words, **options):
    return int(cluster.packhorse("sbatch", "--parsable", *words, **options).stdout)


def squeue(cluster, *words):
    return cluster.packhorse("squeue", *words).stdout.splitlines()


def scontrol(cluster, *words, **options):
    return cluster.packhorse("scontrol", *words, **options)


def shown(cluster, *words):
    return dict(re.findall(r"(\S+?)=(\S*)", scontrol(cluster, "show", *words).stdout))


def test_a_script_runs_as_it_was_submitted_with_its_arguments_and_variables(shared):
    script = f"""#!/bin/sh
#SBATCH -J lost -A lost --comment=kept -N2 --ntasks-per-node 2 --mem=100
{until_file("go")}
echo "$1" $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_MEM_PER_NODE $COLOUR '%j {{}} *'
echo trouble >&2
"""
    (shared.work / "job.sh").write_text(script, "utf-8-sig", newline="\r\n")
    variables = {"SBATCH_JOB_NAME": "lost", "SBATCH_ACCOUNT": "lab", "COLOUR": "red"}
    said = shared.packhorse("sbatch", "-J", "won", "-w", "node[2-3]", "job.sh", "a  b", env=variables).stdout
    job_id = int(re.fullmatch(r"Submitted batch job (\d+)\n", said)[1])
    (shared.work / "job.sh").unlink()
    header, row = squeue(shared, "-w", "node3")
    assert header == "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)"
    assert re.fullmatch(rf" +{job_id} ComputeNo      won +\S+  R       0:\d\d      2 node\[2-3\]", row)
    assert squeue(shared, "-w", "node1", "--noheader", "-o", "%u") == []
    job = shown(shared, "job", job_id)
    assert (job["Account"], job["Comment"], job["NumCPUs"]) == ("lab", "kept", "4")
    (shared.work / "go").touch()
    shared.wait(job_id)
    assert shared.lines(job["StdOut"]) == ["a  b won 4 2(x2) 100 red %j {} *", "trouble"]


def test_scontrol_names_the_file_that_a_pattern_became(shared):
    job_id = sbatch(shared, "-o", "o-%j-%t-%s.txt", "-e", r"e-\%j.txt", "--wrap", "echo out; echo error >&2")
    shared.wait(job_id)
    job = shown(shared, "job", job_id)
    assert job["StdOut"] == str(shared.work / f"o-{job_id}-0-batch.txt")
    assert (shared.lines(job["StdOut"]), shared.lines(job["StdErr"])) == (["out"], ["error"])


def test_a_job_that_waits_for_a_licence_says_so_in_a_word_a_sentence_and_on_request_in_full(shared):
    shared.packhorse("cluscfg", "setparams", "Licenses=solver:1")
    with closing(Client(LocalEndpoint(Home(str(shared.home))))) as client:
        holder = sbatch(shared, "-Lsolver:1", "--wrap", "sleep 1000")
        waiter = sbatch(shared, "-Lsolver:1", "--wrap", "true")
        wide = sbatch(shared, "--exclusive", f"-N{len(client.nodes())}", "--wrap", "true")
        assert squeue(shared, "-ho%r", f"-j{waiter},{wide}") == ["Licenses", "Resources"]
        assert client.job(waiter).pending_reason.startswith("It needs 1 solver licence; of 1, 1 are in use.")
        assert client.job(wide).pending_reason.startswith("It waits for ")
        assert "1 is busy" in client.job(wide, explain=True).pending_reason
        for job_id in (wide, waiter, holder):
            shared.packhorse("scancel", str(job_id))
            client.wait(job_id, 60)
    shared.packhorse("cluscfg", "setparams", "Licenses=")


def test_wait_exits_as_the_script_does_and_the_streams_go_where_they_are_sent(shared):
    (shared.work / "sub").mkdir()
    (shared.work / "sub/in").write_text("new\n")
    (shared.work / "sub/out").write_text("old\n")
    words = ["-W", "-Dsub", "-iin", "-oout", "-e%x.err", "--open-mode=append", "--export=NONE"]
    script = b"#!/bin/bash\ncat; echo ${COLOUR-unset} >&2; exit 3\n"
    job_id = sbatch(shared, *words, stdin=script, status=3, env={"COLOUR": "red"})
    assert (shared.lines("sub/out"), shared.lines("sub/sbatch.err")) == (["old", "new"], ["unset"])
    listed = squeue(shared, "-O", "JobArrayID,StateCompact,Reason", "-t", "all", "--me")
    assert f"{job_id:<20}{'F':<20}{'NonZeroExitCode':<20}" in listed


def test_an_array_keeps_to_its_limit_and_is_waited_for_as_a_whole(shared):
    array = sbatch(shared, "-a0-5%2", "--wrap", f"{until_file('go')}; echo $SLURM_ARRAY_TASK_ID")
    after = sbatch(shared, f"-dafterany:{array}", "--wrap", f"cat slurm-{array}_*.out", "-oall")
    assert squeue(shared, "--noheader", "-o", "%i %t %r", "-u", getpass.getuser()) == [
        f"{array}_[2-5%2] PD JobArrayTaskLimit",
        f"{after} PD Dependency",
        f"{array}_0 R None",
        f"{array}_1 R None",
    ]
    shared.packhorse("scancel", f"{array}_[2,4]")
    assert squeue(shared, "-hro%K", "-j", array, "-tPD") == ["3", "5"]
    (shared.work / "go").touch()
    shared.wait(after)
    assert shared.lines("all") == ["0", "1", "3", "5"]


def test_dependencies_follow_how_the_parent_ends(shared):
    parent = sbatch(shared, "-Jone", "--wrap", f"{until_file('go')}; false")
    kinds = (f"after:{parent}", f"afternotok:{parent}", f"afterok:{parent}", "singleton")
    started, rescue, never, namesake = (
        sbatch(shared, "-d", kind, "--wrap=true", *["-Jone"] * (":" not in kind)) for kind in kinds
    )
    shared.wait(started)
    assert shared.info(rescue).state == shared.info(namesake).state == "Queued"
    (shared.work / "go").touch()
    shared.wait(rescue)
    shared.wait(namesake)
    assert squeue(shared, "-ho%i %R") == [f"{never} (DependencyNeverSatisfied)"]


def test_scancel_takes_only_the_jobs_that_pass_every_filter(shared):
    running = sbatch(shared, "-Ja", "--wrap", until_file("never"))
    array, other = (sbatch(shared, "--begin=now+1hour", *words, "--wrap=true") for words in (["-Ja", "-a1-3"], ["-Jb"]))
    shared.packhorse("scancel", "-n", "a", "-t", "pending")
    assert squeue(shared, "-ho%i %r") == [f"{other} BeginTime", f"{running} None"]
    assert shared.packhorse("scancel", array, running, 99999).stderr == ""
    shared.wait(running, "Canceled")
    scontrol(shared, "update", f"JobId={other}", "StartTime=now", "TimeLimit=1:00:00", "Comment=soon")
    spec = shared.wait(other).spec
    assert (spec.runtime, spec.comment) == (3600, "soon")


def test_what_the_head_refuses_is_reported_as_slurm_does(shared):
    refusal = shared.packhorse("sbatch", "-p", "debug", "--wrap=true", status=1)
    assert refusal.stderr.startswith("sbatch: error: Batch job submission failed: There is no node group 'debug'.")
    unknown = shared.packhorse("squeue", "-j", 99999, status=1)
    assert (unknown.stdout, unknown.stderr) == ("", "slurm_load_jobs error: Invalid job id specified\n")
    assert "Invalid node name" in scontrol(shared, "update", "node=n0", "state=resume", status=1).stderr


def test_a_job_that_drains_its_node_and_requeues_itself_finishes_elsewhere(shared):
    script = """[ "$SLURM_RESTART_COUNT" ] && exit
        echo $SLURMD_NODENAME > sick
        scontrol update State=DRAIN NodeName=$SLURMD_NODENAME Reason="NHC: bad disk"
        scontrol requeue $SLURM_JOB_ID
    """
    job = shared.wait(sbatch(shared, "--wrap", script + until_file("never")))
    [sick] = shared.lines("sick")
    assert shared.packhorse("sinfo", "-o", "%t %E", "-hn", sick).stdout == "drain NHC: bad disk\n"
    assert shown(shared, "node", sick)["State"] == "IDLE+DRAIN"
    assert len(job.used_nodes) == 2
    scontrol(shared, "update", f"nodename={sick}", "state=resume")
    assert shared.packhorse("sinfo", "-h").stdout == "ComputeNodes*    up   infinite      3   idle node[1-3]\n"
    assert "Invalid node state" in scontrol(shared, "update", f"nodename={sick}", "state=resume", status=1).stderr


def test_a_job_waits_for_its_reservation_and_runs_on_its_nodes(shared):
    words = ["Reservation=demo", "Nodes=node3", f"Users={getpass.getuser()}", "StartTime=now+1hour", "Duration=10"]
    assert scontrol(shared, "create", *words).stdout == "Reservation created: demo\n"
    job_id = sbatch(shared, "--reservation=demo", "--wrap", "scontrol show hostnames", "-oout")
    assert squeue(shared, "-ho%R") == ["(Reservation)"]
    scontrol(shared, "update", "ReservationName=demo", "StartTime=now")
    shared.wait(job_id)
    assert shared.lines("out") == ["node3"]
    assert re.fullmatch(r"demo +ACTIVE  \S+  \S+     00:10:00  node3\n", shared.packhorse("sinfo", "-hT").stdout)
    scontrol(shared, "delete", "ReservationName=demo")
    assert scontrol(shared, "show", "res").stdout == "No reservations in the system\n"


def test_a_prolog_from_a_slurm_conf_can_make_the_calls_of_a_health_check(shared):
    prolog = shared.work / "prolog"
    prolog.write_text(f"""#!/bin/sh
        exec >{shared.work}/seen 2>&1
        sinfo -o '%t %E' -hn $SLURMD_NODENAME
        squeue -w $SLURMD_NODENAME --noheader -o %u
        scontrol -o show job $SLURM_JOB_ID | grep -o 'JobName=[a-z]*'
    """)
    prolog.chmod(0o755)
    (shared.work / "slurm.conf").write_text(f"Prolog={prolog}\nMpiDefault=none\n")
    assert shared.packhorse("import-slurm-conf", "slurm.conf", "--dry-run").stdout.startswith("Would set Prolog=")
    assert "Prolog                  = (null)\n" in scontrol(shared, "show", "config").stdout
    try:
        done = shared.packhorse("import-slurm-conf", "slurm.conf")
        assert done.stdout == f"Set Prolog={prolog}\nIgnored slurm.conf:2: MpiDefault=none\n"
        sbatch(shared, "--wait", "--wrap=true")
    finally:
        shared.cluscfg("setparams", "Prolog=")
    assert shared.lines("seen") == ["mix none", getpass.getuser(), "JobName=wrap"]


def test_partitions_and_constraints_are_node_groups(shared):
    with client_of(shared) as client:
        groups = {"node1": ["old"], "node2": ["new"], "node3": ["new", "fast"]}
        for name, added in groups.items():
            client.change_node(name, NodeChange(add_groups=added))
        choices = (["-pnew", "-xnode2"], ["-Cnew&fast"], ["-pold,new", "-N2"])
        jobs = [sbatch(shared, *words, "--wrap=true") for words in choices]
        assert [sorted(shared.wait(job).used_nodes) for job in jobs] == [["node3"], ["node3"], ["node2", "node3"]]
        for name, added in groups.items():
            client.change_node(name, NodeChange(remove_groups=added))


def test_a_job_that_outruns_its_limit_is_listed_as_timeout(shared):
    job_id = sbatch(shared, "-t1", "--no-requeue", "--wrap", until_file("never"))
    assert "not rerunnable" in scontrol(shared, "requeue", job_id, status=1).stderr
    with client_of(shared) as client:
        client.modify_job(job_id, JobChange(spec={"runtime": 0.01}))
    shared.wait(job_id, "Canceled")
    assert squeue(shared, "-ho%T %R", "-tall", f"-j{job_id}") == ["TIMEOUT (TimeLimit)"]


def test_an_option_of_a_plugin_is_taken_only_while_the_plugin_is_on(cluster):
    (cluster.work / "paint.py").write_text("options = {'colour': 'The colour.', 'gloss': 'Shine.'}\n")
    (metadata := cluster.work / "paint-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: paint\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[packhorse.plugins]\npaint = paint\n")
    cluster.env["PYTHONPATH"] = str(cluster.work)
    words = ["--colour=red", "--gloss", "-bnow+1hour", "--wrap=true"]
    assert "unrecognized option '--colour=red'" in cluster.packhorse("sbatch", *words, status=255).stderr
    cluster.cluscfg("setparams", "TaskPlugin=paint")
    assert cluster.info(sbatch(cluster, *words)).spec.plugin_options == {"colour": "red", "gloss": ""}


def test_unchanged_dask_jobqueue_computes_on_the_cluster(shared):
    shared.packhorse("shims", "bin")
    path = f"{shared.work / 'bin'}:{shared.env['PATH']}"
    env = {"PATH": path, "DASK_CONFIG": str(shared.work / "dask"), "DASK_TEMPORARY_DIRECTORY": str(shared.work)}
    total, job_id = shared.run(sys.executable, "-c", DASK, env=env).stdout.split()
    assert (total, shared.info(int(job_id)).spec.name) == ("5050", "dask-worker")
    wait_until(lambda: shared.info(int(job_id)).state.ended, "dask to end its worker")
    assert shared.lines(f"logs/dask-worker-{job_id}.err")


def test_in_an_element_the_jobs_id_means_that_element_and_the_arrays_id_all_of_them(shared):
    line = """if [ $SLURM_ARRAY_TASK_ID = 0 ]; then
        sbatch --parsable -o /dev/null -d afternotok:$SLURM_ARRAY_JOB_ID --wrap 'echo ran-* > handled' > handler
        scancel $SLURM_JOB_ID; sleep 600
    fi; touch ran-$SLURM_ARRAY_TASK_ID"""
    array = sbatch(shared, "-W", "-a0-2%1", "-o/dev/null", "--wrap", line, status=1)
    shared.wait(int((shared.work / "handler").read_text()), "Finished")
    assert (shared.work / "handled").read_text() == "ran-1 ran-2\n"
    assert squeue(shared, "-h", "-tall", f"-j{array}_2", "-o%A") == [str(array)]


def test_a_job_that_is_killed_for_its_memory_is_out_of_memory(shared):
    hog = "import time; held = b'x' * 10**8; time.sleep(60)"
    job_id = sbatch(shared, "--mem=20M", "--wrap", f'{sys.executable} -c "{hog}"')
    shared.wait(job_id, "Failed")
    assert squeue(shared, "-ho%t %R", "-toom", f"-j{job_id}") == ["OOM (OutOfMemory)"]
    assert shown(shared, "job", job_id)["ExitCode"] == "0:125"


def test_a_script_does_not_overwrite_what_others_add_to_its_output(shared):
    (shared.work / "out").write_text("stale\n")
    line = "echo one; echo two >> out; echo three; echo four >> /dev/stderr; "
    line += "srun -o out --open-mode=append echo five; echo six"
    sbatch(shared, "-W", "-o", "out", "--wrap", line)
    assert shared.lines("out") == ["one", "two", "three", "four", "five", "six"]


@pytest.mark.parametrize("shell", ["/bin/bash -l", "/bin/bash --login", "/usr/bin/env -S bash -el", "/bin/sh -l"])
def test_a_login_script_finds_our_commands_though_its_profile_replaces_the_path(shared, shell):
    (shared.work / ".profile").write_text('PATH=/usr/bin:/bin\ngreet() { echo "hello $1"; }\n')
    script = f'#!{shell}\ngreet "$1"\ngrep -c "Written by Packhorse" "$(command -v srun)"\nexit 3\n'
    (shared.work / "login.sh").write_text(script)
    sbatch(shared, "-W", "-o", "out", "-e", "err", f"--export=ALL,HOME={shared.work}", "login.sh", "a b", status=3)
    assert shared.lines("out") == ["hello a b", "1"]


def test_a_script_that_cannot_start_has_an_exit_code_and_says_why_if_it_has_a_file(shared):
    job = sbatch(shared, "-W", "-D", "missing", "--wrap", "true", status=1)
    assert shown(shared, "job", job)["ExitCode"] == "1:0"
    (shared.work / "bad.sh").write_text("#!/no/such/shell\n")
    sbatch(shared, "-W", "-o", "out", "bad.sh", status=127)
    assert "Check its #! line" in shared.lines("out")[0]


def test_a_heterogeneous_job_is_refused_and_not_run_as_its_first_part(shared):
    for words in ("srun -n1 touch a : -n1 touch b", "salloc -n1 : -n1 true", "sbatch -n1 : -n1 job.sh"):
        assert "--multi-prog" in shared.packhorse(*words.split(), status=255).stderr
    assert not (shared.work / "a").exists()
    assert shared.packhorse("salloc", "echo", "a", ":", "b").stdout == "a : b\n"


def test_a_job_has_every_command_though_its_shims_lack_one(shared):
    shared.packhorse("shims", shims := shared.work / "shims")
    (shims / "sstat").unlink()
    line = 'grep -c "Written by Packhorse" "$(command -v sstat)"'
    sbatch(shared, "-W", "-o", "out", f"--export=ALL,PATH={shims}:/usr/bin:/bin", "--wrap", line)
    assert shared.lines("out") == ["1"]
