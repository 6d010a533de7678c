"""Real faults in a system-wide cluster. Tasks keep their own record of what ran."""

import os
import re
import signal
import sqlite3
import struct
from contextlib import closing, contextmanager
from datetime import timedelta

import psutil
import pytest

from packhorse import JobSpec, OutputMissing, Sweep, TaskSpec, Unavailable
from packhorse.model.api import JobFilter, NewJob, NodeChange, OutputQuery
from tests.support.cluster import fields, is_alive, needs_program, until_file, wait_until
from tests.support.site import Site, fill

NEVER = 1_000_000
"""An InactivityCount for the parts of a test in which no node should be lost, however slow the machine is."""


@pytest.fixture(scope="module")
def running_site():
    with closing(Site()) as site:
        site.start_head().start_node("node1")
        site.start_node("node2", "--remote")
        yield site


@pytest.fixture
def pair(running_site):
    """A head with node1, and node2, which is remote. A test leaves all three running."""
    wait_until(lambda: is_settled(running_site), "the nodes")
    configure(running_site, HeartbeatInterval=0.1, InactivityCount=NEVER, InactivityCountAzure=NEVER)
    for path in running_site.work.iterdir():
        path.unlink()
    return running_site


def configure(site, **parameters):
    site.client().set_parameters({name: str(value) for name, value in parameters.items()})


def is_settled(site):
    return all(node.connected and node.state == "Online" and not node.busy_cores for node in site.client().nodes())


def state_of(site, node):
    return site.client().node(node).state


def submit(site, command, job=None, **task):
    tasks = [TaskSpec(command, workdir=str(site.work), **task)]
    return site.client().create_job(NewJob(spec=job or JobSpec(), tasks=tasks)).job_id


def start_held(site, name, job=None, **task):
    """A task that adds its pid to the file `name`, and runs until `release`. Returns the job's id."""
    job_id = submit(site, f"echo $$ >> {name}; {until_file(f'{name}.$$')}; echo $$", job, **task)
    wait_until(lambda: site.lines(name), f"{name} to start")
    return job_id


def release(site, name, attempt=0):
    pid = site.lines(name)[attempt]
    (site.work / f"{name}.{pid}").touch()
    wait_until(lambda: not is_alive(int(pid)), f"{name} to end")


def on(node):
    return JobSpec(requested_nodes=(node,))


@contextmanager
def frozen(site, name):
    site.daemons[name].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        site.daemons[name].send_signal(signal.SIGCONT)


def unread_bytes(site, node):
    """What the head has sent to a node's manager that it has not read."""
    (link,) = psutil.Process(site.pid(node)).net_connections("tcp")
    with open(f"/proc/{site.pid(node)}/net/tcp") as table:
        rows = [line.split() for line in table]
    return max(int(row[4].partition(":")[2], 16) for row in rows[1:] if row[1].endswith(f":{link.laddr.port:04X}"))


def wait_for_heartbeats(site, node, count):
    """Until the head has called on a frozen node this many more times."""
    for _ in range(count):
        before = unread_bytes(site, node)
        wait_until(lambda before=before: unread_bytes(site, node) > before, "a call to the node")


def test_killing_the_head_and_a_node_in_a_sweep_loses_nothing_and_repeats_nothing(pair):
    held = start_held(pair, "held", on("node1"), rerunnable=False)
    sweep = submit(pair, f"echo {{}} >> ran; [ {{}} -lt 150 ] || {until_file('go')}", sweep=Sweep(1, 300))
    wait_until(lambda: len(pair.lines("ran")) > 20)
    pair.kill()
    pair.kill("node1")
    release(pair, "held")
    (pair.work / "go").touch()
    pair.start_head().start_node("node1")
    pair.wait(held)
    assert pair.wait(sweep).counts.finished == 300
    assert sorted(map(int, pair.lines("ran"))) == list(range(1, 301))
    assert [result.output.decode().strip() for result in pair.results(held)] == pair.lines("held")


def test_a_head_that_was_frozen_blames_no_node(pair):
    job = start_held(pair, "held", on("node1"), rerunnable=False)
    configure(pair, InactivityCount=20)
    clock = submit(pair, f"echo up > clock; {until_file('go')}; sleep 2.5; echo rang >> clock")
    wait_until(lambda: pair.lines("clock"))
    with frozen(pair, "head"):
        (pair.work / "go").touch()
        wait_until(lambda: "rang" in pair.lines("clock"), "more than the heartbeat limit to pass")
    pair.wait(clock)
    release(pair, "held")
    pair.wait(job)


def test_a_remote_node_may_miss_more_heartbeats_than_a_local_one(pair):
    local, remote = (start_held(pair, node, on(node), rerunnable=False) for node in ("node1", "node2"))
    with frozen(pair, "node1"), frozen(pair, "node2"):
        configure(pair, InactivityCount=2)
        assert "unreachable" in pair.results(pair.wait(local, "Failed").id)[0].error_message
        assert f"Run {local}.1.1 lacks whatever it printed" in pair.packhorse("logs", local, status=1).stderr
        for query in (OutputQuery(), OutputQuery(stderr=True), OutputQuery(peek=True)):
            with pytest.raises(OutputMissing, match=f"Run {local}.1.1 lacks whatever it printed.*unreachable"):
                list(pair.client().transport.stream(f"/jobs/{local}/tasks/1/subtasks/1/output", query))
        wait_for_heartbeats(pair, "node2", 3)
        assert [state_of(pair, "node1"), state_of(pair, "node2")] == ["Unreachable", "Online"]
        assert "WARNING node1 is unreachable" in pair.log("head")
        configure(pair, InactivityCountAzure=10)
        pair.wait(remote, "Failed")
        configure(pair, InactivityCount=NEVER, InactivityCountAzure=NEVER)
    wait_until(lambda: is_settled(pair) and not any(is_alive(int(pair.lines(n)[0])) for n in ("node1", "node2")))
    assert [len(pair.lines("node1")), len(pair.lines("node2"))] == [1, 1]


def test_starts_that_are_sent_again_to_a_slow_node_run_once(pair):
    with frozen(pair, "node1"):
        jobs = [submit(pair, f"echo {number}.{{}} >> ran", on("node1"), sweep=Sweep(1, 5)) for number in range(20)]
        wait_for_heartbeats(pair, "node1", 3)
        pair.kill()  # The next head cannot know which starts have arrived.
        pair.start_head()
    for job in jobs:
        pair.wait(job)
    assert sorted(pair.lines("ran")) == sorted(f"{number}.{index}" for number in range(20) for index in range(1, 6))


def test_a_node_that_fails_everything_at_once_cannot_eat_a_sweep(pair):
    for name in ("node3", "bad"):
        pair.start_node(name)
    command = 'set -- $CCP_NODES; [ "${2,,}" != bad ] || { echo {} >> failed; exit 1; }; echo {} >> ran'
    job = submit(pair, command, JobSpec(retries=1), sweep=Sweep(1, 1000))
    assert pair.wait(job).counts.finished == 1000
    assert sorted(map(int, pair.lines("ran"))) == list(range(1, 1001))
    assert 0 < len(pair.lines("failed")) == len(set(pair.lines("failed"))) < 250
    assert any(entry.text.startswith("Avoiding bad") for entry in pair.client().history(job))
    for name in ("node3", "bad"):
        pair.stop(name)
        pair.client().remove_node(name)


def test_a_short_partition_kills_nothing_and_a_long_one_repeats_only_what_is_rerunnable(networked_site):
    site = networked_site.start_head(HeartbeatInterval=0.1, InactivityCount=NEVER)
    site.start_node("node1", cores=3)
    brief, again = start_held(site, "brief", rerunnable=False), start_held(site, "again")
    once = start_held(site, "once", rerunnable=False)
    site.start_node("node2")
    site.cut_off("node1")
    release(site, "brief")
    site.wait(submit(site, "sleep 0.3", on("node2")))
    assert site.info(brief).state == "Running"
    site.reconnect("node1")
    site.wait(brief)

    site.client().change_node("node2", NodeChange(remote=True))
    configure(site, InactivityCountAzure=NEVER)
    site.cut_off("node1")
    configure(site, InactivityCount=3)
    site.wait(once, "Failed")
    wait_until(lambda: len(site.lines("again")) == 2, "the retry")
    release(site, "again")  # Its result will come late.
    configure(site, InactivityCount=NEVER)
    site.reconnect("node1")
    (orphan,) = site.lines("once")
    site.wait(submit(site, f"! grep -s 'State:.[^Z]' /proc/{orphan}/status", on("node1")))
    assert site.info(again).state == "Running"
    release(site, "again", 1)
    site.wait(again)
    (result,) = site.results(again)
    assert (result.nodes, result.output.decode().strip(), result.retries) == ({"node2": 1}, site.lines("again")[1], 1)
    assert site.lines("once") == [orphan]


def test_a_head_with_a_full_disk_refuses_work_loses_none_and_recovers_by_itself(site):
    filler = site.small_disk("head", "16m")
    site.start_head(HeartbeatInterval=0.1, InactivityCount=NEVER).start_node("node1")
    held = start_held(site, "held", rerunnable=False)
    accepted = [submit(site, "echo $CCP_JOBID >> ran", JobSpec(parent_jobs=(held,))) for _ in range(3)]
    fill(filler)
    assert "nearly full" in site.job("submit", "true", status=1).stderr
    with pytest.raises(Unavailable, match="cannot write to its disk"):
        for number in range(1000):
            site.client().set_variables({"NUMBER": str(number)})
            fill(filler)  # It takes the room that the head has kept, too.
    release(site, "held")
    wait_until(lambda: site.client().cluster().problem, "the head to be read-only")
    assert "cannot write to its disk" in site.cluscfg("setparams", "JobRetryCount=4", status=1).stderr
    assert (site.info(held).state, state_of(site, "node1")) == ("Running", "Online")
    filler.unlink()
    for job in (held, *accepted):
        site.wait(job)
    assert site.wait(submit(site, "true")).id == held + len(accepted) + 1
    assert (sorted(map(int, site.lines("ran"))), len(site.lines("held"))) == (accepted, 1)


def test_a_node_with_a_full_disk_keeps_its_results_and_leaves_new_work_to_others(site):
    filler = site.small_disk("node1", "16m")
    site.start_head(HeartbeatInterval=0.1, InactivityCount=NEVER).start_node("node1")
    site.start_node("node2")
    held = start_held(site, "held", on("node1"), rerunnable=False)
    fill(filler)
    sweep = submit(site, "echo {} >> ran; echo {}", sweep=Sweep(1, 100))
    assert site.wait(sweep).counts.finished == 100
    assert sorted(map(int, site.lines("ran"))) == list(range(1, 101))
    assert (state_of(site, "node1"), "is full" in site.client().node("node1").reason) == ("Drained", True)
    for job in [submit(site, "true", rerunnable=False) for _ in range(20)]:
        site.wait(job)
    confined = submit(site, "true", on("node1"), rerunnable=False)
    release(site, "held")
    site.wait(held)
    filler.unlink()
    site.wait(confined)
    assert len(site.lines("held")) == 1


def refusal_to_start(site):
    return site.packhorse("head", "--listen", site.address, "--setup-only", status=1).stderr


def transactions_in(log):
    """The offsets of the frames of each transaction in a write-ahead log that has never been reset."""
    data, transactions = log.read_bytes(), [[]]
    for offset in range(32, len(data), 24 + struct.unpack_from(">I", data, 8)[0]):
        transactions[-1].append(offset)
        if struct.unpack_from(">I", data, offset + 4)[0]:
            transactions.append([])
    return transactions[:-1]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def killed_after_jobs(site, count):
    """Returns the log of a head whose last writes each made one job."""
    client = site.start_head().client()
    assert [client.create_job(NewJob(submit=False)).job_id for _ in range(count)] == list(range(1, count + 1))
    site.kill()
    return site.system_dir() / "head" / "packhorse.db-wal"


@pytest.mark.parametrize("tear", ["cut short", "zeroed"])
def test_a_torn_last_write_is_dropped(site, tear):
    log = killed_after_jobs(site, 3)
    last = transactions_in(log)[-1]
    if tear == "cut short":
        os.truncate(log, last[-1] + 100)
    else:
        overwrite(log, last[0], bytes(1000))  # Its commit frame has reached the disk, and its first frame has not.
    assert site.start_head().client().create_job(NewJob(submit=False)).job_id == 3


def test_damage_in_the_middle_of_the_log_is_reported_with_a_way_out(site):
    log = killed_after_jobs(site, 4)
    sound, frames = log.read_bytes(), transactions_in(log)[-2]
    for start, offset in ((0, 16), (frames[0], frames[0]), (frames[-1], frames[-1] + 100)):
        log.write_bytes(sound)
        overwrite(log, offset, b"\xa5" * 16)
        said = refusal_to_start(site)
        assert f"{log} is damaged at byte {start}," in said
        assert log.stat().st_size == len(sound)
    site.run("sh", "-c", re.search("`(truncate.*?)`", said)[1])
    assert [job.id for job in site.start_head().client().jobs(JobFilter())] == [2, 1]


def test_a_lost_database_or_authority_never_passes_for_a_new_cluster(site):
    site.setup_head()
    path = site.system_dir() / "head" / "packhorse.db"
    path.unlink()
    assert f"{path} cannot be opened: it is missing. Restore a copy" in refusal_to_start(site)
    path.touch()
    assert f"{path} cannot be opened: it is empty" in refusal_to_start(site)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    assert f"{path} cannot be opened: it holds no cluster" in refusal_to_start(site)
    path.with_name("authority.crt").unlink()
    assert "authority.crt is missing" in refusal_to_start(site)


def test_a_first_start_that_was_interrupted_can_be_repeated(site):
    site.system_dir().mkdir(0o755)
    (folder := site.system_dir() / "head").mkdir(0o700)
    for name in ("authority.key", "packhorse.db"):
        (folder / name).touch()
    assert site.setup_head().startswith("ph_")
    assert site.start_head().client().nodes() == []


def test_steps_of_the_wall_clock_lose_no_node_and_move_no_limit(site):
    library = site.run(needs_program("faketime"), "-m", "-f", "+0", "printenv", "LD_PRELOAD").stdout.strip()

    def set_clock(name, hours):
        (draft := site.folder / "draft").write_text(f"{hours * 3600:+}\n")
        draft.replace(site.folder / f"{name}.clock")

    def faked(name):
        set_clock(name, 0)
        fake = f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={site.folder}/{name}.clock"
        return "env", *fake, "FAKETIME_NO_CACHE=1", "FAKETIME_DONT_FAKE_MONOTONIC=1"

    site.start_head(faked("head"), HeartbeatInterval=0.2, InactivityCount=300, TaskCancelGracePeriod=0)
    site.start_node("node1", cores=3, prefix=faked("node1"))
    long = start_held(site, "long", JobSpec(runtime=600), runtime=600, rerunnable=False)
    for name, hours in (("head", 1), ("node1", 1), ("head", -1), ("node1", -1)):
        limited = submit(site, "sleep 600", JobSpec(runtime=0.5)), submit(site, "sleep 600", runtime=0.5)
        set_clock(name, hours)
        site.wait(limited[0], "Canceled", 60)
        site.wait(limited[1], "Failed", 60)
        assert all(0 <= result.seconds < 600 for job in limited for result in site.results(job))
    release(site, "long")
    job = site.wait(long)
    assert job.create_time - site.wait(submit(site, "true")).create_time > timedelta(minutes=50)
    assert 2 < site.results(long)[0].seconds < 600
    assert re.fullmatch(r"[\d:]+", fields(site.job("view", long).stdout)["Elapsed Time"])
    assert state_of(site, "node1") == "Online"
