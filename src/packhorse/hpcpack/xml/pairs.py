"""Variables and custom properties, which job XML holds as elements with a Name and a Value."""

import json

from msgspec import Struct

from packhorse.hpcpack.xml.tree import Element
from packhorse.hpcpack.xml.values import EXACT, restored, shown

Pairs = dict[str, str | None]


class Listing(Struct, frozen=True):
    containers: tuple[str, ...]
    """All are read, and the first is written."""
    item: str

    def items(self, parent: Element) -> list[Element]:
        return [item for container in parent.named(*self.containers) for item in container.children if _plain(item)[0]]

    def write(self, pairs: Pairs) -> list[Element]:
        items = [self._item(name, value) for name, value in pairs.items()]
        return [Element(self.containers[0], children=items)] if items else []

    def read(self, parent: Element) -> Pairs:
        pairs: Pairs = {}
        for item in (item for container in parent.named(*self.containers) for item in container.children):
            name, value = _plain(item)
            exact = _exact(item)
            if exact and _as_read(*exact) == (name, value):
                pairs[exact[0]] = exact[1]
            elif name and value:
                pairs[name] = value
        return pairs

    def edited(self, pairs: Pairs, before: Element, after: Element) -> Pairs:
        """`pairs`, of which `before` was written, with only the differences in `after`."""
        old, new = (dict(map(_plain, self.items(parent))) for parent in (before, after))
        result: Pairs = {}
        for name, value in pairs.items():
            key = shown(name).strip()
            if old.get(key) == new.get(key):
                result[name] = value
            elif new.get(key):
                result[name] = restored(new[key], value or "")
        return result | {name: value for name, value in new.items() if value and name not in old}

    def _item(self, name: str, value: str | None) -> Element:
        item = Element(
            self.item, children=[Element("Name", text=shown(name)), Element("Value", text=shown(value or ""))]
        )
        if not (name and value) or _as_read(name, value) != (name, value):
            item.attributes[EXACT] = json.dumps([name, value])
        return item


LISTINGS = {
    "env": Listing(("EnvironmentVariables",), "Variable"),
    "custom_properties": Listing(("ExtendedTerms", "CustomProperties"), "Term"),
}


def _plain(item: Element) -> tuple[str, str]:
    texts = {child.name: child.text.strip() for child in item.children}
    return texts.get("Name", ""), texts.get("Value", "")


def _as_read(name: str, value: str | None) -> tuple[str, str]:
    return shown(name).strip(), shown(value or "").strip()


def _exact(item: Element) -> tuple[str, str | None] | None:
    if EXACT not in item.attributes:
        return None
    try:
        pair = json.loads(item.attributes[EXACT])
    except (ValueError, RecursionError):
        pair = None
    match pair:
        case [str(name), str() | None as value]:
            return name, value
    raise item.error(f'{EXACT} must be JSON of the form ["name", "value"].')
