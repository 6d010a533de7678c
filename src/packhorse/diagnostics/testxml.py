"""Reads tests from HPC Pack's XML."""

from collections.abc import Iterable
from typing import Any

from packhorse.diagnostics import definitions, model
from packhorse.diagnostics.model import DiagnosticParameter, DiagnosticTest, Step, StepArgument, StepDefinition
from packhorse.hpcpack.syntax import some_of
from packhorse.hpcpack.xml import tree
from packhorse.hpcpack.xml.tree import Element
from packhorse.model.errors import InvalidRequest, suggestion
from packhorse.model.spec import grammar
from packhorse.model.spec.grammar import Grammar
from packhorse.model.spec.properties import parse_value

_VERBATIM = Grammar("text", str)
_WORD = Grammar("text", str.strip)
_STEPS = Grammar(f"some of {','.join(Step)}", lambda text: tuple(some_of(Step).parse(text)))

Attributes = dict[str, tuple[str, Grammar]]
"""For each attribute, the field that it sets. One without a field is accepted, and has no effect."""

_TEST: Attributes = {
    **{name: (name.lower(), _WORD) for name in ("Name", "Alias", "Company", "Suite", "Description", "Version")},
    **dict.fromkeys(("Target", "PassCredential"), ("", _VERBATIM)),
}
_PARAMETER: Attributes = {
    "Name": ("name", _WORD),
    "Type": ("type", grammar.choice(model.ParameterType)),
    "DefaultValue": ("default", _VERBATIM),
    "Description": ("description", _WORD),
    "AllowedValues": ("allowed", grammar.NAMES),
    "MinimumValue": ("minimum", grammar.INTEGER),
    "MaximumValue": ("maximum", grammar.INTEGER),
    "Visibility": ("visible", grammar.BOOLEAN),
    "UseOnlyInStep": ("steps", _STEPS),
    "SwitchName": ("switch", _WORD),
    "Format": ("format", _VERBATIM),
}
_ARGUMENT: Attributes = dict.fromkeys(_PARAMETER, ("", _VERBATIM)) | {
    "Name": ("name", _WORD),
    "Value": ("value", _VERBATIM),
    "Format": ("format", _VERBATIM),
}
_STEP: Attributes = {
    "Command": ("command", _WORD),
    "ResultXml": ("result_xml", grammar.BOOLEAN),
    "RunUserCredential": ("", _VERBATIM),
}
_VARIABLE: Attributes = {"Name": ("name", _WORD), "Value": ("value", _VERBATIM)}
_JUDGING: Attributes = {"TestType": ("judging", grammar.choice(model.Judging)), "ExpectedValue": ("expected", _WORD)}
_LISTS = {"Parameters": "Parameter", "EnvironmentVariables": "Variable"}


def read_tests(document: bytes) -> tuple[list[DiagnosticTest], list[str]]:
    """The tests, and notes on whatever in the file has no effect."""
    reader, root = _Reader(), tree.parse(document)
    if root.name.lower() != "diagnostictests":
        raise root.error(f"expected DiagnosticTests, not {root.name}.")
    children = _children(root, ("DiagnosticTest", "DiagnosticTestGroup"))
    tests = [reader.test(element) for element in children["DiagnosticTest"]]
    if not tests:
        raise root.error("DiagnosticTests holds no DiagnosticTest.")
    if children["DiagnosticTestGroup"]:
        reader.notes.append("DiagnosticTestGroup has no effect. Run its tests one by one.")
    return tests, reader.notes


class _Reader:
    def __init__(self) -> None:
        self.notes: list[str] = []

    def test(self, element: Element) -> DiagnosticTest:
        parts = _parts(element, (*_LISTS, "AutoGenerateResult", *Step))
        fields = self._fields(element, _TEST, "Name", "Alias", "Company")
        if judging := parts.get("AutoGenerateResult"):
            fields |= self._fields(judging, _JUDGING, "TestType")
        test = DiagnosticTest(
            **fields,
            parameters=tuple(DiagnosticParameter(**each) for each in self._list(parts, "Parameters", _PARAMETER)),
            env=self._variables(parts),
            steps={step: self._step(parts[step]) for step in Step if step in parts},
        )
        try:
            definitions.check(test)
        except InvalidRequest as error:
            raise element.error(str(error)) from None
        return test

    def _step(self, element: Element) -> StepDefinition:
        parts = _parts(element, _LISTS)
        given = self._list(parts, "Parameters", _ARGUMENT)
        arguments = tuple(StepArgument(**{"value": "", **each}) for each in given)
        fields = self._fields(element, _STEP, "Command")
        return StepDefinition(**fields, arguments=arguments, env=self._variables(parts))

    def _variables(self, parts: dict[str, Element]) -> dict[str, str]:
        return {each["name"]: each.get("value", "") for each in self._list(parts, "EnvironmentVariables", _VARIABLE)}

    def _list(self, parts: dict[str, Element], name: str, known: Attributes) -> list[dict[str, Any]]:
        """The fields of each item of that list."""
        if name not in parts:
            return []
        (items,) = _children(parts[name], [_LISTS[name]]).values()
        return [self._fields(each, known, "Name") for each in items]

    def _fields(self, element: Element, known: Attributes, *required: str) -> dict[str, Any]:
        """An empty attribute counts as absent."""
        fields = {}
        for typed, text in element.attributes.items():
            if typed.startswith("xmlns") or ":" in typed:
                continue
            name = _spelled(element, typed, known, f"{element.name} has no attribute")
            field, form = known[name]
            if not field:
                self.notes.append(f"The attribute {name} of {element.name} has no effect.")
            elif text.strip():
                try:
                    fields[field] = parse_value(name, form, text)
                except InvalidRequest as error:
                    raise element.error(str(error)) from None
        for name in required:
            if known[name][0] not in fields:
                raise element.error(f"{element.name} needs the attribute {name}.")
        return fields


def _children(element: Element, names: Iterable[str]) -> dict[str, list[Element]]:
    found: dict[str, list[Element]] = {name: [] for name in names}
    for child in element.children:
        found[_spelled(child, child.name, found, f"{element.name} cannot hold")].append(child)
    return found


def _parts(element: Element, names: Iterable[str]) -> dict[str, Element]:
    children = _children(element, names)
    for name, alike in children.items():
        if alike[1:]:
            raise alike[1].error(f"{element.name} can hold only one {name}.")
    return {name: alike[0] for name, alike in children.items() if alike}


def _spelled(element: Element, typed: str, names: Iterable[str], complaint: str) -> str:
    spellings = {name.lower(): name for name in names}
    if typed.lower() not in spellings:
        raise element.error(f"{complaint} {typed}.{suggestion(typed, spellings.values())}")
    return spellings[typed.lower()]
