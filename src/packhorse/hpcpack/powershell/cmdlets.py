"""What a cmdlet is made of, and one call of it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct

from packhorse.client import discovery
from packhorse.client.calls import Client
from packhorse.hpcpack.powershell import clixml
from packhorse.model.errors import InvalidRequest, NotAllowed, NotFound, PackhorseError, Unavailable, WrongState
from packhorse.model.spec import grammar
from packhorse.model.spec.grammar import Grammar
from packhorse.model.spec.properties import parse_value

_CATEGORIES = {
    InvalidRequest: "InvalidArgument",
    NotAllowed: "PermissionDenied",
    NotFound: "ObjectNotFound",
    WrongState: "InvalidOperation",
    Unavailable: "ResourceUnavailable",
}


class Parameter(Struct, frozen=True):
    grammar: Grammar
    help: str
    type: str = "string"
    """In PowerShell. The items of an array are parsed one by one, unless they are `joined` with commas."""
    binding: str = ""
    """The arguments of its [Parameter()] attribute."""
    joined: bool = False
    is_file: bool = False

    def parse(self, name: str, texts: list[str]) -> Any:
        if self.type == "pscredential":
            return texts
        if self.type.endswith("[]") and not self.joined:
            return [parse_value(f"-{name}", self.grammar, text) for text in texts]
        return parse_value(f"-{name}", self.grammar, ",".join(texts))


class Target(Struct, frozen=True):
    """A job, task or node that was passed as an object, and the head that it came from."""

    id: str
    scheduler: str = ""


class Call:
    def __init__(self, values: dict[str, Any], targets: list[Target]) -> None:
        self.values, self.targets = values, targets
        self.flags = {name.lower(): value for name, value in values.items()}
        """The same for the code of the commands, whose flags have the names of many parameters."""
        self.user, self._token = values.get("Credential", ("", None))
        self._clients: dict[str, Client] = {}
        self._noted: set[str] = set()

    def client(self, target: Target | None = None) -> Client:
        """An object stays with its head: the same id means another job elsewhere."""
        name = self.values.get("Scheduler") or (target.scheduler if target else "")
        if name not in self._clients:
            self._clients[name] = Client(discovery.find(name, self._token))
        return self._clients[name]

    def named(self, parameter: str) -> list[Target]:
        """The objects, or else what this parameter names."""
        return self.targets or [Target(str(name)) for name in self.values.get(parameter, ())]

    def each(self, targets: Iterable[Target], act: Callable[[Client, str], object]) -> list[Target]:
        """One that fails does not spare the rest. Returns those that did not fail."""
        done = []
        for target in dict.fromkeys(targets):
            try:
                act(self.client(target), target.id)
                done.append(target)
            except Unavailable:
                raise
            except PackhorseError as error:
                write_error(error)
        return done

    def note(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                write("Note", {"Text": note})


class Cmdlet(Struct, frozen=True):
    run: Callable[[Call], None]
    about: str
    parameters: Mapping[str, Parameter]
    takes: str = ""
    """Job, Task or Node: the parameter that takes such objects, also from the pipeline."""


def switch(about: str) -> Parameter:
    return Parameter(grammar.BOOLEAN, about, "switch")


def several(about: str, item: Grammar = grammar.TEXT, binding: str = "") -> Parameter:
    return Parameter(item, about, "string[]", binding)


def file(about: str, binding: str = "") -> Parameter:
    return Parameter(grammar.PATH, about, binding=binding, is_file=True)


def _parse_id(text: str) -> int:
    if not 0 < (number := grammar.parse_integer(text)) <= 2**53:
        raise ValueError
    return number


ID = Grammar("a number above 0", _parse_id)
BY_NAME = "ParameterSetName = 'Name', Mandatory = $true"
"""For the parameters that say what to act on when no object does."""
FIRST_BY_NAME = f"{BY_NAME}, Position = 0"
JOB_IDS = several("The ids of jobs.", ID, FIRST_BY_NAME)


def head_of(client: Client) -> str:
    """A value for -Scheduler that reaches the same head."""
    return client.endpoint.headers["Host"]


def write(kind: str, properties: Mapping[str, object]) -> None:
    print(clixml.serialize({"Kind": kind, "Value": properties}))


def write_error(error: Exception) -> None:
    category = next((name for kind, name in _CATEGORIES.items() if isinstance(error, kind)), "NotSpecified")
    write("Error", {"Text": str(error), "Id": type(error).__name__, "Category": category})
