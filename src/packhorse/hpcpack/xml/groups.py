"""Turns the dependencies between task groups, as Job Manager saves them, into dependencies between names."""

from collections import defaultdict
from itertools import chain

from msgspec.structs import replace

from packhorse.hpcpack.xml.tree import Element
from packhorse.hpcpack.xml.values import Attributes
from packhorse.model.spec.grammar import parse_integer
from packhorse.model.spec.specs import TaskSpec


def with_group_dependencies(job: Element, elements: list[Element], tasks: list[TaskSpec]) -> list[TaskSpec]:
    """`tasks` were read from `elements`. One that is awaited gets a new name if its own does not pick out its group."""
    parents = _parents(job)
    if not parents:
        return tasks
    groups = [None if task.type.per_resource else _group(each) for each, task in zip(elements, tasks, strict=True)]
    awaited = set(chain.from_iterable(parents.values()))
    groups_by_name: dict[str, set[int | None]] = defaultdict(set)
    for group, task in zip(groups, tasks, strict=True):
        groups_by_name[task.name].add(group)

    names, members, successors = [], defaultdict[int | None, list[str]](list), defaultdict[str, list[str]](list)
    for group, task in zip(groups, tasks, strict=True):
        is_vague = group in awaited and (not task.name or len(groups_by_name[task.name]) > 1)
        name = task.name
        while is_vague and (name == task.name or name in groups_by_name):
            name = f"{name} (group {group})".lstrip()
        names.append(name)
        members[group].append(name)
        successors[task.name].append(name)

    waits = {group: _awaited_names(group, parents, members) for group in members}
    renamed = {name: tuple(dict.fromkeys(new)) for name, new in successors.items()}

    def depends_on(task: TaskSpec, group: int | None) -> tuple[str, ...]:
        own = [new for name in task.depends_on for new in renamed.get(name, (name,))]
        return tuple(dict.fromkeys([*own, *waits[group]])) if own else waits[group]

    return [
        replace(task, name=name, depends_on=depends_on(task, group))
        for task, name, group in zip(tasks, names, groups, strict=True)
    ]


def _parents(job: Element) -> dict[int | None, list[int]]:
    parents: dict[int | None, list[int]] = defaultdict(list)
    for parent in (parent for listing in job.named("Dependencies") for parent in listing.named("Parent")):
        for child in parent.named("Child"):
            if (first := _group(parent)) is not None and (second := _group(child)) is not None:
                parents[second].append(first)
    return parents


def _awaited_names(
    group: int | None, parents: dict[int | None, list[int]], members: dict[int | None, list[str]]
) -> tuple[str, ...]:
    """A group without tasks passes on what it waits for."""
    names: list[str] = []
    seen, pending = set(), list(parents.get(group, ()))
    for parent in pending:
        if parent not in seen:
            seen.add(parent)
            names += members.get(parent, ())
            pending += () if parent in members else parents.get(parent, ())
    return tuple(dict.fromkeys(names))


def _group(element: Element) -> int | None:
    try:
        return parse_integer(Attributes(element).text("GroupId") or "")
    except ValueError:
        return None
