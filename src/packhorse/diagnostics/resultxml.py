"""Reads the StepResult XML in which a step can state its verdict, and a PreStep its plan."""

from msgspec import Struct

from packhorse.diagnostics.model import NodeFinding, ReportTable, StepArgument, Verdict
from packhorse.hpcpack.xml import tree
from packhorse.hpcpack.xml.tree import Element

_VERDICTS = {each.lower(): each for each in Verdict if each not in (Verdict.FAILED_TO_RUN, Verdict.CANCELED)}


class StepResult(Struct):
    node: str
    """Empty for a summary."""
    finding: NodeFinding
    nodes: dict[str, list[StepArgument]] | None
    failed_nodes: list[str]
    env: dict[str, str]
    arguments: list[StepArgument]


def read_results(document: bytes) -> list[StepResult]:
    """One StepResult, or those of a TestResult."""
    root = tree.parse(document)
    if root.name not in ("StepResult", "TestResult"):
        raise root.error(f"expected a StepResult or a TestResult, not {root.name}.")
    return [_result(element) for element in root.walk() if element.name == "StepResult"]


def _result(element: Element) -> StepResult:
    stated = _text(element, "Result") or Verdict.NO_RESULT
    if stated.lower() not in _VERDICTS:
        raise element.error(f"Result cannot be {stated!r}. Expected one of {', '.join(_VERDICTS.values())}.")
    message = " ".join(filter(None, (_text(element, "Message"), _text(element, "ExceptionMessage"))))
    tables = [_table(table) for table in _below(element, "Tables", "Table")]
    points = [_point(point) for point in _below(element, "BulletPoints", "Information")]
    node = element.attributes.get("NodeName", "").strip().lower()
    is_summary = node == "summary" or element.attributes.get("IsSummary", "").lower() == "true"
    nodes = {each.text.strip().lower(): _arguments(each) for each in _below(element, "Nodes", "Node")}
    variables = _below(element, "Environment", "EnvironmentVariable")
    return StepResult(
        node="" if is_summary else node,
        finding=NodeFinding(_VERDICTS[stated.lower()], message, tables=tables, points=points),
        nodes=nodes if element.named("Nodes") else None,
        failed_nodes=[each.text.strip().lower() for each in _below(element, "FailedNodes", "Node")],
        env={_name(each): each.attributes.get("Value", "") for each in variables},
        arguments=_arguments(element),
    )


def _arguments(element: Element) -> list[StepArgument]:
    return [
        StepArgument(
            name=_name(each),
            value=each.attributes.get("Value", ""),
            **({"format": each.attributes["Format"]} if each.attributes.get("Format") else {}),
        )
        for each in _below(element, "Parameters", "Parameter")
    ]


def _table(table: Element) -> ReportTable:
    rows = [[item.text.strip() for item in _below(row, "Items", "RowItem")] for row in _below(table, "Rows", "Row")]
    columns = [column.text.strip() for column in _below(table, "Columns", "Column")]
    title = ": ".join(filter(None, (table.attributes.get("Name"), table.attributes.get("Description"))))
    return ReportTable(title, columns, rows)


def _point(point: Element) -> str:
    kind, message = _text(point, "Type"), _text(point, "Message")
    return message if kind in ("", "Information") else f"{kind}: {message}"


def _name(element: Element) -> str:
    if not element.attributes.get("Name"):
        raise element.error(f"{element.name} needs a Name.")
    return element.attributes["Name"]


def _below(element: Element, container: str, name: str) -> list[Element]:
    return [child for parent in element.named(container) for child in parent.named(name)]


def _text(element: Element, name: str) -> str:
    return " ".join(child.text.strip() for child in element.named(name))
