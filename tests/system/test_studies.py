"""A grid or a table in, and a table of results out."""

import csv
import io
import json
import os
import signal
import sys
from pathlib import Path

import pytest

import packhorse
from packhorse import InvalidRequest, TaskSpec
from packhorse.model.api.results import ResultRows, RowQuery
from tests.support.cluster import until_file, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/study"


def latest(cluster):
    return json.loads(cluster.packhorse("jobs", "--limit", 1, "--json").stdout)[0]["id"]


def test_a_study_from_its_parameters_to_a_retry_of_some(shared):
    (shared.work / "runs.csv").write_text("Trial\r\n\r\nrate;label\r\n1e-3;=1+1\r\n-0.10;a b\r\n", "utf-16")
    script = """echo {label} $PACKHORSE_PARAM_SEED
        echo '{"loss": '$((10 - {seed}))'e-9, "seconds": [1], "=x": true}' > "$PACKHORSE_RESULT"
        test {seed} = 1 || test -e mended"""
    words = "--table", "runs.csv", "--sweep", "seed=1-2", "--keep-order", "--tag", "--", "sh", "-c", script
    done = shared.packhorse("run", *words, status=1)
    assert done.stdout.splitlines() == [
        f"{tag} seed={seed}\t{label} {seed}"
        for tag, label in (("rate=1e-3 label==1+1", "=1+1"), ("rate=-0.10 label='a b'", "a b"))
        for seed in (1, 2)
    ]
    assert "rate=-0.10 label='a b' seed=2: Exit code 1" in done.stderr
    job = latest(shared)
    head, *rows = csv.reader(io.StringIO(shared.packhorse("results", job, "--csv", "--sort", "loss,rate").stdout))
    assert head[:5] + head[-3:] == ["rate", "label", "seed", "state", "exit_code", "loss", "result.seconds", "'=x"]
    assert [row[:4] + row[-3:] for row in rows[:2]] == [
        ["-0.10", "a b", "2", "Failed", "8e-09", "[1]", "true"],
        ["1e-3", "'=1+1", "2", "Failed", "8e-09", "[1]", "true"],
    ]
    assert shared.packhorse("logs", job, "--where", "rate=0.001", "--where", "seed>1").stdout == "=1+1 2\n"
    assert shared.packhorse("logs", job, "--where", "label='a b' seed=2-9").stdout == "a b 2\n"
    assert "Did you mean" in shared.packhorse("results", job, "--sort", "los", status=None).stderr
    (shared.work / "mended").touch()
    shared.packhorse("retry", job, "--where", "label=a b", status=1)
    failed = json.loads(shared.packhorse("results", job, "--json", "--where", "state=failed").stdout)
    assert [(row["rate"], row["seed"], row["result.seconds"]) for row in failed] == [("1e-3", 2, [1])]


def test_a_faulty_result_fails_its_run_and_no_other(api, shared):
    causes = {
        """echo '{"a": NaN}' > $F""": "",
        "true": "",
        """printf '{"a": 1}' | iconv -t utf-16 > $F""": "",
        "echo '{a: 1}' > $F": "is not valid JSON",
        "echo 1 > $F": "is not an object",
        ": > $F": "is empty",
        "head -c 20000 /dev/zero > $F": "larger than the limit of 16 KiB",
        "mkfifo $F": "not a plain file",
        "echo {} > real; ln -s $PWD/real $F": "not a plain file",
        "ln -s nowhere $F": "not a plain file",
        "mkdir -p $F/below": "not a plain file",
    }
    script = 'F=$PACKHORSE_RESULT; dirname "$F"; test ! -e "$F" && eval {how}'
    job = api.submit(TaskSpec(script, grid=packhorse.grid({"how": list(causes)})))
    job.wait()
    runs = list(job.results())
    for run, cause in zip(runs, causes.values(), strict=True):
        assert (run.end_cause, cause in run.error_message) == ("BadResult" if cause else None, True), run
    assert [run.result for run in runs[:4]] == [{"a": None}, None, {"a": 1}, None]
    assert os.listdir(runs[0].output.strip()) == []


def test_sorted_pages_stay_consistent_while_the_job_runs_on(api, shared):
    script = f"""echo '{{"x": {{n}}}}' > $PACKHORSE_RESULT; test {{n}} -lt 12 || {{ {until_file("onward")}; }}"""
    job = api.submit(TaskSpec(script, grid=packhorse.grid({"n": range(8, 13)})))
    wait_until(lambda: job.info().counts.finished == 4)

    def fetch(query):
        return api._client.transport.call("GET", f"/jobs/{job.id}/result-rows", ResultRows, query)

    first = fetch(RowQuery(sort=["-x"], size=3))
    (shared.work / "onward").touch()
    job.wait()
    second = fetch(first.next)
    assert [row.parameters["n"] for row in first.rows + second.rows] == [11, 10, 9, 8, 12]
    assert (first.total, second.next) == (5, None)
    assert [row["n"] for row in job.rows(sort="-x", limit=2)] == [12, 11]


def test_an_interrupted_run_is_not_skipped(shared):
    script = f"""rm -rf made/{{n}}; mkdir made/{{n}}; echo half > made/{{n}}/file; echo ran {{n}}
        trap 'exit 0' TERM; test {{n}} != 2 || {{ {until_file("resumed")}; }}; echo whole > made/{{n}}/file"""
    options = "--sweep", "n=0-3", "--max-parallel", 1, "--skip-existing", "made/{n}/file", "--keep-order"
    files = [shared.work / f"made/{n}/file" for n in range(4)]
    files[0].parent.mkdir(parents=True)
    files[0].write_text("whole\n")
    with shared.started("packhorse", "run", *options, "--", "sh", "-c", script) as first:
        wait_until(files[2].exists)
        first.send_signal(signal.SIGINT)
        first.wait(60)
    shared.packhorse("wait", latest(shared), status=1)
    (shared.work / "resumed").touch()
    listed = shared.packhorse("run", *options, "--dry-run", "--", "sh", "-c", "echo {n}").stdout
    assert shared.run("sh", "-c", listed).stdout == "2\n3\n"
    assert shared.packhorse("run", *options, "--", "sh", "-c", script).stdout == "ran 2\nran 3\n"
    assert [file.read_text() for file in files] == ["whole\n"] * 4
    assert sorted(os.listdir(shared.work / "made")) == ["0", "1", "2", "3"]


def test_output_comes_in_order_though_the_first_run_ends_last(shared):
    script = f"""if [ {{}} = 1 ]; then {until_file("last.20")}; fi; printf 'a\\nb{{}}'; touch last.{{}}"""
    printed = shared.packhorse("run", "--sweep", "1-20", "--keep-order", "--tag", "--", "sh", "-c", script).stdout
    assert printed == "".join(f"{n}\ta\n{n}\tb{n}\n" for n in range(1, 21))


def test_output_folders_are_named_by_parameters_and_never_overwritten(shared):
    (shared.work / "one.dat").touch()
    words = "run", "--each", "*.dat", "--sweep", "a=x,y", "--output-dir", "by/{a}", "--", "echo", "{a}", "{.}"
    shared.packhorse(*words)
    assert [(shared.work / f"by/{path}.out").read_text() for path in ("x/1", "y/2")] == ["x one\n", "y one\n"]
    (shared.work / "by/x/1.out").unlink()
    (shared.work / "by/x/1.err").unlink()
    assert "by/y/2.err is the output of an earlier job" in shared.packhorse(*words, status=None).stderr


def test_a_study_that_goes_on_with_more_values_keeps_the_output_of_its_finished_runs(shared):
    def run(letters, numbers, status=0):
        options = "--sweep", f"a={letters}", "--sweep", f"n={numbers}", "--skip-existing", "kept/{a}{n}"
        command = "sh", "-c", "echo {a}{n} | tee kept/{a}{n}"
        return shared.packhorse("run", *options, "--output-dir", "kept-logs", "--", *command, status=status)

    run("x,y", "1-2")
    assert "Choose another --output-dir" in run("x,y", "1-3", status=1).stderr  # x3 would take the number of y1.
    for letters in ("x,y", "x,y,z", "x"):
        run(letters, "1-2")
    run("x,w", "1-2", status=1)
    printed = [path.read_text().strip() for path in sorted(shared.work.glob("kept-logs/*.out"))]
    assert printed == ["x1", "x2", "y1", "y2", "z1", "z2"]


def test_a_job_waits_for_another_and_halts_after_its_failures(api, shared):
    parent = api.submit(TaskSpec(until_file("parent-may-end")))
    options = "--after", parent.id, "--sweep", "n=1-500", "--halt-after", 2, "--max-parallel", 1, "--detach"
    job = api.job(int(shared.packhorse("run", *options, "--", "sh", "-c", "sleep 0.2; false").stdout))
    assert job.info().pending.code == "Dependency"
    (shared.work / "parent-may-end").touch()
    assert job.wait().state == "Failed"
    assert [run.exit_code for run in job.results()].count(1) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--gpu-type", "a100"], "no effect without --gpus"),
        (["--output-dir", "unused", "--tag"], "would have no effect"),
        (["--workdir", "case/{n}"], "one folder for all runs"),
    ],
)
def test_an_option_that_would_not_do_what_it_says_is_refused(shared, options, cause):
    assert cause in shared.packhorse("run", "--sweep", "n=1-2", *options, "--", "true", status=2).stderr


def test_an_argument_in_braces_that_is_not_filled_is_pointed_out(shared):
    words = "{n:02}", "--mesh={mesh}", "{n:.2f}", "{print}", "{a,b}"
    done = shared.packhorse("run", "--sweep", "n=1", "--dry-run", "--", "echo", *words)
    assert done.stdout == "echo 01 '--mesh={mesh}' '{n:.2f}' '{print}' '{a,b}'\n"
    assert [line.split()[1] for line in done.stderr.splitlines()] == ["{mesh}", "{n:.2f}"]


def test_a_quoted_path_may_begin_at_the_home_folder(shared, tmp_path):
    (tmp_path / "1.done").touch()
    options = "--sweep", "n=1-2", "--skip-existing", "~/{n}.done", "--output-dir", "~/{n}"
    shared.packhorse("run", *options, "--", "echo", "{n}", env={"HOME": str(tmp_path)})
    assert [path.read_text() for path in tmp_path.glob("*/*.out")] == ["2\n"]


def test_waiting_for_a_job_that_has_failed_is_not_silent(api, shared):
    parent = api.submit(TaskSpec("false"))
    parent.wait()
    done = shared.packhorse("run", "--after", parent.id, "--detach", "--", "true")
    api.job(int(done.stdout)).cancel()
    assert f"Job {parent.id} is Failed, so this waits for a retry" in done.stderr


def test_a_frame_keeps_long_whole_numbers_beside_an_empty_cell(api):
    script = f"""test {{n}} = 2 || echo '{{"hash": {2**62 + 1}, "small": 1}}' > $PACKHORSE_RESULT"""
    job = api.submit(TaskSpec(script, grid=packhorse.grid({"n": [1, 2]})))
    job.wait()
    frame = job.to_pandas(sort="state,-n")
    assert (frame["hash"].tolist(), frame["small"].dtype) == ([None, 2**62 + 1], float)
    for wrong in ({"memory_mb": "2G"}, {"memory_mb": 1.5}, {"timeout": "2h"}):
        with pytest.raises(InvalidRequest, match="whole megabytes"):
            job.retry(**wrong)


def test_python_refuses_what_is_no_grid(api):
    with pytest.raises(InvalidRequest, match="Make a task's grid"):
        api.submit(TaskSpec("true", grid={"a": [1]}))
    with pytest.raises(InvalidRequest, match="Value 2 of a is missing"):
        packhorse.grid({"a": [1, float("nan")]})


NOTEBOOK = """
import pandas, packhorse
runs = pandas.DataFrame({"rate": [0.5, 1e-5], "layers": [2, 3], "id": ["007", "<b>"]})
report = '''echo '{"double": '$((2 * {layers} * {seed}))'}' > $PACKHORSE_RESULT'''
job = packhorse.Cluster().submit(packhorse.TaskSpec(report, grid=packhorse.grid(runs, {"seed": range(1, 3)})))
job.wait(progress=True)
print(job.to_pandas(sort="-double")[["rate", "layers", "id", "seed", "double"]].head(3).values.tolist())
job
"""


def test_a_notebook_shows_progress_and_the_job_as_a_table(shared, tmp_path):
    from jupyter_client.manager import KernelManager

    manager, messages = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "c")), []
    manager.start_kernel(env=shared.env | {"IPYTHONDIR": str(tmp_path)}, cwd=shared.work)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(
            NOTEBOOK, timeout=120, output_hook=lambda each: messages.append(each["content"])
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    out, err = ("".join(each["text"] for each in messages if each.get("name") == name) for name in ("stdout", "stderr"))
    assert out == "[[1e-05, 3, '<b>', 2, 12], [0.5, 2, '007', 2, 8], [1e-05, 3, '<b>', 1, 6]]\n"
    assert f"[{'#' * 24}] 4/4 Finished" in err.rpartition("\r")[2]
    (page,) = (each["data"]["text/html"] for each in messages if "data" in each)
    assert (page.count("<tr>"), page.count("<td>&lt;b&gt;</td>"), "<th>double</th>" in page) == (5, 2, True)


def test_the_example_study_finds_the_best_settings(shared):
    sweeps = "--sweep", "cost=0.1,10", "--sweep", "gamma=1e-3,1e-2"
    shared.packhorse(
        "run", *sweeps, "--", sys.executable, EXAMPLE / "train.py", "--cost", "{cost}", "--gamma", "{gamma}"
    )
    job = latest(shared)
    (best,) = json.loads(shared.packhorse("results", job, "--sort", "-accuracy", "--limit", 1, "--json").stdout)
    assert (best["cost"], best["gamma"], round(best["accuracy"], 1)) == ("10", "1e-3", 1.0)
    shared.run(sys.executable, EXAMPLE / "plot.py", job, env={"MPLCONFIGDIR": str(shared.work), "MPLBACKEND": "agg"})
    assert (shared.work / "accuracy.png").read_bytes().startswith(b"\x89PNG")
