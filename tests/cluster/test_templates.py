"""Who may use and change a job template, with real accounts and groups."""

from contextlib import closing

import pytest

from packhorse import JobSpec, NotAllowed, TaskSpec
from packhorse.client import templates
from packhorse.client.calls import Client
from packhorse.client.discovery import find
from packhorse.model.api import JobChange, NewJob
from packhorse.model.templates.template import AccessChange, Item, Right, Template
from tests.support.cluster import wait_until
from tests.support.site import Site


class Lab:
    """Ann and Bob are in the group, and Eve is not."""

    def __init__(self, site):
        self.site, self.root, self.group = (
            site.start_head(TaskCancelGracePeriod=0),
            site.client(),
            site.add_group("lab"),
        )
        self.names = {name: site.add_user(name, [self.group] * (name != "eve")) for name in ("ann", "bob", "eve")}
        self.ann, self.bob, self.eve = (self.client(self.root.create_token(name)) for name in self.names.values())

    def client(self, token):
        return Client(find(self.site.address, token))

    def add(self, name, **items):
        templates.create_template(self.root, Template(name=name, items=items))

    def entitle(self, template, principal, **change):
        principal = self.names.get(principal, principal)
        templates.change_access(self.root, template, AccessChange(principal=principal, **change))


@pytest.fixture(scope="module")
def lab():
    with closing(Site()) as site:
        yield Lab(site)


def draft(client, template):
    return client.create_job(NewJob(spec=JobSpec(template=template), tasks=[TaskSpec("true")], submit=False)).job_id


def test_a_group_may_submit_and_a_denial_wins(lab):
    lab.add("Members")
    draft(lab.eve, "Members")
    lab.site.packhorse("jobtemplate", "remove", "Members", "Everyone")
    lab.site.packhorse("jobtemplate", "grant", "Members", f"LAB\\{lab.group}", "SubmitJob")
    lab.site.packhorse("jobtemplate", "deny", "Members", lab.names["bob"], "SubmitJob")
    assert draft(lab.ann, "members") and draft(lab.root, "Members")
    for outsider in (lab.bob, lab.eve):
        with pytest.raises(NotAllowed, match="lacks the right SubmitJob on the job template Members"):
            draft(outsider, "MEMBERS")
        with pytest.raises(NotAllowed, match="SubmitJob"):
            outsider.modify_job(draft(outsider, "Default"), JobChange(spec={"template": "Members"}))


def test_a_job_that_was_made_earlier_does_not_keep_the_right(lab):
    lab.add("Withdrawn")
    job = draft(lab.ann, "Withdrawn")
    lab.entitle("Withdrawn", f"@{lab.group}", deny=(Right.SUBMIT,))
    for action in ("submit", "clone", "requeue"):
        with pytest.raises(NotAllowed, match=f"denied to @{lab.group}"):
            lab.ann.act_on_job(job, action)
    with pytest.raises(NotAllowed, match="SubmitJob"):
        lab.ann.add_task(job, TaskSpec("true"))


def test_a_jobs_token_submits_with_the_rights_of_its_account_and_has_no_others(lab):
    lab.site.start_node("node1")
    lab.add("Closed")
    lab.entitle("Closed", f"@{lab.group}", allow=(Right.DELETE,), deny=(Right.SUBMIT,))
    task = TaskSpec('cp "$PACKHORSE_TOKEN_FILE" new && mv new token && sleep 600', workdir=str(lab.site.work))
    lab.ann.create_job(NewJob(tasks=[task]))
    job = lab.client(wait_until(lambda: lab.site.lines("token"), "the job's token")[0])
    assert draft(job, "Default")
    with pytest.raises(NotAllowed, match="SubmitJob"):
        draft(job, "Closed")
    with pytest.raises(NotAllowed, match="A job's token"):
        templates.delete_template(job, "Closed")


def test_each_change_takes_its_own_right(lab):
    lab.add("Delegated")
    changes = {
        Right.EDIT: lambda: templates.replace_template(lab.eve, Template(name="Delegated", description="new")),
        Right.CHANGE_PERMISSIONS: lambda: templates.change_access(
            lab.eve, "Delegated", AccessChange(principal="Everyone", clear=True)
        ),
        Right.DELETE: lambda: templates.delete_template(lab.eve, "Delegated"),
    }
    for right, change in changes.items():
        with pytest.raises(NotAllowed, match=right):
            change()
        lab.entitle("Delegated", "eve", allow=(right,))
        change()
    assert "Delegated" not in [each.template.name for each in templates.list_templates(lab.eve)]


@pytest.mark.parametrize("key", ["SubmissionFilters", "ActivationFilters", "NodePrepareTask", "NodeReleaseTask"])
def test_only_an_administrator_sets_what_a_template_runs(lab, key):
    lab.add(key, **{key: Item(default="/bin/true")})
    lab.entitle(key, "ann", allow=(Right.EDIT,))
    for items in ({}, {key.lower(): Item(default="/bin/false")}):
        with pytest.raises(NotAllowed, match=f"Only an administrator may change the {key}"):
            templates.replace_template(lab.ann, Template(name=key, items=items))
    edited = Template(name=key, items={key: Item(default="/bin/true"), "Project": Item(default="p")})
    templates.replace_template(lab.ann, edited)
    assert templates.get_template(lab.ann, key).template == edited
