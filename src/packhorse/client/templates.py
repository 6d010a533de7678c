"""The calls of /api/v1/templates."""

from packhorse.client.calls import Client
from packhorse.client.transport import quote
from packhorse.model.api import Receipt
from packhorse.model.errors import InvalidRequest
from packhorse.model.templates.rules import Rules
from packhorse.model.templates.template import DEFAULT, AccessChange, Template, TemplateInfo


def list_templates(client: Client) -> list[TemplateInfo]:
    return client.transport.call("GET", "/templates", list[TemplateInfo])


def get_template(client: Client, name: str) -> TemplateInfo:
    return client.transport.call("GET", _path(name), TemplateInfo)


def rules_of(client: Client, name: str) -> Rules:
    """The template's items, together with those that it takes from Default."""
    default, own = (get_template(client, each).template for each in (DEFAULT, name))
    return Rules(own.name, default.items | own.items)


def create_template(client: Client, template: Template) -> Receipt:
    return client.change("POST", "/templates", template)


def replace_template(client: Client, template: Template) -> Receipt:
    return client.change("PUT", _path(template.name), template)


def delete_template(client: Client, name: str) -> Receipt:
    return client.change("DELETE", _path(name))


def change_access(client: Client, name: str, change: AccessChange) -> Receipt:
    return client.change("PATCH", f"{_path(name)}/access", change)


def _path(name: str) -> str:
    if not name:
        raise InvalidRequest("The name of the job template is empty.")
    return f"/templates/{quote(name)}"
