"""How words become flags, ids and a command. No cluster is involved."""

import shlex
from datetime import UTC, datetime, timedelta

import pytest

from packhorse import Bounds, InvalidRequest, JobSpec, Resources, Sweep, TaskSpec, Unit
from packhorse.hpcpack import cluscfg, hpccred, ids, job, jobtemplate, node, task, tool
from packhorse.hpcpack.specs import given, task_spec
from packhorse.hpcpack.syntax import parse

TOOLS = {
    "job": job.SUBCOMMANDS,
    "task": task.SUBCOMMANDS,
    "cluscfg": cluscfg.SUBCOMMANDS,
    "node": node.SUBCOMMANDS,
    "jobtemplate": jobtemplate.SUBCOMMANDS,
    "hpccred": hpccred.SUBCOMMANDS,
}


def parsed(line):
    name, verb, *words = shlex.split(line)
    subcommand = TOOLS[name][verb]
    return parse(words, subcommand, {**subcommand.flags, **tool.COMMON_FLAGS})


def submitted_task(line):
    return task_spec(parsed(f"job submit {line}"), shares_flags_with_job=True)


def added_task(line):
    return task_spec(parsed(f"job add 7 {line}"), shares_flags_with_job=False)


def error_of(function, *arguments):
    with pytest.raises(InvalidRequest) as caught:
        function(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("/runtime:45", "runtime", 45 * 60),
        ("/runtime:10:30", "runtime", 37_800),
        ("/runtime:2:25:61", "runtime", ((2 * 24 + 25) * 60 + 61) * 60),
        ("/runtime:INFINITE", "runtime", None),
        ("/numcores:3", "resources", Resources(3, 3)),
        ("/numcores:12-*", "resources", Resources(12, None)),
        ("/numcores:*-*", "resources", Resources()),
        ("/numcores:auto-4", "resources", Resources(None, 4)),
        ("/numprocessors:2-5", "resources", Resources(2, 5)),
        ("/numsockets:3-3", "resources", Resources(3, 3, Unit.SOCKET)),
        ("/NumNodes:2", "resources", Resources(2, 2, Unit.NODE)),
        ("/corespernode:8", "cores_per_node", Bounds(8)),
        ("/memorypernode:512-2048", "memory_per_node", Bounds(512, 2048)),
        ("/priority:3", "priority", 3),
        ("/priority:highest", "priority", 4000),
        ("/priority:BelowNormal+25", "priority", 1025),
        ("/priority:AboveNormal-1", "priority", 2999),
        ("/exclusive", "exclusive", True),
        ("/exclusive:TRUE", "exclusive", True),
        ("/exclusive /exclusive:false", "exclusive", False),
        ("/askednodes:a,b,", "requested_nodes", ("a", "b")),
        ("/parentjobids:8,9", "parent_jobs", (8, 9)),
        ("/orderby:-Memory,cores", "order_by", ("-memory", "cores")),
        ("/license:cfd:2,mesh:*", "licenses", ("cfd:2", "mesh:*")),
        ("'/validexitcodes:0, 9..4,MIN..-2'", "valid_exit_codes", "0, 9..4,MIN..-2"),
        ("/validexitcodes:", "valid_exit_codes", ""),
        ("/holduntil:", "hold_until", None),
        ("/holduntil:2040-01-02T03:04:05Z", "hold_until", datetime(2040, 1, 2, 3, 4, 5, tzinfo=UTC)),
        ("'/holduntil:1/31/2040 3:04 PM'", "hold_until", datetime(2040, 1, 31, 15, 4).astimezone()),
        ("'/jobenv:PORT=h_9;KEY=27000@keys'", "env", {"PORT": "h_9", "KEY": "27000@keys"}),
        ("/jobenv:A=1 /jobenv:B=c=d /jobenv:E=", "env", {"A": "1", "B": "c=d", "E": None}),
        ("'/customproperties:Team=a;team=b;x=y'", "custom_properties", {"Team": "b", "x": "y"}),
        ("/jobname:a:b", "name", "a:b"),
        ("-jobname:dashed", "name", "dashed"),
        ("\u2013jobname:pasted", "name", "pasted"),
        ("/jobname:\u201cfrom a page\u201d", "name", "from a page"),
        ("'/jobname:\u201cfrom a page\u201d'", "name", "from a page"),
    ],
)
def test_a_job_flag_sets_its_property(flags, field, value):
    assert given(JobSpec, parsed(f"job new {flags}")) == {field: value}


def test_a_hold_in_minutes_counts_from_now():
    before = datetime.now(UTC)
    moment = parsed("job new /holduntil:90").values["holduntil"]
    assert before <= moment - timedelta(minutes=90) <= datetime.now(UTC)


@pytest.mark.parametrize(
    "flag",
    """runtime:1:2:3:4 runtime:-1 runtime:1.5 runtime:2147483648 numcores:0 numcores:4-2 numcores:two numcores:
    priority:4001 priority:Lowest-1 priority:Urgent exclusive:maybe parametric:1-9:0 parametric:a-b type:Mpi env:A
    env:=1 validexitcodes:1,,2 validexitcodes:.. validexitcodes:max validexitcodes:4294967296 holduntil:soon
    holduntil:1/2/2040 license:cfd license:cfd:0 license:a:1,A:2 orderby:disk orderby:cores,-cores parentjobids:x
    progress:half customproperties:a-b=1""".split(),  # noqa: SIM905
)
def test_a_bad_value_is_refused_with_the_flag_and_the_form_it_expects(flag):
    name, _, value = flag.partition(":")
    error = error_of(parsed, f"job submit /{flag} true")
    assert error.startswith(f"/{name} cannot be {value!r}")
    assert " Expected " in error


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("job submit /numcore:2 true", "Unknown option /numcore. Did you mean /numcores?"),
        ("job submit --work-dir:x true", "Did you mean /workdir?"),
        ("job submit /numcores=2 true", "Did you mean /numcores:2?"),
        ("job submit /numcores 2 true", "/numcores needs a value, as in /numcores:<min[-max]>."),
        ("job submit /numcores:1 /numnodes:1 true", "Use only one of /numcores and /numnodes."),
        ("job submit \u2013 numcores:2 true", "'\u2013' is not an option."),
        ("job submit /jobname:\u201cnever closed true", "is not closed"),
        ("job view 7 /detaild", "Did you mean /detailed?"),
        ("job view", "Missing JOB."),
        ("job view 7 8", "Unexpected argument '8'."),
        ("job new true", "Unexpected argument 'true'."),
        ("task view 7.1 /peek", "Did you mean /peekoutput?"),
        ("job list /state:Runing", "Expected All, or some of"),
        ("job new /numgpus:1 /numcores:2", "Use only one of /numgpus and /numcores."),
        ("job new /nodegroupop:Both", "Expected Intersect|Union|Uniform"),
        ("cluscfg setcreds /softcard:ab12", "this version of Packhorse has no smart cards"),
        ("node view", "Missing NODE."),
        ("node online a b", "Unexpected argument 'b'."),
        ("node view a /lastrows:0", "Expected a number from 1 to 1000"),
        ("node view a /when:5", "Expected YYYY-MM-DD HH:MM[:SS]"),
        ("node listcores /state:busy", "Expected All, or some of"),
        ("cluscfg setenvs", "Missing NAME=VALUE"),
    ],
)
def test_a_slip_is_explained(line, error):
    assert error in error_of(parsed, line)


@pytest.mark.parametrize(
    ("line", "values", "operands", "command"),
    [
        ("job view /scheduler:203.0.113.5 7", {"scheduler": "203.0.113.5"}, ["7"], []),
        ("job view 7 /SCHEDULER:https://head.test", {"scheduler": "https://head.test"}, ["7"], []),
        ("job view /scheduler: 7", {"scheduler": ""}, ["7"], []),
        ("job view 7 /scheduler: localhost", {"scheduler": "localhost"}, ["7"], []),
        ("cluscfg setenvs A=1 /scheduler: B=2", {"scheduler": ""}, ["A=1", "B=2"], []),
        ("job modify 7 /jobenv: A=1", {"jobenv": {"A": "1"}}, ["7"], []),
        ("job modify 7 /validexitcodes: 0,2", {"validexitcodes": "0,2"}, ["7"], []),
        ("job cancel 7 /message: 'bad mesh' /force", {"message": "bad mesh", "force": True}, ["7"], []),
        ("job cancel /message: 7", {"message": ""}, ["7"], []),
        ("job add /exclusive 7 count x", {"exclusive": True}, ["7"], ["count", "x"]),
        ("job add 7 /name: count", {"name": ""}, ["7"], ["count"]),
        ("job add 7 /env: A=1 count", {"env": {"A": "1"}}, ["7"], ["count"]),
        ("job submit launch /name:n -n 8 /?", {}, [], ["launch", "/name:n", "-n", "8", "/?"]),
        ("job submit /srv/bin/fit -i /srv/in", {}, [], ["/srv/bin/fit", "-i", "/srv/in"]),
        ("job submit -name:n fit -v", {"name": "n"}, [], ["fit", "-v"]),
        ("job submit -- /fit -v", {}, [], ["/fit", "-v"]),
    ],
)
def test_flags_ids_and_the_command_are_told_apart(line, values, operands, command):
    arguments = parsed(line)
    assert (arguments.values, arguments.operands, arguments.command) == (values, operands, command)


def test_one_step_submit_gives_shared_flags_to_both_the_job_and_the_task():
    line = "/numcores:2-4 /runtime:5 /exclusive /jobname:outer /name:inner fit"
    both = {"resources": Resources(2, 4), "runtime": 300, "exclusive": True}
    assert given(JobSpec, parsed(f"job submit {line}")) == both | {"name": "outer"}
    spec = submitted_task(line)
    assert spec == TaskSpec("fit", name="inner", syntax=spec.syntax, **both)


def test_only_a_job_can_have_its_resources_calculated():
    assert submitted_task("/numcores:*-8 fit").unit_range == (1, 8)
    assert "Only a job's can be *" in error_of(added_task, "/numcores:2-* fit")


def test_a_sweep_range_needs_a_type_that_can_sweep():
    assert added_task("/type:parametricsweep /parametric:2-40:3 fit").sweep == Sweep(2, 40, 3)
    assert "/type:Basic" in error_of(added_task, "/type:Basic /parametric:1-2 fit")


def test_a_task_needs_a_command():
    assert "Missing the task's command" in error_of(added_task, "/name:idle")


@pytest.mark.parametrize("folder", ["/abs", r"\\nas\lab", r"E:\runs", "%HOME%/x", "~/x"])
def test_only_a_relative_working_directory_is_taken_from_the_current_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert added_task(f"'/workdir:{folder}' fit").workdir == folder
    assert added_task("/workdir:./sub fit").workdir == str(tmp_path.resolve() / "sub")


@pytest.mark.parametrize("text", ["", "0", "00", "-1", "x", "1.2", "1..", "\u0663", "9" * 30])
def test_a_bad_job_id_is_refused(text):
    assert "is not a job id" in error_of(ids.job_id, text)


@pytest.mark.parametrize("text", ["7", "7.0", "7.1.0", "7.1.2.3", "7..1", ".1"])
def test_a_bad_task_id_is_refused(text):
    assert "is not a task id" in error_of(ids.task_id, text)


@pytest.mark.parametrize("name", TOOLS)
@pytest.mark.parametrize("word", ["/?", "/HELP", "--help"])
def test_help_lists_every_subcommand_and_every_flag(name, word, capsys):
    tool.run(name, TOOLS[name], [word])
    overview = capsys.readouterr().out
    for verb, subcommand in TOOLS[name].items():
        assert f"\n  {verb} " in overview
        tool.run(name, TOOLS[name], [verb.upper(), word])
        text = capsys.readouterr().out
        assert text.startswith(f"Usage: {name} {verb} ")
        assert all(f"\n  /{flag}" in text for flag in (*subcommand.flags, "scheduler"))


def test_a_mistyped_subcommand_suggests_the_right_one():
    assert error_of(tool.run, "job", TOOLS["job"], ["sumbit"]) == "Unknown subcommand 'sumbit'. Did you mean submit?"
