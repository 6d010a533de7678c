"""What is piped to `packhorse run` reaches its one run, whole, or the run fails."""

import hashlib
import os
import random
import socket
import subprocess

import pytest

from tests.support.cluster import until_file, wait_until

DATA = random.Random(1).randbytes(3_000_000)
DIGEST = f"{hashlib.md5(DATA).hexdigest()}  -\n"


def bash(cluster, line, **options):
    (cluster.work / "data").write_bytes(DATA)
    return cluster.run("bash", "-c", line, **options)


@pytest.mark.parametrize("line", ["cat data | %s", "%s < data"])
def test_a_large_input_reaches_each_attempt(shared, line):
    run = "packhorse run --retries 1 -- sh -c 'md5sum >> sums; [ $CCP_RETRY_COUNT = 1 ]'"
    bash(shared, line % run)
    assert (shared.work / "sums").read_text() == 2 * DIGEST


def test_a_small_input_is_stored_with_the_job_for_detach_and_retry(shared):
    (shared.work / "small").write_bytes(b"b\0\xff\na\n")
    job = int(bash(shared, "packhorse run --detach -- sh -c 'sort; [ -e mended ]' < small").stdout)
    shared.wait(job, "Failed")
    (shared.work / "mended").touch()
    assert os.fsencode(shared.packhorse("retry", job).stdout) == b"a\nb\0\xff\n"


def test_input_arrives_as_it_is_written_and_through_a_socket_too(shared):
    ours, theirs = socket.socketpair()
    with ours, theirs, shared.started("packhorse", "run", "--", "cat", stdin=theirs) as command:
        for line in (b"one\n", b"two\n"):
            ours.sendall(line)
            assert command.stdout.readline() == line
        ours.close()
        assert command.wait(60) == 0


def test_a_command_that_reads_nothing_leaves_the_input_alone_and_waits_for_none(shared):
    assert bash(shared, "cat data | { packhorse run -- sleep 0.5; md5sum; }").stdout == DIGEST
    with shared.started("packhorse", "run", "--", "true", stdin=subprocess.PIPE) as command:
        assert command.wait(60) == 0


def test_a_run_whose_input_broke_off_fails_if_it_reads_on_and_retry_can_give_it_again(cluster):
    cluster.up(HeartbeatInterval=0.1, InactivityCount=100)
    script = f"echo $CCP_JOBID > id; head -c 1 > /dev/null; touch began; {until_file('go')}; wc -c"
    with cluster.started("packhorse", "run", "--", "sh", "-c", script, stdin=subprocess.PIPE) as command:
        command.stdin.write(b"12345")
        command.stdin.flush()
        wait_until((cluster.work / "began").exists)
    (cluster.work / "go").touch()
    cluster.wait(job := int(cluster.lines("id")[0]), "Failed")
    assert "had gone" in cluster.results(job)[0].error_message
    assert cluster.packhorse("retry", job, stdin=b"1234567890").stdout == "9\n"


def test_a_detached_run_never_takes_a_late_input_for_an_empty_one(shared):
    line = f"({until_file('submitted')}; echo late) | (packhorse run --detach -- true; touch submitted)"
    done = bash(shared, line)
    assert "not stored with a detached job" in done.stderr
