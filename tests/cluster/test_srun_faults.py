"""srun as an ordinary user over TLS, while the head and the node managers are killed."""

import os
import pwd
import select
import signal
from contextlib import closing

import pytest

from packhorse.client.calls import Client
from packhorse.client.endpoints import remote_address
from packhorse.client.remote import RemoteEndpoint
from packhorse.model.errors import NotAllowed, NotFound
from packhorse.model.protocol.messages import StepStreams
from tests.support.cluster import until_file, wait_until
from tests.support.site import Site


@pytest.fixture(scope="module")
def site():
    site = Site()
    try:
        site.user = site.add_user("ann")
        site.start_head()
        for name in ("n1", "n2"):
            site.start_node(name, cores=1)
        site.remote = {"CCP_SCHEDULER": site.address, "PACKHORSE_TOKEN": site.client().create_token(site.user)}
        yield site
    finally:
        site.close()


def test_a_step_of_a_batch_script_loses_and_repeats_nothing_when_the_head_and_the_nodes_are_killed(site):
    # Numbers go in and come out again for as long as the test goes on killing.
    count = "n=0; until [ -e enough ]; do seq $((n + 1)) $((n += 5000)); sleep 0.01; done; echo $n > total"
    words = "sbatch", "--parsable", "-N2", "-o", "out", f"--wrap=({count}) | srun -l cat"
    job = int(site.packhorse(*words, user=site.user, env=site.remote).stdout)

    def output_flows():
        wait_until((site.work / "out").exists, "the job")
        before = (site.work / "out").stat().st_size
        wait_until(lambda: (site.work / "out").stat().st_size > before + 2**21, "more output")

    output_flows()
    site.kill()
    site.start_head()
    output_flows()
    for name in ("n1", "n2"):
        site.kill(name)
        site.start_node(name, cores=1)
        output_flows()
    (site.work / "enough").touch()
    site.wait(job)
    printed, total = site.lines("out"), int(site.lines("total")[0])
    for label in ("0: ", "1: "):
        numbers = [int(line[3:]) for line in printed if line.startswith(label)]
        assert all(number == place for place, number in enumerate(numbers, 1))
        assert len(numbers) == total
    assert len(printed) == 2 * total


def test_a_task_that_ends_while_its_node_manager_is_away_keeps_its_output_and_status(site):
    line = f"id -u > /dev/stdout; {until_file('go')}; seq 30000; touch done; exit 5"
    with site.started("packhorse", "srun", "-w", "n2", "sh", "-c", line, user=site.user, env=site.remote) as process:
        assert int(process.stdout.readline()) == pwd.getpwnam(site.user).pw_uid
        site.kill("n2")
        (site.work / "go").touch()
        wait_until((site.work / "done").exists, "the task")
        site.start_node("n2", cores=1)
        assert process.stdout.read().split() == [b"%d" % number for number in range(1, 30001)]
        assert process.wait(30) == 5
    assert not os.listdir(next(site.system_dir("n2").glob("**/streams")))


def test_the_terminal_is_the_users_and_only_the_owner_gets_a_splice_to_the_jobs_nodes(site):
    line = "echo $SLURM_JOB_ID $(stat -c %U $(tty))"
    done = site.packhorse("srun", "-w", "n1", "--pty", "sh", "-c", line, user=site.user, env=site.remote)
    job, owner = done.stdout.split()
    assert owner == site.user
    stranger = Client(RemoteEndpoint(remote_address(site.address), site.client().create_token(site.add_user("bob"))))
    with pytest.raises(NotAllowed):
        stranger.splice(int(job), "n1", StepStreams(0))
    with pytest.raises(NotFound):
        site.client().splice(int(job), "n2", StepStreams(0))


def test_a_splice_waits_for_a_slow_node(site):
    job = int(site.packhorse("srun", "-w", "n1", "printenv", "SLURM_JOB_ID", user=site.user, env=site.remote).stdout)
    os.kill(site.pid("n1"), signal.SIGSTOP)
    try:
        with closing(site.client().splice(job, "n1", StepStreams(0))) as splice:
            assert not select.select([splice], [], [], 6)[0]
    finally:
        os.kill(site.pid("n1"), signal.SIGCONT)


def test_a_task_whose_output_is_captured_can_open_its_streams_by_name_too(site):
    # No earlier runner has this memory limit, so the task gets one that is still root.
    words = "sbatch", "--parsable", "--mem=777", "-o", "/dev/stdout", "--wrap=echo hello > /dev/stderr"
    site.wait(job := int(site.packhorse(*words, user=site.user).stdout))
    assert site.results(job)[0].output == b"hello\n"
