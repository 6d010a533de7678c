"""Finds and reads the files that name services. Nothing here runs a service's code."""

import json
import os
import tomllib
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from packhorse.model.errors import InvalidRequest, NotFound, suggestion

PATH_VARIABLE = "CCP_SERVICEREGISTRATION_PATH"
MAX_BYTES = 64 * 1024

_SUFFIX, _WCF_SUFFIX = ".toml", ".config"
_Seconds = Annotated[float, Meta(gt=0, le=86_400)]


class Policy(Struct, frozen=True, kw_only=True, rename="pascal"):
    """How a broker treats a service session. Times are in seconds."""

    endpoint_not_found_retry_period: _Seconds = 300
    message_resend_limit: Annotated[int, Meta(ge=0, le=1000)] = 3
    message_throttle_start_threshold: Annotated[int, Meta(ge=1, le=10_000_000)] = 4096
    service_host_idle_timeout: _Seconds = 10
    session_idle_timeout: _Seconds = 10


class Registration(Policy, frozen=True, kw_only=True, rename="pascal"):
    service: str
    """`module:object`."""
    path: list[str] = []
    """Folders to import from. Once read, they are absolute, and the file's own comes last."""
    python: str = ""
    environment_variables: dict[str, str] = {}


class Entry(Struct, frozen=True):
    """A file along the path. It has either a registration or a problem."""

    name: str
    """Empty for a folder that cannot be read."""
    file: str
    registration: Registration | None = None
    problem: str = ""


def folders(search_path: str) -> list[str]:
    """As in cmd's PATH, a folder may be in quotes, and empty ones are passed over."""
    named = (folder.strip().strip('"') for folder in search_path.split(";"))
    return list(dict.fromkeys(os.path.abspath(os.path.expanduser(folder)) for folder in named if folder))


def anchored(program: str, folder: str) -> str:
    """A relative path is taken from `folder`, as a host starts elsewhere. A bare name is left to the node's PATH."""
    relative = os.path.dirname(program) and not program.startswith("/")
    return os.path.normpath(os.path.join(folder, os.path.expanduser(program))) if relative else program


def listing(search_path: str) -> list[Entry]:
    """Every registration, in the order of the search."""
    entries, winners = [], dict[str, str]()
    for entry in _candidates(search_path):
        if entry.problem:
            entries.append(entry)
        elif (winner := winners.setdefault(entry.name.lower(), entry.file)) != entry.file:
            entries.append(Entry(entry.name, entry.file, problem=f"It is hidden by {winner}."))
        else:
            try:
                entries.append(Entry(entry.name, entry.file, _read(entry.file)))
            except InvalidRequest as error:
                entries.append(Entry(entry.name, entry.file, problem=str(error)))
    return entries


def find(name: str, search_path: str) -> Registration:
    """The first of that name, in any letter case. Raises NotFound or InvalidRequest."""
    entries = list(_candidates(search_path))
    for entry in entries:
        if entry.name.lower() == name.lower() and not entry.problem:
            try:
                return _read(entry.file)
            except InvalidRequest as error:
                raise InvalidRequest(f"{entry.file}: {error}") from None
    problems = "".join(f" {each.file}: {each.problem}" for each in entries if each.name.lower() in ("", name.lower()))
    hint = suggestion(name, (entry.name for entry in entries if not entry.problem))
    where = ";".join(folders(search_path)) or "empty"
    raise NotFound(f"There is no {name}{_SUFFIX} along {PATH_VARIABLE}, which is {where}.{hint}{problems}")


def _candidates(search_path: str) -> Iterator[Entry]:
    for folder in folders(search_path):
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            yield Entry("", folder, problem=f"The folder cannot be read: {error.strerror}.")
            continue
        for name in names:
            (stem, suffix), file = os.path.splitext(name), os.path.join(folder, name)
            if name.startswith(".") or not os.path.isfile(file):
                continue
            if suffix.lower() == _SUFFIX:
                yield Entry(stem, file)
            elif suffix.lower() == _WCF_SUFFIX:
                yield Entry(stem, file, problem=f"WCF services do not run here. Name a Python one in {stem}{_SUFFIX}.")


def _read(file: str) -> Registration:
    try:
        found = msgspec.convert(_respelled(_parse(file)), Registration)
    except msgspec.ValidationError as error:
        problem = str(error).replace("Object missing required field", "It lacks").replace("$.", "")
        unit = " Times are in seconds." if "86400" in problem else ""
        raise InvalidRequest(f"{problem}.{unit}") from None
    module, _, attribute = found.service.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        raise InvalidRequest(f"Service must be module:object, such as pricing:price, and not {found.service!r}.")
    home = os.path.dirname(file)
    path = [os.path.normpath(os.path.join(home, folder)) for folder in (*found.path, ".")]
    return msgspec.structs.replace(found, path=path, python=anchored(found.python, home))


def _parse(file: str) -> dict[str, Any]:
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InvalidRequest(f"A registration can be at most {MAX_BYTES // 1024} KiB.")
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise InvalidRequest(f"It cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"The text is not valid {error.encoding}. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"It is not TOML: {error}.") from None


def _respelled(table: dict[str, Any]) -> dict[str, Any]:
    """Keys may be in any letter case, with or without underscores."""
    known = {field.encode_name.lower(): field.encode_name for field in msgspec.structs.fields(Registration)}
    respelled = {}
    for key, value in table.items():
        name = known.get(key.lower().replace("_", ""))
        if name is None:
            raise InvalidRequest(f"There is no setting {key!r}.{suggestion(key, known.values())}")
        if name in respelled:
            raise InvalidRequest(f"{name} is set twice.")
        respelled[name] = _widened(name, value)
    return respelled


def _widened(name: str, value: Any) -> Any:
    """One folder needs no list, and `OMP_NUM_THREADS = 1` no quotes."""
    if name == "Path" and isinstance(value, str):
        return [value]
    if name == "EnvironmentVariables" and isinstance(value, dict):
        for variable, each in value.items():
            if type(each) not in (str, int):
                raise InvalidRequest(f"The value of {variable} in {name} must be in quotes.")
        return {variable: str(each) for variable, each in value.items()}
    return value
