"""Job templates as they are sent and stored, and who may use them."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from packhorse.model.api import Request
from packhorse.model.spec.values import Count, Name, Names, Text

DEFAULT = "Default"
EVERYONE = "Everyone"
GROUP_MARK = "@"
MAX_TEMPLATES = 1000
MAX_ACCESS_ENTRIES = 1000


class Item(Request, kw_only=True):
    """The default and the constraint for one property. A number has `min` and `max`, and any other value lists.

    An empty list constrains nothing. With `read_only`, the default replaces whatever a job says.
    """

    default: Text = ""
    min: Count | None = None
    max: Count | None = None
    allowed: Names = ()
    required: Names = ()
    read_only: bool = False


class Template(Request, kw_only=True):
    """`items` are by HPC Pack's name of the property. Those that are left out come from the template Default."""

    name: Name
    description: Name = ""
    items: Annotated[dict[Name, Item], Meta(max_length=100)] = {}


class Right(StrEnum):
    SUBMIT = "SubmitJob"
    EDIT = "EditTemplate"
    DELETE = "Delete"
    CHANGE_PERMISSIONS = "ChangePermissions"


class AccessEntry(Struct, frozen=True):
    principal: str
    """An account, `@group` or Everyone."""
    right: Right
    allow: bool


OPEN_TO_ALL = (AccessEntry(EVERYONE, Right.SUBMIT, allow=True),)


class AccessChange(Request, kw_only=True):
    """Changes the entries of an account, `@group` or Everyone. With `clear`, its earlier entries go first."""

    principal: Name
    allow: tuple[Right, ...] = ()
    deny: tuple[Right, ...] = ()
    clear: bool = False


class TemplateInfo(Struct, kw_only=True):
    """Default has no times until it is first changed."""

    id: int
    template: Template
    access: tuple[AccessEntry, ...]
    create_time: datetime | None
    change_time: datetime | None
