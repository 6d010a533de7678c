"""`packhorse run` and `retry`."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys

import pytest

from packhorse import Sweep, TaskSpec
from packhorse.cli.jobs import output_dir
from packhorse.model.errors import NotAllowed
from tests.support.cluster import is_alive, until_file, wait_until

AWKWARD_NAMES = [
    "two words",
    "it's",
    'say "hi"',
    "line\nbreak",
    "$(touch injected)",
    "`touch injected`; *",
    "back\\slash",
    "{}",
    "%PATH%",
    "naïve",
    os.fsdecode(b"latin\xe9\xff"),
]


def latest(cluster):
    return json.loads(cluster.packhorse("jobs", "--limit", 1, "--json").stdout)[0]


def test_the_command_gets_the_callers_folder_environment_and_words(shared):
    value = os.fsdecode(b'a=b; $(date) "x"\n\xff')
    script = 'printf "%s|" "$PWD" "$VALUE" "$@"'
    done = shared.packhorse("run", "--", "sh", "-c", script, "sh", ">", "*", "", "%HOME%", "{}", env={"VALUE": value})
    assert (done.stdout, done.stderr) == (f"{shared.work}|{value}|>|*||%HOME%|{{}}|", "")


def test_a_sweep_fills_in_and_pads_its_indices(shared):
    said = shared.packhorse("run", "--sweep", "8-12:2", "--", "echo", "{}", "{:03}", "2*3", "{{}}").stdout
    assert sorted(said.splitlines()) == ["10 010 2*3 {}", "12 012 2*3 {}", "8 008 2*3 {}"]


def test_large_binary_output_arrives_complete_with_its_streams_apart(shared):
    output, errors = random.Random(1).randbytes(12_000_000), random.Random(2).randbytes(300_000)
    (shared.work / "output").write_bytes(output)
    (shared.work / "errors").write_bytes(errors)
    done = shared.packhorse("run", "--", "sh", "-c", "cat output; cat errors >&2")
    assert (os.fsencode(done.stdout) == output, os.fsencode(done.stderr) == errors) == (True, True)


def test_each_run_of_a_sweep_shows_all_of_its_output_once(shared):
    said = shared.packhorse("run", "--sweep", "1-120", "--", "seq", "-f", "{}:%g", "{}0").stdout
    expected = [f"{index}:{line}" for index in range(1, 121) for line in range(1, 10 * index + 1)]
    assert sorted(said.split()) == sorted(expected)


def test_output_shows_while_the_task_runs(shared):
    script = f"printf 'first: '; {until_file('go')}; echo second"
    with shared.started("packhorse", "run", "--", "sh", "-c", script) as command:
        try:
            assert command.stdout.read(7) == b"first: "
        finally:
            (shared.work / "go").touch()
        assert command.communicate(timeout=60) == (b"second\n", b"")


@pytest.mark.parametrize(
    "command",
    [
        ["cp", "{}", "{}.copy"],
        ["sh", "-c", "cp {} {}.copy"],
        ["sh", "-c", "cp \"{}\" '{}.copy'"],
        ["env", "sh", "-ec", 'printf %s "$(cat {})" > {}.copy'],
    ],
)
def test_file_names_stay_data_whatever_they_hold(shared, command):
    names = [*AWKWARD_NAMES, "-n"]
    for number, name in enumerate(names):
        (shared.work / name).write_text(str(number))
    shared.packhorse("run", "--each", "*", "--", *command)
    assert [(shared.work / f"{name}.copy").read_text() for name in names] == [str(n) for n in range(len(names))]
    assert len(os.listdir(shared.work)) == 2 * len(names)


def test_an_input_goes_last_when_the_command_has_no_placeholder(shared):
    said = shared.packhorse("run", "--each-line", "-", "--", "printf", "[%s]\n", stdin=b"a b\n\xff\n").stdout
    assert sorted(said.splitlines()) == ["[a b]", "[\udcff]"]


@pytest.mark.parametrize(
    ("encoding", "ending"),
    [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-16-be", "\n"),
        ("utf-32", "\n"),
        ("utf-8", "\r"),
    ],
)
def test_lines_are_read_in_any_unicode_encoding_and_line_ending(shared, encoding, ending):
    (shared.work / "list").write_bytes(ending.join(["alpha", "", "two words", "naïve"]).encode(encoding))
    said = shared.packhorse("run", "--each-line", "list", "--", "echo", "[{}]").stdout
    assert sorted(said.split("\n")) == ["", "[alpha]", "[naïve]", "[two words]"]


@pytest.mark.skipif(not shutil.which("localedef"), reason="It needs localedef.")
def test_bytes_reach_a_job_unchanged_from_a_client_whose_locale_is_latin_1(shared, tmp_path):
    if subprocess.run(["localedef", "-i", "POSIX", "-f", "ISO-8859-1", tmp_path / "latin"], check=False).returncode > 1:
        pytest.skip("It needs the sources of the locales.")
    value = b"caf\xe9 voil\xc3\xa0"
    latin = {"LOCPATH": str(tmp_path), "LC_ALL": "latin", "PYTHONUTF8": "0", "WORD": os.fsdecode(value)}
    assert (
        shared.run(sys.executable, "-c", "import sys; print(sys.getfilesystemencoding())", env=latin).stdout
        == "iso8859-1\n"
    )
    (shared.work / "latin-list").write_bytes(value + b"\n")
    command = "sh", "-c", 'printf "%s|" "$WORD" "$@" > latin-run', "sh", value, "{}"
    shared.packhorse("run", "--each-line", "latin-list", "--", *command, env=latin)
    assert (shared.work / "latin-run").read_bytes().split(b"|") == [value, value, value, b""]
    script = b"#!/bin/sh\nprintf '" + value + b"' > latin-batch\n"
    shared.packhorse("sbatch", "--wait", stdin=script, env=latin)
    assert (shared.work / "latin-batch").read_bytes() == value


def test_many_failures_are_counted_and_the_first_few_named(shared):
    said = shared.packhorse("run", "--sweep", "1-40", "--max-parallel", 1, "--", "false", status=1).stderr
    assert "indices 1-12: Exit code 1" in said
    assert "28 more failed in the same way.\n" in said
    assert "--failed` lists them all." in said


def test_a_failed_sweep_names_its_indices_and_retry_runs_only_those(shared):
    script = "echo {} >> ran; case {} in 3|4|5|9) [ -e mended ] || { echo no data >&2; exit 7; };; esac; echo did {}"
    done = shared.packhorse("run", "--sweep", "1-10", "--max-parallel", 1, "--", "sh", "-c", script, status=1)
    job_id = latest(shared)["id"]
    assert "4 of 10 sub-tasks failed" in done.stderr
    assert re.search(r"indices 3-5, 9: Exit code 7 on node\d\.\n +Last output of one: no data\n", done.stderr)
    assert f"packhorse retry {job_id}" in done.stderr
    (shared.work / "mended").touch()
    again = shared.packhorse("retry", job_id)
    assert (sorted(again.stdout.splitlines()), again.stderr) == (["did 3", "did 4", "did 5", "did 9"], "")
    assert sorted(map(int, shared.lines("ran"))) == sorted([*range(1, 11), 3, 4, 5, 9])
    assert "nothing of it is left" in shared.packhorse("retry", job_id, status=1).stderr


def test_failed_inputs_are_named_without_control_characters(shared):
    said = shared.packhorse("run", "--each-line", "-", "--", "false", stdin=b"a b\x1b[2J\xff\n", status=1).stderr
    assert "input 'a b\\x1b[2J\\xff': Exit code 1" in said


def test_a_missing_program_is_reported_with_its_node(shared):
    said = shared.packhorse("run", "--", "no-such-program", status=1).stderr
    assert re.search(r"On node\d: cannot run no-such-program: No such file or directory", said)


def test_cores_name_and_priority_reach_the_job(shared):
    options = "--cores", 2, "--name", "wide", "--priority", "highest"
    assert shared.packhorse("run", *options, "--", "printenv", "CCP_NUMCPUS").stdout == "2\n"
    spec = shared.info(latest(shared)["id"]).spec
    assert (spec.name, spec.priority) == ("wide", 4000)


def test_max_parallel_limits_the_runs_at_a_time(shared):
    script = f"echo {{}} >> started; {until_file('go')}"
    job_id = int(shared.packhorse("run", "--detach", "--sweep", "1-9", "--max-parallel", 2, "sh", "-c", script).stdout)
    wait_until(lambda: len(shared.lines("started")) >= 2)
    assert "still Running" in shared.packhorse("retry", job_id, status=1).stderr
    assert (len(shared.lines("started")), sum(shared.info(job_id).allocation.values())) == (2, 2)
    (shared.work / "go").touch()
    assert shared.wait(job_id).counts.finished == 9


@pytest.mark.parametrize(("retries", "status"), [(1, 1), (2, 0), (5, 0)])
def test_retries_rerun_a_bad_exit_until_it_works_or_they_are_used_up(shared, retries, status):
    script = "echo $CCP_RETRY_COUNT >> ran; [ $CCP_RETRY_COUNT = 2 ]"
    shared.packhorse("run", "--retries", retries, "--", "sh", "-c", script, status=status)
    assert shared.lines("ran") == ["0", "1", "2"][: retries + 1]


def test_timeout_fails_a_run_that_lasts_too_long(shared):
    said = shared.packhorse("run", "--timeout", "0.005m", "--", "sleep", 1000, status=1).stderr
    assert "its run time of 0.3 s was used up" in said


def test_output_dir_gets_two_files_for_each_run(shared):
    done = shared.packhorse("run", "--sweep", "9-10", "--output-dir", "a/b c", "sh", "-c", "echo o{}; echo e{} >&2")
    files = {path.name: path.read_text() for path in (shared.work / "a/b c").iterdir()}
    assert files == {"09.out": "o9\n", "09.err": "e9\n", "10.out": "o10\n", "10.err": "e10\n"}
    assert (done.stdout, done.stderr) == ("", "")


def test_ctrl_c_cancels_the_job_and_waits_for_its_processes(shared):
    with shared.started("packhorse", "run", "--", "sh", "-c", "echo $CCP_JOBID $$; exec sleep 1000") as command:
        job_id, pid = map(int, command.stdout.readline().split())
        command.send_signal(signal.SIGINT)
        assert f"Job {job_id} is Canceled" in command.communicate(timeout=60)[1].decode()
    assert (command.returncode, shared.info(job_id).state, is_alive(pid)) == (1, "Canceled", False)


def test_ctrl_c_spares_a_command_that_a_script_put_in_the_background(shared):
    script = f"echo one; {until_file('go')}; echo two; {until_file('end')}"
    with shared.started("packhorse", "run", "--", "sh", "-c", script, sigint=signal.SIG_IGN) as command:
        assert command.stdout.readline() == b"one\n"
        command.send_signal(signal.SIGINT)
        (shared.work / "go").touch()
        assert command.stdout.readline() == b"two\n"
        (shared.work / "end").touch()
        assert (command.communicate(timeout=60), command.returncode) == ((b"", b""), 0)


def test_a_hang_up_leaves_the_job_running(shared):
    script = f"echo $CCP_JOBID; {until_file('go')}; echo done"
    with shared.started("packhorse", "run", "--", "sh", "-c", script, start_new_session=True) as command:
        job_id = int(command.stdout.readline())
        os.killpg(command.pid, signal.SIGHUP)
        command.wait(60)
        (shared.work / "go").touch()
    shared.wait(job_id)
    assert shared.packhorse("logs", job_id).stdout == f"{job_id}\ndone\n"


@pytest.mark.parametrize("rest", ["sleep 1000", "while sleep 0.01; do echo more; done"])
def test_a_reader_that_goes_away_cancels_the_job(shared, rest):
    with shared.started("packhorse", "run", "--", "sh", "-c", f"echo $CCP_JOBID; {rest}") as command:
        job_id = int(command.stdout.readline())
        command.stdout.close()
        assert (command.stderr.read(), command.wait(60)) == (b"", 141)
    assert "Nothing read its output" in shared.wait(job_id, "Canceled").error_message


def test_run_fails_if_some_of_its_runs_were_canceled(shared):
    script = f"[ {{}} = 2 ] && echo $CCP_TASKCONTEXT > id && {until_file('go')}; true"
    with shared.started("packhorse", "run", "--sweep", "1-2", "--max-parallel", 1, "sh", "-c", script) as command:
        shared.task("cancel", wait_until(lambda: shared.lines("id"))[0])
        assert b"only 1 of its 2 runs" in command.communicate(timeout=60)[1]
    assert command.returncode == 1


def test_repeated_patterns_and_lists_are_all_used(shared):
    for name in ("a.csv", "b.txt"):
        (shared.work / name).write_text(f"in {name}\n")
    said = shared.packhorse("run", "--each", "*.csv", "--each", "*.txt", "--each", "./a*", "echo").stdout
    assert sorted(said.split()) == ["a.csv", "b.txt"]
    said = shared.packhorse("run", "--each-line", "a.csv", "--each-line", "-", "echo", stdin=b"piped").stdout
    assert sorted(said.splitlines()) == ["in a.csv", "piped"]


def test_an_empty_list_is_nothing_to_do(cluster):
    done = cluster.packhorse("run", "--each-line", "-", "--", "echo", stdin=b"\n")
    assert (done.stdout, "nothing to run" in done.stderr, cluster.home.exists()) == ("", True, False)


@pytest.mark.parametrize("command", [["printf", "%s|", "{.}", "{/}", "{//}", "{/.}", "{#}", "{{.}}"],
                                     ["sh", "-c", "printf '%s|' {.} \"{/}\" '{//}' {/.} {#} {{.}}"]])  # fmt: skip
def test_gnu_parallels_placeholders_are_filled_in(shared, command):
    lines = b"d.x/$(a b).tar.gz\n.rc\na/b/\n"
    said = shared.packhorse("run", "--each-line", "-", "--max-parallel", 1, "--", *command, stdin=lines).stdout
    runs = ["d.x/$(a b).tar|$(a b).tar.gz|d.x|$(a b).tar|1|", ".rc|.rc|.|.rc|2|", "a/b/|b|a|b|3|", ""]
    assert said.split("{{.}}|") == runs


def test_output_dir_never_overwrites_an_earlier_jobs_files(shared):
    shared.packhorse("run", "--sweep", "1-2", "--output-dir", "out", "echo", "first")
    for indices in ("2-3", "1-10"):
        said = shared.packhorse("run", "--sweep", indices, "--output-dir", "out", "echo", "second", status=1).stderr
        assert "is the output of an earlier job" in said
    shared.packhorse("run", "--sweep", "3-4", "--cores", 99, "--output-dir", "out", "true", status=1)
    with pytest.raises(NotAllowed), output_dir.reserved(shared.work / "out", TaskSpec("true", sweep=Sweep(3, 4))):
        raise NotAllowed
    shared.packhorse("run", "--sweep", "3-4", "--output-dir", "out", "echo", "third")
    assert [shared.lines(f"out/{n}.out") for n in range(1, 5)] == [["first"], ["first"], ["third"], ["third"]]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--max-paralel", "2"], "--max-parallel"),
        (["--sweep", "1-2", "--each", "*"], "only one of"),
        (["--sweep", "a-b"], "--sweep"),
        (["--each", "*.csv"], "No file matches '*.csv'"),
        (["--each", "empty", "binary"], "Put it in quotes"),
        (["--each-line", "missing"], "No such file"),
        (["--sweep", "1-2", "--sweep", "3-4"], "only once"),
        (["--", "gzip", ":::", "a"], "--each 'GLOB'"),
        (["--each", "*", "--", "mv", "{}", "{1.}.dat"], "{1.} is GNU parallel's"),
        (["--each", "*", "--", "mv", "{}", "out/{1}"], "{1} is GNU parallel's"),
        (["--each-line", "binary"], "Line 2 of binary holds a NUL"),
        (["--timeout", "soon"], "'soon' is not a time"),
        (["--timeout", "0"], "above 0"),
        (["--cores", "0"], "--cores"),
        (["--priority", "urgent"], "--priority"),
    ],
)
def test_a_mistake_is_explained_and_starts_no_cluster(cluster, words, advice):
    (cluster.work / "empty").write_text("\n")
    (cluster.work / "binary").write_bytes(b"first\nsec\0ond\n")
    done = cluster.packhorse("run", *words, "--", "true", status=None)
    assert (done.returncode in (1, 2), advice in done.stderr, cluster.home.exists()) == (True, True, False), done


def test_tasks_get_the_callers_umask(shared):
    assert shared.packhorse("run", "--", "sh", "-c", "umask", umask=0o077).stdout == "0077\n"
    assert shared.packhorse("run", "--", "sh", "-c", "umask", umask=0o002).stdout == "0002\n"


def test_dev_stdout_as_a_stream_file_is_the_tasks_own(shared):
    shared.wait(job := shared.submit("/stdout:both", "/stderr:/dev/stdout", "echo out; echo error >&2"))
    assert (shared.lines("both"), shared.results(job)[0].output) == (["out", "error"], b"")


def test_terminal_codes_in_a_name_are_spelt_out(shared):
    shared.wait(job := shared.submit("/jobname:a\x1b[31mb", "true"))
    for shown in (shared.job("view", job), shared.packhorse("show", job)):
        assert "a\\x1b[31mb" in shown.stdout


def test_each_finds_a_file_once_however_many_links_lead_to_its_folder(shared):
    for name in ("data/run/a.csv", "data/.hidden/b.csv", "elsewhere/c.csv", "data/[d].csv"):
        (shared.work / name).parent.mkdir(parents=True, exist_ok=True)
        (shared.work / name).touch()
    for link, target in {"latest": "run", "run/up": "..", "run/here": ".", "more": "../elsewhere"}.items():
        (shared.work / "data" / link).symlink_to(target)
    said = shared.packhorse("run", "--each", "data/**/*.csv", "echo").stdout
    assert sorted(said.split()) == ["data/[d].csv", "data/more/c.csv", "data/run/a.csv"]
    assert shared.packhorse("run", "--each", "**/a.*", "echo").stdout == "data/run/a.csv\n"


def test_each_refuses_a_folder_that_it_cannot_read_before_anything_runs(shared, tmp_path):
    for name in ("open", "closed"):
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "x").touch()
    (tmp_path / "in/closed").chmod(0)
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
    for pattern in ("**/x", "*/x", "*/*"):
        done = shared.run(*as_user, "packhorse", "run", "--each", f"{tmp_path}/in/{pattern}", "echo", status=1)
        assert (done.stdout, "in/closed: Permission denied" in done.stderr) == ("", True)
    (tmp_path / "in/closed").chmod(0o700)


def test_run_loads_none_of_the_other_commands(shared):
    loaded = shared.run(sys.executable, "-v", "-m", "packhorse", "run", "--help").stderr
    assert "'packhorse.cli.jobs.run'" in loaded
    assert not re.findall(r"import '(ssl|packhorse\.daemons|packhorse\.cli\.cluster)'", loaded)


def test_names_that_end_in_nul_are_not_taken_for_utf_16(shared):
    assert "NUL" in shared.packhorse("run", "--each-line", "-", "echo", stdin=b".\0./a\0", status=1).stderr


def test_a_closed_or_full_stream_gives_no_more_than_its_error(shared):
    assert shared.run("sh", "-c", "packhorse run echo 1 >&- && packhorse run echo 2 2>&-").stdout == "2\n"
    full = shared.run("sh", "-c", "packhorse run echo 1 >/dev/full", status=1)
    assert full.stderr == "Error: [Errno 28] No space left on device\n"
