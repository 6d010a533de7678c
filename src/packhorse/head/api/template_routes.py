"""/api/v1/templates, and the check that a caller may use one."""

import asyncio
import shutil

from msgspec.structs import replace

from packhorse.head.api.routing import Call, route
from packhorse.head.auth import permissions
from packhorse.head.auth.permissions import Access
from packhorse.model import text
from packhorse.model.api import Receipt
from packhorse.model.errors import InvalidRequest, NotAllowed, NotFound, suggestion
from packhorse.model.records import TemplateRecord
from packhorse.model.spec import grammar
from packhorse.model.spec.states import Role
from packhorse.model.templates.items import checked_template
from packhorse.model.templates.template import GROUP_MARK, AccessChange, Right, Template, TemplateInfo
from packhorse.scheduler import events
from packhorse.store import recovery
from packhorse.store.queries import moment

_TEMPLATE = "/templates/{template}"


@route("GET", "/templates", Access.CALLER)
async def list_templates(call: Call) -> list[TemplateInfo]:
    """List the job templates, Default first."""
    return [_info(record) for record in await call.context.head.store.read(recovery.load_templates)]


@route("POST", "/templates", Access.ADMINISTRATOR)
async def create_template(call: Call, body: Template) -> Receipt:
    """Add a job template, with which everyone may submit."""
    return await _put(call, checked_template(body), replacing=False)


@route("GET", _TEMPLATE, Access.CALLER)
async def get_template(call: Call, template: str) -> TemplateInfo:
    """Show a job template."""
    return _info(await _find(call, template))


@route("PUT", _TEMPLATE, Access.USER)
async def replace_template(call: Call, template: str, body: Template) -> Receipt:
    """Replace a job template's description and items. It takes the right EditTemplate."""
    record = await _find(call, template)
    await _authorise(call, record, Right.EDIT)
    body = checked_template(body)
    if body.name.lower() != record.key:
        raise InvalidRequest("A job template cannot be renamed.")
    permissions.authorise_programs(call.caller, record.template, body)
    return await _put(call, body, replacing=True)


@route("DELETE", _TEMPLATE, Access.USER)
async def delete_template(call: Call, template: str) -> Receipt:
    """Delete a job template that no submitted job uses. It takes the right Delete."""
    await _authorise(call, await _find(call, template), Right.DELETE)
    return await call.change(events.DeleteTemplate(template))


@route("PATCH", _TEMPLATE + "/access", Access.USER)
async def change_template_access(call: Call, template: str, body: AccessChange) -> Receipt:
    """Allow, deny or forget rights to a job template. It takes the right ChangePermissions."""
    record = await _find(call, template)
    await _authorise(call, record, Right.CHANGE_PERMISSIONS)
    if all(entry.principal != body.principal for entry in record.access):  # An entry outlives its account.
        body = replace(body, principal=await call.context.callers.principal(body.principal))
    return await call.change(events.ChangeTemplateAccess(template, body))


async def authorise_use(call: Call, template: str) -> None:
    """Whether the caller may submit with a template. That there is none of that name is for the scheduler to say."""
    if call.caller.role is Role.ADMINISTRATOR:
        return
    if record := call.context.head.store.look_up(recovery.load_template, template):
        await _authorise(call, record, Right.SUBMIT)


async def has_right(call: Call, template: str, right: Right) -> bool:
    try:
        await _authorise(call, await _find(call, template), right)
    except NotAllowed:
        return False
    return True


async def _put(call: Call, template: Template, *, replacing: bool) -> Receipt:
    """A missing filter is only noted, since a template may be carried over before its programs."""
    missing = await asyncio.to_thread(_missing_filters, template)
    receipt = await call.change(events.PutTemplate(template, replacing=replacing))
    return replace(receipt, notes=[*receipt.notes, *missing])


def _missing_filters(template: Template) -> list[str]:
    return [
        f"{key}: {program} is no executable file on the head, so jobs with this template will {outcome}."
        for key, outcome in (("SubmissionFilters", "fail"), ("ActivationFilters", "not start"))
        if key in template.items
        for program in grammar.NAMES.parse(template.items[key].default)
        if not shutil.which(text.unescape(program))
    ]


async def _authorise(call: Call, record: TemplateRecord, right: Right) -> None:
    names_groups = any(entry.principal.startswith(GROUP_MARK) for entry in record.access)
    groups = await call.context.callers.groups_of(call.caller.name) if names_groups else set()
    permissions.authorise_template(call.caller, groups, record, right)


async def _find(call: Call, name: str) -> TemplateRecord:
    if record := await call.context.head.store.read(recovery.load_template, name):
        return record
    names = [each.template.name for each in await call.context.head.store.read(recovery.load_templates)]
    raise NotFound(f"There is no job template {name[:100]!r}.{suggestion(name, names)}")


def _info(record: TemplateRecord) -> TemplateInfo:
    created, changed = moment(record.create_time), moment(record.change_time)
    return TemplateInfo(
        id=record.id, template=record.template, access=record.access, create_time=created, change_time=changed
    )
