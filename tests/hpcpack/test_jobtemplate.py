"""The `jobtemplate` command, and jobs that use what it stores."""

import subprocess
from functools import partial

import pytest

from packhorse import JobSpec, TaskSpec

NIGHT = """<JobTemplate Name="Night shift" Description="After hours">
  <TemplateItem PropertyName="ExpandedPriority" Default="1000" MinVal="0" MaxVal="2000" />
  <TemplateItem PropertyName="ServiceName" Default="" />
</JobTemplate>"""


@pytest.fixture
def jobtemplate(shared):
    return partial(shared.packhorse, "jobtemplate")


def test_a_template_is_imported_shown_exported_and_deleted(shared, jobtemplate):
    (shared.work / "night.xml").write_text(NIGHT)
    assert "ServiceName is stored, but has no effect" in jobtemplate("add", shared.work / "night.xml").stderr
    assert "/force" in jobtemplate("add", "night.xml", status=1).stderr
    assert [line.split()[1] for line in jobtemplate("list").stdout.splitlines()[2:4]] == ["Default", "Night"]
    jobtemplate("deny", "night shift", "everyone", "delete")
    jobtemplate("export", "night shift", "/file:saved.xml")
    jobtemplate("add", "saved.xml", "/force")
    assert jobtemplate("export", "Night shift").stdout.strip() == (shared.work / "saved.xml").read_text()
    shown = jobtemplate("view", "Night shift", "/detailed").stdout
    assert "Default=1000; MinVal=0; MaxVal=2000" in shown and "Deny Delete to Everyone" in shown
    jobtemplate("delete", "Night shift")
    assert "There is no job template" in jobtemplate("view", "Night shift", status=1).stderr


def test_a_default_gives_way_to_a_flag_a_job_file_and_the_python_api(shared, jobtemplate):
    (shared.work / "night.xml").write_text(NIGHT)
    (shared.work / "job.xml").write_text('<Job JobTemplate="Late" Priority="Normal"/>')
    jobtemplate("add", "night.xml", "/name:Late", "/force")
    plain = shared.submit("/jobtemplate:late", "echo $CCP_JOBTEMPLATE")
    jobs = [plain, shared.submit("/jobtemplate:late", "/priority:Normal", "true"), shared.new("/jobfile:job.xml")]
    with shared.api() as cluster:
        for stated in ([], ["priority"]):
            jobs.append(cluster.submit(TaskSpec("true"), job=JobSpec(template="Late"), stated=stated).id)
    assert [shared.info(job).spec.priority for job in jobs] == [1000, 2000, 2000, 1000, 2000]
    shared.wait(plain)
    assert shared.results(plain)[0].output == b"Late\n"
    assert shared.packhorse("run", "--template", "late", "printenv", "CCP_JOBTEMPLATE").stdout == "Late\n"
    refusal = shared.job("submit", "/jobtemplate:late", "/priority:Highest", "true", status=1).stderr
    assert "The job template Late allows ExpandedPriority from 0 to 2000, and the job has 4000." in refusal


def test_the_callers_ccp_jobtemplate_serves_a_new_job_that_names_no_template(shared, jobtemplate):
    (shared.work / "usual.xml").write_text('<JobTemplate Name="Usual"/>')
    jobtemplate("add", "usual.xml")

    def created(*words):
        return int(shared.job(*words, env={"CCP_JOBTEMPLATE": "usual"}).stdout.split()[-1].rstrip("."))

    parent, named = created("submit", "/workdir:.", "job new"), created("new", "/jobtemplate:Default")
    shared.job("modify", named, "/jobname:kept", env={"CCP_JOBTEMPLATE": "usual"})
    shared.wait(parent)
    child = int(shared.results(parent)[0].output.split()[-1])
    assert [shared.info(job).spec.template for job in (parent, named, child)] == ["Usual", "Default", "Default"]


def test_it_has_a_shim(shared, tmp_path):
    shared.packhorse("shims", tmp_path)
    listing = subprocess.run([tmp_path / "jobtemplate", "list"], env=shared.env, capture_output=True, check=True)
    assert b"Default" in listing.stdout


def test_a_filter_that_the_head_lacks_is_noted(shared, jobtemplate):
    item = '<TemplateItem PropertyName="ActivationFilters" Default="/bin/sh,/no/such" />'
    (shared.work / "lost.xml").write_text(f'<JobTemplate Name="Lost">{item}</JobTemplate>')
    for flags in ([], ["/force"]):
        said = jobtemplate("add", "lost.xml", *flags).stderr
        assert "/no/such is no executable file on the head" in said
        assert "/bin/sh" not in said
    jobtemplate("delete", "Lost")


def test_a_filter_that_removes_its_folder_does_not_hinder_the_next(shared, jobtemplate):
    (tidy := shared.work / "tidy").write_text('#!/bin/sh\ntest -s "$1" && rm -r "$TMPDIR"\n')
    tidy.chmod(0o755)
    item = f'<TemplateItem PropertyName="SubmissionFilters" Default="{tidy},/bin/true" />'
    (shared.work / "tidy.xml").write_text(f'<JobTemplate Name="Tidy">{item}</JobTemplate>')
    jobtemplate("add", "tidy.xml")
    shared.wait(shared.submit("/jobtemplate:Tidy", "true"))
    jobtemplate("delete", "Tidy")


def test_slurms_commands_name_a_template_as_their_qos(shared, jobtemplate):
    item = '<TemplateItem PropertyName="RuntimeSeconds" Default="200" MinVal="1" MaxVal="300"/>'
    (shared.work / "short.xml").write_text(f'<JobTemplate Name="Short">{item}</JobTemplate>')
    jobtemplate("add", "short.xml", "/force")
    job = int(shared.packhorse("sbatch", "--parsable", "--qos=short", "--begin=now+1hour", "--wrap=true").stdout)
    assert shared.packhorse("squeue", "-h", "-j", job, "-o", "%q %l").stdout == "Short 3:20\n"
    shared.job("cancel", job)
    for command in (["sbatch", "--wrap=true"], ["srun", "true"]):
        refusal = shared.packhorse(command[0], "-qshort", "-t0", command[1], status=1).stderr
        assert "The job template Short allows RuntimeSeconds" in refusal
