"""Reads and writes HPC Pack's job template XML. Nothing here does I/O, and every failure is an InvalidRequest."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from packhorse.hpcpack.xml import tree
from packhorse.hpcpack.xml.tree import Element
from packhorse.hpcpack.xml.values import Attributes
from packhorse.model.errors import InvalidRequest, suggestion
from packhorse.model.spec import grammar as g
from packhorse.model.spec.properties import parse_value
from packhorse.model.spec.values import INT32_MAX
from packhorse.model.templates.items import Kind, Shape, checked_item, checked_template, kind_of
from packhorse.model.templates.template import Item, Template

_ITEM_ATTRIBUTES = ("PropertyName", "Default", "MinVal", "MaxVal", "ValueRange", "RequiredValues", "ReadOnly")


class TemplateFile(Struct, frozen=True):
    template: Template
    notes: list[str]


def read_template(document: bytes | str, name: str = "", fallback_name: str = "") -> TemplateFile:
    """`name` replaces the document's own, and `fallback_name` stands in if it has none."""
    root = tree.parse(document)
    if root.name != "JobTemplate":
        raise root.error(f"the document is a {root.name[:64]}, not a JobTemplate.")
    items, notes = {}, []
    for element in root.children:
        if element.name != "TemplateItem":
            raise element.error(f"a JobTemplate holds only TemplateItem elements, not {element.name[:64]}.")
        kind, item = _read_item(element)
        if kind.name in items:
            notes.append(f"Line {element.line}: this {kind.name} replaces the earlier one.")
        items[kind.name] = item
    found = Attributes(root)
    with _blaming(root):
        name, description = name or found.text("Name") or fallback_name, found.text("Description") or ""
        template = checked_template(msgspec.convert({"name": name, "description": description}, Template))
    template.items = items
    return TemplateFile(template, notes)


def write_template(template: Template) -> bytes:
    items = [Element("TemplateItem", item_attributes(name, item)) for name, item in template.items.items()]
    attributes = {"Name": template.name, "Description": template.description}
    return tree.serialize(Element("JobTemplate", attributes, items))


def item_attributes(name: str, item: Item) -> dict[str, str]:
    optional = {
        "MinVal": item.min,
        "MaxVal": item.max,
        "ValueRange": ",".join(item.allowed) or None,
        "RequiredValues": ",".join(item.required) or None,
        "ReadOnly": item.read_only or None,
    }
    given = {key: str(value) for key, value in optional.items() if value is not None}
    return {"PropertyName": name, "Default": item.default, **given}


def _read_item(element: Element) -> tuple[Kind, Item]:
    found, known = Attributes(element), {name.lower() for name in _ITEM_ATTRIBUTES}
    # A constraint that was misspelled would otherwise be a limit that silently does not hold.
    for attribute in element.attributes:
        if attribute.lower() not in known and not attribute.startswith("xml"):
            hint = suggestion(attribute, _ITEM_ATTRIBUTES)
            raise element.error(f"a TemplateItem has no attribute {attribute[:64]}.{hint}")
    name = (found.text("PropertyName") or "").strip()
    if not name:
        raise element.error("a TemplateItem needs a PropertyName.")
    least, most = (_bound(found, attribute) for attribute in ("MinVal", "MaxVal"))
    allowed, required = (found.value(g.NAMES, attribute) or () for attribute in ("ValueRange", "RequiredValues"))
    fields = {"default": found.text("Default") or "", "read_only": bool(found.value(g.BOOLEAN, "ReadOnly"))}
    with _blaming(element):
        if name.lower() == "priority":  # HPC Pack 2008 lists the names that are allowed.
            name, least = "ExpandedPriority", least or 0
            levels = [parse_value("The ValueRange of Priority", g.PRIORITY, level) for level in allowed]
            most, allowed = max(levels, default=4000 if most is None else most), ()
        kind = kind_of(name)
        if kind.shape is Shape.NUMBER and None in (least, most):
            raise InvalidRequest(f"{kind.name} needs a Default, a MinVal and a MaxVal. No limit is {INT32_MAX}.")
        limits = {"min": least, "max": most, "allowed": allowed, "required": required}
        return kind, checked_item(kind, msgspec.convert(fields | limits, Item))


def _bound(found: Attributes, attribute: str) -> int | None:
    value: int | None = found.value(g.INTEGER, attribute) if found.text(attribute) else None
    if value is not None and not 0 <= value <= INT32_MAX:
        raise found.element.error(f"{attribute} must be from 0 to {INT32_MAX}, not {value}.")
    return value


@contextmanager
def _blaming(element: Element) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise element.error(str(error)) from None
    except msgspec.ValidationError as error:
        raise element.error(f"{element.name} has an invalid value: {str(error).replace('`', '')}.") from None
