"""Carries over to an Executor's hosts what a client has changed in its own modules, as in `config.SCALE = 3`.

A host imports each module itself, since what a module works out as it loads may be true of one machine only. So only
those globals travel that have been set afterwards, or that the script names and may have changed in place.
"""

import ast
import functools
import inspect
import pickle
import sys
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from packhorse.soa import pickling
from packhorse.soa.messages import MAX_PAYLOAD_BYTES

ATOMS = (type(None), int, float, complex, str, bytes)
"""The types of values whose identity means nothing."""
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)

Changes = dict[str, dict[str, bytes]]
"""Pickles, by module and name."""


class Origin(NamedTuple):
    module: str
    name: str
    value: object


def _is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def _own_modules() -> Iterator[tuple[str, ModuleType]]:
    """The modules from source files that are neither Python's nor installed."""
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or _is_standard(name) or name.partition(".")[0] == "packhorse":
            continue
        file = vars(module).get("__file__") or ""
        installed = "site-packages" in file or "dist-packages" in file
        if file.endswith(".py") and not installed and module is not sys.modules["__main__"]:
            yield name, module


def _globals(module_name: str, module: ModuleType) -> Iterator[Origin]:
    for name, value in list(vars(module).items()):
        if not name.startswith("__") and not isinstance(value, ModuleType):
            yield Origin(module_name, name, value)


def importable_objects() -> dict[int, Origin]:
    """What a script may have imported by name, such as `os.environ`, by id. A host must use its own, and no copy."""
    found: list[Origin] = []
    for name, module in _own_modules():
        found += (each for each in _globals(name, module) if _definitions(module).get(each.name))
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and _is_standard(name) and name != "builtins":
            found += (each for each in _globals(name, module) if not each.name.startswith(("_", "last_")))
    return {id(each.value): each for each in found if not isinstance(each.value, ATOMS) and not callable(each.value)}


def changed_globals() -> Iterator[Origin]:
    assigned, mentioned = _names_in_running_script()
    modules = dict(_own_modules())
    for module_name, module in modules.items():
        definitions = _definitions(module)
        for _, name, value in _globals(module_name, module):
            if name in definitions:
                suspect = name in mentioned and (_is_mutable(value) or type(value).__module__ in modules)
                changed = name in assigned or _differs(definitions[name], value, suspect)
            else:
                changed = name in assigned or (bool(definitions) and "*" not in definitions)
            if changed:
                yield Origin(module_name, name, value)


def _is_mutable(value: Any) -> bool:
    """An array that cannot be written or sent, such as one that maps a large file, does not count."""
    with suppress(TypeError, ValueError), memoryview(value) as view:
        return not view.readonly and view.nbytes <= MAX_PAYLOAD_BYTES
    return not isinstance(value, Hashable)


def _names_in_running_script() -> tuple[set[str], set[str]]:
    """The attributes that it assigns, and all the names that it has."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    script = [frame.f_code for frame in frames if frame.f_globals is vars(sys.modules["__main__"])]
    steps = [step for code in script for step in pickling.instructions(code)]
    assigned = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return assigned, {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")}


@functools.cache
def _definitions(module: ModuleType) -> dict[str, ast.expr | None]:
    """The names that the module binds as it loads, each with its expression if it has just one."""
    try:
        tree = ast.parse(Path(module.__file__ or "").read_bytes())
    except (OSError, SyntaxError, ValueError):
        return {}
    counts = Counter(_bound_names(tree))
    found: dict[str, ast.expr | None] = dict.fromkeys(counts)
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if counts[name] == 1:
                found[name] = value
    return found


def _bound_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.alias(name, other_name):
                yield other_name or name
        if not isinstance(child, _FUNCTIONS):
            yield from _bound_names(child)


def _differs(expression: ast.expr | None, value: object, otherwise: bool) -> bool:
    """Only a literal tells what the value was at first."""
    if expression is None:
        return False
    try:
        first = ast.literal_eval(expression)
        return type(first) is not type(value) or bool(first != value)
    except (ValueError, TypeError):
        return otherwise


def apply(changes: Changes) -> None:
    """On a host. A module that no call imports is left alone."""
    _Importer.changes = changes
    sys.meta_path.insert(0, _Importer)
    for name in changes.keys() & sys.modules.keys():
        _change(sys.modules[name], changes[name])


def _change(module: ModuleType, pickles: dict[str, bytes]) -> None:
    """Change in place what others may have imported by name."""
    for name, payload in pickles.items():
        own, value = vars(module).get(name), pickle.loads(payload)
        alike = type(own) is type(value) and own is not value
        if alike and isinstance(own, dict | set):
            own.clear()
            own.update(value)
        elif alike and isinstance(own, list):
            own[:] = value
        elif alike and hasattr(own, "__dict__") and not callable(own):
            vars(own).update(vars(value))
        else:
            setattr(module, name, value)


class _Importer(SourceFileLoader):
    """Finds the modules that have changes, and makes those as each is loaded."""

    changes: ClassVar[Changes]

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in cls.changes else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _change(module, self.changes[self.name])
