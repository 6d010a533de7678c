"""Single values in job XML: typed attributes, and stand-ins for the characters that XML forbids."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, get_type_hints

import msgspec
from msgspec import Struct

from packhorse.hpcpack.xml.tree import Element
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.grammar import Grammar
from packhorse.model.spec.properties import parse_value

EXACT = "Exact"
"""Begins the name of an attribute that holds, as JSON, a value which HPC Pack's form of it would alter."""

# A carriage return is legal, but many XML libraries turn it into a line feed when they save a file.
_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_CONTROL_PICTURES, _BYTE_ESCAPES = 0x2400, 0x10FF00


class Attributes:
    """An element's attributes as HPC Pack reads them: in any case, and the later of two spellings wins."""

    def __init__(self, element: Element) -> None:
        self.element = element
        self._found = {name.lower(): (position, name) for position, name in enumerate(element.attributes)}

    def latest(self, *names: str) -> str | None:
        """Of these attributes, the one that comes last, as the document spells it."""
        present = [self._found[key] for name in names if (key := name.lower()) in self._found]
        return max(present)[1] if present else None

    def text(self, *names: str) -> str | None:
        name = self.latest(*names)
        return None if name is None else self.element.attributes[name]

    def value(self, grammar: Grammar, *names: str) -> Any:
        """None if the attribute is absent."""
        name = self.latest(*names)
        try:
            return None if name is None else parse_value(name, grammar, self.element.attributes[name])
        except InvalidRequest as error:
            raise self.element.error(str(error)) from None


def checked(element: Element, label: str, spec: type[Struct], field: str, value: Any) -> Any:
    """`value` as that field's type, within its limits."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, str_keys=True), _types(spec)[field], str_keys=True)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise element.error(f"{label} has an invalid value: {str(error).replace('`', '')[:200]}.") from None


def shown(text: str) -> str:
    """`text` with a visible stand-in for each character that XML cannot hold."""
    return _UNWRITABLE.sub(lambda found: _stand_in(found[0]), text)


def restored(text: str, original: str) -> str:
    """An edited copy of `shown(original)`, with the stand-ins turned back."""
    characters: Mapping[int, str] = {ord(_stand_in(each)): each for each in _UNWRITABLE.findall(original)}
    return text.translate(characters)


def _stand_in(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF:
        return chr(_BYTE_ESCAPES + code % 256)
    return chr(_CONTROL_PICTURES + code) if code < 0x20 else "\ufffd"


@cache
def _types(spec: type[Struct]) -> dict[str, Any]:
    return get_type_hints(spec, include_extras=True)
