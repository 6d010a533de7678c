"""A plain shell line is executed without a shell, which must give what `bash -c` gives."""

import os
import signal
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from packhorse import TaskSpec
from packhorse.node.posix.process.shell import plain_words
from tests.hpcpack.helpers import write_script
from tests.support.cluster import needs_program

PER_TASK = (
    b"CCP_TASK",
    b"CCP_NODES=",
    b"CCP_COREIDS=",
    b"PACKHORSE_ATTEMPT=",
    b"PACKHORSE_NODE=",
    b"PACKHORSE_RESULT=",
)
PIECES = ["a", "-b", "%", "=", ":", ",", "@", "+", ".", "/", "\u00e9", " ", "\t", "''", "'x y'", "'$a\n\"'"]


@pytest.fixture(scope="module")
def bash():
    return needs_program("bash")


@pytest.fixture
def compare(shared, bash):
    """Runs a line as a task, and as a task that is `bash -c`. Checks that they agree, and returns what they wrote."""

    def run(line, env=None, workdir="."):
        tasks = (
            TaskSpec(each, env=env or {}, workdir=str(shared.work / workdir)) for each in (line, [bash, "-c", line])
        )
        with shared.api() as cluster:
            job = cluster.submit(*tasks)
            job.wait(120)
            ours, theirs = ((result.exit_code, settled(job.output(result))) for result in job.results())
        assert ours == theirs
        return os.fsdecode(b"\0".join(ours[1]))

    return run


def settled(output):
    """The output of `env -0` without its order and without what differs between any two tasks."""
    return sorted(entry for entry in output.split(b"\0") if not entry.startswith(PER_TASK))


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(st.lists(st.sampled_from([*PIECES * 4, *"~#*?!^$\\\"'{}[]()\n\r\u00a0"]), max_size=8).map("".join))
@example("a'")
def test_a_line_that_is_taken_as_plain_has_the_words_that_bash_finds(bash, tail):
    words = plain_words(f"program {tail}")
    if words is not None:
        split = subprocess.check_output([bash, "-c", f"printf '%s\\0' program {tail}"], env={})
        assert split.decode().split("\0")[:-1] == words


def test_no_built_in_keyword_or_assignment_is_taken_as_a_program(bash):
    names = subprocess.check_output([bash, "-c", "compgen -b -k"], env={}, text=True).split()
    assert [name for name in (*names, "A=1", "A+=1", "%1", "''") if plain_words(f"{name} x")] == []


def test_arguments_are_the_same(compare, shared):
    write_script(shared.work / "show", 'printf \'<%s>\' "$0" "$@"')
    line = "  ./show a\t'b  c' '' d'e f'g --h=i,j 50% caf\u00e9 "
    assert plain_words(line)
    assert compare(line) == "<./show><a><b  c><><de fg><--h=i,j><50%><caf\u00e9>"


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"SHLVL": "4"},
        {"OLDPWD": "/no/such/folder"},
        {"PWD": "/", "_": "stale"},
        {"IFS": "x", "PS1": ">", "OPTIND": "9"},
        {"PATH": None},
        {"HOME": None, "SHELL": None},
        {"odd.name": "1"},
    ],
    ids=lambda env: "-".join(env) or "default",
)
def test_the_environment_is_the_same(compare, env):
    assert "CCP_JOBID=" in compare("env -0", env)


def test_pwd_keeps_a_link_that_the_working_directory_was_named_by(compare, shared):
    (shared.work / "real").mkdir()
    (shared.work / "link").symlink_to("real")
    assert compare("printenv PWD", workdir="link") == f"{shared.work}/link\n"


def test_the_program_is_found_on_the_tasks_own_path(compare, shared):
    write_script(shared.work / "first/tool", "echo not executable").chmod(0o644)
    (shared.work / "second/tool").mkdir(parents=True)
    write_script(shared.work / "third/tool", "echo $0")
    write_script(shared.work / "tool", "echo $0")
    assert compare("tool", {"PATH": "absent:first:second:third:."}) == "third/tool\n"
    assert compare("tool", {"PATH": "first::third"}) == "./tool\n"


def test_a_tilde_in_the_path_is_the_home_folder(compare, shared):
    write_script(shared.work / "bin/tool", "echo found")
    assert compare("tool", {"HOME": str(shared.work), "PATH": "~/bin:/usr/bin"}) == "found\n"


def test_a_script_without_an_interpreter_line_is_run_by_bash(compare, shared):
    write_script(shared.work / "bare", 'echo "${BASH_VERSION:+bash} $0 $1"; exit 5', first_line="")
    assert compare("./bare 'x y'") == "bash ./bare x y\n"


@pytest.mark.parametrize(
    ("line", "output"),
    [("echo --version", "--version\n"), ("type -t cd", "builtin\n"), ("A=1 printenv A", "1\n"), ("exit 9", "")],
)
def test_built_ins_and_assignments_work(compare, line, output):
    assert compare(line) == output


def test_bash_env_and_exported_functions_are_honoured(compare, shared):
    (shared.work / "setup").write_text("export FROM_SETUP=yes\n")
    assert compare("printenv FROM_SETUP", {"BASH_ENV": "./setup"}) == "yes\n"
    assert compare("uname", {"BASH_FUNC_uname%%": "() { echo function; }"}) == "function\n"


def test_death_by_a_signal_gives_the_same_exit_code(compare):
    assert compare("sh -c 'kill -TERM $$'") == ""


def test_only_the_three_streams_are_open(compare):
    assert compare("ls /proc/self/fd").split() == ["0", "1", "2", "3"]  # The last is the listing's own.


def test_signals_have_their_default_handling_whatever_the_cluster_inherited(cluster, bash):
    def deafen():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    cluster.packhorse("up", preexec_fn=deafen)
    line = "grep -E '^Sig(Blk|Ign)' /proc/self/status"
    assert plain_words(line)
    with cluster.api() as api:
        job = api.submit(TaskSpec(line), TaskSpec([bash, "-c", line]))
        job.wait(120)
        standard = 2**31 - 1  # The C library keeps the next two signals for itself.
        masks = [[int(mask, 16) & standard for mask in result.output.split()[1::2]] for result in job.results()]
    assert masks == [[0, 0], [0, 0]]
