"""Changes to the job templates. Each handler raises before it changes anything."""

from msgspec.structs import replace

from packhorse.model.api import Receipt
from packhorse.model.errors import InvalidRequest, LimitReached, NotFound, WrongState, suggestion
from packhorse.model.records import TemplateRecord
from packhorse.model.spec.states import JobState
from packhorse.model.templates.items import KINDS, Shape, checked_template
from packhorse.model.templates.rules import Rules
from packhorse.model.templates.template import DEFAULT, MAX_ACCESS_ENTRIES, MAX_TEMPLATES, AccessEntry, Item, Template
from packhorse.scheduler import events
from packhorse.scheduler.cluster import Cluster


def put(cluster: Cluster, event: events.PutTemplate) -> Receipt:
    template = checked_template(event.template)
    key = template.name.lower()
    if event.replacing:
        old = _find(cluster, template.name)
        record = replace(old, template=replace(template, name=old.template.name))
    elif key in cluster.templates:
        raise WrongState(f"There is already a job template {template.name}. `jobtemplate add /force` replaces it.")
    elif len(cluster.templates) >= MAX_TEMPLATES:
        raise LimitReached(f"A cluster can have at most {MAX_TEMPLATES:,} job templates.")
    else:
        record = TemplateRecord(key=key, id=max(each.id for each in cluster.templates.values()) + 1, template=template)
    _save(cluster, record)
    derive_rules(cluster)
    return Receipt(notes=_notes(cluster, template))


def delete(cluster: Cluster, event: events.DeleteTemplate) -> Receipt:
    record = _find(cluster, event.name)
    if record.template.name == DEFAULT:
        raise InvalidRequest("The job template Default cannot be deleted.")
    for job in cluster.jobs.values():
        if job.spec.template.lower() == record.key and job.state is not JobState.CONFIGURING and not job.state.ended:
            raise WrongState(f"Job {job.id} is {job.state} and uses the job template {record.template.name}.")
    del cluster.templates[record.key], cluster.rules[record.key]
    cluster.changes.templates[record.key] = None
    return Receipt()


def change_access(cluster: Cluster, event: events.ChangeTemplateAccess) -> Receipt:
    record, change = _find(cluster, event.name), event.change
    allowed = dict.fromkeys(change.allow, True) | dict.fromkeys(change.deny, False)
    kept = [
        entry
        for entry in record.access
        if entry.principal != change.principal or not (change.clear or entry.right in allowed)
    ]
    access = (*kept, *(AccessEntry(change.principal, right, allow) for right, allow in allowed.items()))
    if change.clear and not allowed and access == record.access:
        raise NotFound(f"The job template {record.template.name} has no entry for {change.principal}.")
    if len(access) > MAX_ACCESS_ENTRIES:
        raise LimitReached(f"A job template can have at most {MAX_ACCESS_ENTRIES:,} access entries. Use groups.")
    _save(cluster, replace(record, access=access))
    return Receipt()


def derive_rules(cluster: Cluster) -> None:
    inherited = cluster.templates[DEFAULT.lower()].template.items
    cluster.rules = {
        key: Rules(record.template.name, inherited | record.template.items) for key, record in cluster.templates.items()
    }


def _find(cluster: Cluster, name: str) -> TemplateRecord:
    if name.lower() not in cluster.templates:
        hint = suggestion(name, (record.template.name for record in cluster.templates.values()))
        raise NotFound(f"There is no job template {name!r}.{hint}")
    return cluster.templates[name.lower()]


def _save(cluster: Cluster, record: TemplateRecord) -> None:
    record.create_time, record.change_time = record.create_time or cluster.wall, cluster.wall
    cluster.templates[record.key] = cluster.changes.templates[record.key] = record


def _notes(cluster: Cluster, template: Template) -> list[str]:
    notes = [
        f"{name} is stored, but has no effect in this version of Packhorse."
        for name in template.items
        if KINDS[name].shape is Shape.INERT
    ]
    listed = {name.lower() for name in (DEFAULT, *cluster.settings.pools)}
    item = template.items.get("Pool", Item())
    for pool in dict.fromkeys((item.default, *item.allowed)):
        if pool and pool.lower() not in listed:
            notes.append(f"The parameter Pools does not list {pool}, so that pool has weight 0.")
    return notes
