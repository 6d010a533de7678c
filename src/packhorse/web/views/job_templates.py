"""The pages and forms of job templates."""

from pathlib import PurePath
from urllib.parse import quote

from aiohttp import web

from packhorse.head.api import template_routes as native
from packhorse.hpcpack.xml import templatexml
from packhorse.model.spec import grammar as g
from packhorse.model.templates.items import KINDS, kind_of
from packhorse.model.templates.template import AccessChange, Item, Right, Template
from packhorse.system.turns import on_thread
from packhorse.web.forms import Form
from packhorse.web.views.job_actions import reported
from packhorse.web.visits import Outcome, Page, Visit, action, download, page

_LIST = "/configuration/templates"
_ONE = _LIST + "/{name}"


@page(_LIST)
async def list_page(visit: Visit) -> Page:
    values = {"templates": await visit.ask(native.list_templates), "may_create": visit.may(native.create_template)}
    return Page("templates.html", values, None)


@page(_ONE)
async def template_page(visit: Visit, name: str) -> Page:
    info = await visit.ask(native.get_template, name)
    edited = info.template.items.get(visit.text("item"))
    rights = {right: await native.has_right(visit, name, right) for right in Right}
    return Page("template.html", {"info": info, "kinds": KINDS, "rights": rights, "edited": edited}, None)


@page(_ONE + "/export")
async def export(visit: Visit, name: str) -> web.Response:
    template = (await visit.ask(native.get_template, name)).template
    return download(template.name, templatexml.write_template(template))


@action(_LIST)
async def create(visit: Visit, form: Form) -> Outcome:
    template, notes = Template(name=form.text("name").strip()), list[str]()
    if upload := form.file("file"):
        with form.blaming("file"):
            file = await on_thread(templatexml.read_template, upload[1], template.name, PurePath(upload[0]).stem)
            template, notes = file.template, file.notes
    template.description = form.text("description") or template.description
    with form.sending("name"):
        receipt = await visit.ask(native.create_template, template)
        return reported(receipt, " ".join([f"Added the template {template.name}.", *notes]), _address(template.name))


@action(_ONE + "/items")
async def set_item(visit: Visit, form: Form, name: str) -> Outcome:
    template, kind = (await visit.ask(native.get_template, name)).template, kind_of(form.text("item"))
    if form.text("do") == "remove":
        template.items.pop(kind.name, None)
    else:
        template.items[kind.name] = Item(
            default=form.text("default"),
            min=form.parsed("min", "The minimum", g.INTEGER),
            max=form.parsed("max", "The maximum", g.INTEGER),
            allowed=g.NAMES.parse(form.text("allowed")),
            required=g.NAMES.parse(form.text("required")),
            read_only=bool(form.text("read_only")),
        )
    with form.sending():
        receipt = await visit.ask(native.replace_template, name, template)
        return reported(receipt, f"Changed {kind.name}.", _address(name))


@action(_ONE + "/access")
async def set_access(visit: Visit, form: Form, name: str) -> Outcome:
    principal, verb = form.parsed("principal", "A user or group", g.TEXT, required=True), form.text("do")
    right = form.parsed("right", "A right", g.choice(Right), required=verb != "clear")
    allow, deny = ((right,) if verb == each else () for each in ("allow", "deny"))
    with form.sending("principal"):
        change = AccessChange(principal=principal, allow=allow, deny=deny, clear=verb == "clear")
        return reported(await visit.ask(native.change_template_access, name, change), "Changed the permissions.")


@action(_ONE + "/delete")
async def delete(visit: Visit, form: Form, name: str) -> Outcome:
    return reported(await visit.ask(native.delete_template, name), f"Deleted the template {name}.", _LIST)


def _address(name: str) -> str:
    return f"{_LIST}/{quote(name, safe='')}"
