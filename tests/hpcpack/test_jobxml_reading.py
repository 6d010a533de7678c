"""What job and task files mean, in each generation's spelling."""

from datetime import UTC, datetime

import pytest

from packhorse.hpcpack.xml import jobxml, tree
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.checks import checked_task
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import GroupOperator, Syntax, TaskType, Unit
from packhorse.model.spec.values import Bounds, Resources, Sweep
from tests.support import corpus


def job(attributes="", *tasks, more=""):
    listed = "".join(f'\n<Task CommandLine="x" {task}/>' for task in tasks)
    return jobxml.read_job(f"<Job {attributes}>{more}<Tasks>{listed}</Tasks></Job>")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", None])
@pytest.mark.parametrize("declared", ["", "utf-8", "utf-16"])
def test_the_bytes_decide_the_encoding_whatever_is_declared(encoding, declared):
    text = "\r\n " + f'<?xml version="1.0" encoding="{declared}"?>' * bool(declared) + '<Job Name="Größe 表"/>'
    assert jobxml.read_job(text.encode(encoding) if encoding else text).spec.name == "Größe 表"


def test_a_code_page_must_be_declared():
    body = '\n<Job Name="€"/>'.encode("cp1252")
    assert jobxml.read_job(b'<?xml version="1.0" encoding="Windows-1252"?>' + body).spec.name == "€"
    with pytest.raises(InvalidRequest, match=r"Line 2: .* Save the file as UTF-8"):
        jobxml.read_job(body)


def test_any_namespace_will_do():
    document = '<h:Job xmlns:h="urn:any"><h:Tasks><Task xmlns="urn:other" CommandLine="x"/></h:Tasks></h:Job>'
    assert jobxml.read_job(document) == job("", "")


@pytest.mark.parametrize(
    ("attributes", "fields"),
    [
        ('Id="3" State="Finished" Progress="100" Owner="root" SubmitTime="17/07/2012 1:07:06 AM" OrderBy=""', {}),
        ('NAME="a" isexclusive="TRUE" SingleNode="0"', {"name": "a", "exclusive": True, "single_node": False}),
        ('Priority="Normal"', {"priority": 2000}),
        ('Priority="Highest" ExpandedPriority="200"', {"priority": 200}),
        ('ExpandedPriority="200" Priority="highest-1"', {"priority": 3999}),
        ('RuntimeSeconds="5" Runtime="1:30"', {"runtime": 5400}),
        ('Runtime="Infinite" RuntimeSeconds="5"', {"runtime": 5}),
        ('MinCores="9" MaxCores="1" AutoCalculateMax="true"', {"resources": Resources(9, None)}),
        ('MinCores="9" AutoCalculateMax="false"', {"resources": Resources(9, 9)}),
        ('MinCores="9" MaxCores="x" AutoCalculateMin="true" AutoCalculateMax="true"', {}),
        ('UnitType="2" MinCores="8" MinNodes="2" MaxNodes="3"', {"resources": Resources(2, 3, Unit.NODE)}),
        ('UnitType="Gpu" MinGpus="2"', {"resources": Resources(2, None, Unit.GPU)}),
        ('UnitType="Socket"', {"resources": Resources(unit=Unit.SOCKET)}),
        ('MinimumNumberOfProcessors="2" MaximumNumberOfProcessors="4"', {"resources": Resources(2, 4)}),
        ('NodeGroups="a, b" NodeGroupOp="1"', {"node_groups": ("a", "b"), "node_group_op": GroupOperator.UNIFORM}),
        ('MinMemory="512" OrderBy="-Memory,Cores"', {"memory_per_node": Bounds(512), "order_by": ("-memory", "cores")}),
        ('HoldUntil="7/16/2031 6:32:42 PM"', {"hold_until": datetime(2031, 7, 16, 18, 32, 42, tzinfo=UTC)}),
        ('HoldUntil="1/1/0001 12:00:00 AM"', {}),
    ],
)
def test_job_attributes(attributes, fields):
    assert job(attributes) == jobxml.JobFile(JobSpec(**fields), [], frozenset(fields), [])


@pytest.mark.parametrize(
    ("attributes", "fields"),
    [
        ('MinCores="1" MaxCores="1" StartValue="0" EndValue="0" IncrementValue="1" UnitType="Node"', {}),
        ('MaxCores="4"', {"resources": Resources(1, 4)}),
        ('MinimumNumberOfProcessors="4"', {"resources": Resources(4, 4)}),
        ('IsParametric="true" StartValue="0" EndValue="8"', {"type": TaskType.SWEEP, "sweep": Sweep(0, 8)}),
        ('Type="Basic" IsParametric="true"', {}),
        ('Type="NodePrep" MinCores="2" IsRerunnable="false" IsExclusive="true"', {"type": TaskType.NODE_PREP}),
        ('Stdout="o" Depend="a,b c" Runtime="2"', {"stdout": "o", "depends_on": ("a", "b c"), "runtime": 120}),
    ],
)
def test_task_attributes(attributes, fields):
    file = job("", attributes)
    assert (file.tasks, file.notes) == ([TaskSpec("x", syntax=Syntax.HPC_PACK, **fields)], [])


def test_a_task_file_counts_in_its_job_s_unit_or_else_in_its_own():
    document = '<Task UnitType="Node" MinNodes="2" MaxNodes="2" MinCores="8" MaxCores="8"/>'
    assert jobxml.read_task(document).spec.resources == Resources(2, 2, Unit.NODE)
    assert jobxml.read_task(document, Unit.CORE).spec.resources == Resources(8, 8)


def test_a_second_task_or_job_that_is_not_read_gets_a_note():
    tasks = jobxml.read_task('<Job><Tasks><Task CommandLine="a"/><Task CommandLine="b"/></Tasks></Job>')
    assert (tasks.spec.command, tasks.notes) == ("a", ["Only the first of the file's 2 Task elements was read."])
    jobs = jobxml.read_job('<Jobs><Job Name="a"/><Job Name="b"/></Jobs>')
    assert (jobs.spec.name, jobs.notes) == ("a", ["Only the first of the file's 2 Job elements was read."])


def test_pairs_are_trimmed_and_an_empty_one_is_dropped():
    pairs = [(" A ", "1"), ("B", ""), ("A", "\n x;y=z ")]
    items = "".join(f"<Variable><Name>{name}</Name><Value>{value}</Value></Variable>" for name, value in pairs)
    spec = job(more="".join(f"<{tag}>{items}</{tag}>" for tag in ("EnvironmentVariables", "CustomProperties"))).spec
    assert spec.env == spec.custom_properties == {"A": "x;y=z"}


def test_groups_become_dependencies_even_where_names_do_not_tell_them_apart():
    links = [(5, 2), (2, 9), (9, 1), ("x", 5)]  # Group 9 has no task.
    groups = "".join(f'<Parent GroupId="{parent}"><Child GroupId="{child}"/></Parent>' for parent, child in links)
    tasks = ['GroupId="1" Name="t"', 'GroupId="2" Name="t"', 'GroupId="5"', 'GroupId="2" Type="NodePrep"']
    file = job("", *tasks, 'DependsOn="t"', more=f"<Dependencies>{groups}</Dependencies>")
    assert [(task.name, task.depends_on) for task in file.tasks] == [
        ("t", ("t (group 2)",)),
        ("t (group 2)", ("(group 5)",)),
        ("(group 5)", ()),
        ("", ()),
        ("", ("t", "t (group 2)")),
    ]


def test_requests_without_effect_are_noted_once():
    task = 'RequestedNodeGroup="big" MinNodes="2" EndValue="9"'
    assert [note.split(" ha")[0] for note in job('Prority="1" JobType="Admin"', task, task, more="<Task/>").notes] == [
        "Prority",
        "JobType",
        "The element Task",
        "RequestedNodeGroup",
        "MinNodes",
        "StartValue and EndValue",
    ]
    assert job('Prority="1"').notes == ["Prority has no effect on a job. Did you mean Priority?"]


@pytest.mark.parametrize(
    ("document", "error"),
    [
        ('\n\n<Job><Tasks>\n<Task mincores="two"/></Tasks></Job>', "Line 4: mincores cannot be 'two'"),
        ('<Job IsExclusive=""/>', "Line 1: IsExclusive cannot be ''"),
        ('<Job RuntimeSeconds="-1"/>', "Line 1: RuntimeSeconds has an invalid value"),
        ('<Job Umask="9"/>', "Line 1: Umask cannot be '9'. Expected an octal number from 000 to 777."),
        ('<Job Umask="1022"/>', "Line 1: Umask cannot be '1022'. Expected an octal number"),
        ('<Job HoldUntil="1/2/2031"/>', "HoldUntil .* either way round"),
        ('<Job><Tasks><Task Type="ParametricSweep"/></Tasks></Job>', "needs an EndValue"),
        ('<Job>\n<Tasks><Task CommandLine="a & b"/></Tasks></Job>', "Line 2, column 30: .* write & as &amp;"),
        ('<!DOCTYPE Job [<!ENTITY a "b">]><Job Name="&a;"/>', "Line 1: a DOCTYPE is not allowed"),
        ("<JobTemplate/>", "there is no Job element"),
        ("", "this is not XML"),
        pytest.param("<Job>" * 10_000, "nested 32 deep", id="deep"),
    ],
)
def test_an_error_says_where(document, error):
    with pytest.raises(InvalidRequest, match=error):
        jobxml.read_job(document)


def test_an_endless_file_is_refused():
    with pytest.raises(InvalidRequest, match="at most 64 MiB"):
        jobxml.read_job(tree.read_file("/dev/zero"))


def test_a_whole_export_imports_with_its_meaning():
    file = jobxml.read_job((corpus.SAMPLES / "exported-job.xml").read_bytes())
    assert (file.notes, list(map(checked_task, file.tasks))) == ([], file.tasks)
    assert (file.spec.name, file.spec.priority, file.spec.runtime) == ("Wing loads", 3000, 7200)
    assert (file.spec.resources, file.spec.progress) == (Resources(2, None), None)
    assert (file.spec.licenses, file.spec.env) == (("solver:2",), {"WING": "left outer"})
    report, mesh, solve = file.tasks
    assert [task.depends_on for task in (mesh, solve, report)] == [(), ("mesh",), ("solve",)]
    assert (mesh.command, solve.sweep, solve.resources) == ("mesh %WING% > mesh.log", Sweep(1, 12), Resources(2, 4))


def test_real_files_import_with_their_meaning():
    folder = corpus.folder("jobxml")
    files = {path.stem.removeprefix("job-"): jobxml.read_job(path.read_bytes()) for path in folder.glob("job-*.xml")}
    assert all(file.tasks and list(map(checked_task, file.tasks)) == file.tasks for file in files.values())
    expected = {
        "doc-2003-extended-terms": {"exclusive": True, "custom_properties": {"JobTerm1": "1000"}},
        "doc-rest-body": {"resources": None},
        "export-finished-1-core": {"name": "1Core", "progress": None},
        "export-min-above-max": {"resources": Resources(9, None)},
        "filter-minimal": {"resources": Resources(1, 1)},
        "filter-one-license": {"resources": Resources(2, 32, Unit.NODE)},
        "filter-two-licenses": {"licenses": ("fs_multicore:6", "fs_fracturereservoir:6")},
        "filter-running-sweep-one-line": {"priority": 200, "resources": Resources(2, 4)},
        "generated-ipyparallel-2008": {"priority": 4000, "resources": None},
        "generated-winhpcjs": {"runtime": 10860, "env": {"OMP_NUM_THREADS": "1", "CASE_NAME": "case 1"}},
    }
    for name, fields in expected.items():
        assert {field: getattr(files[name].spec, field) for field in fields} == fields
    sweep, first, last, second = files["export-group-dependencies"].tasks
    assert [task.depends_on for task in (first, second, sweep, last)] == [
        (),
        (first.name,),
        (second.name,),
        (sweep.name,),
    ]
    assert (sweep.sweep, sweep.resources) == (Sweep(1, 4), Resources(1, 2))
    assert jobxml.read_task((folder / "task-doc-no-command.xml").read_bytes()).spec.command == ""
