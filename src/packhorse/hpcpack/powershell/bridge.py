"""`packhorse powershell-bridge`: reads one call as JSON, and writes a line for each object, note and error."""

import sys

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from packhorse.hpcpack.powershell import cluster, declarations, jobs, tasks
from packhorse.hpcpack.powershell.cmdlets import Call, Parameter, Target, write, write_error
from packhorse.hpcpack.tool import COMMON_FLAGS
from packhorse.model import text
from packhorse.model.errors import InvalidRequest, PackhorseError

_SCHEDULER = {"Scheduler": Parameter(COMMON_FLAGS["scheduler"].grammar, COMMON_FLAGS["scheduler"].help)}
CMDLETS = {
    name: replace(cmdlet, parameters={**cmdlet.parameters, **_SCHEDULER})
    for name, cmdlet in (jobs.CMDLETS | tasks.CMDLETS | cluster.CMDLETS).items()
}


class _Request(Struct):
    cmdlet: str
    """Empty to ask for the declarations of all."""
    parameters: dict[str, list[str]] = {}
    targets: list[Target] = []


def main() -> None:
    try:
        request = msgspec.json.decode(sys.stdin.buffer.read().decode("utf-8-sig", "replace"), type=_Request)
        _serve(text.from_document(request))
    except BrokenPipeError:
        raise
    except (PackhorseError, OSError, msgspec.DecodeError) as error:
        write_error(error)


def _serve(request: _Request) -> None:
    if not request.cmdlet:
        write("Script", {"Text": "\n".join(declarations.function(*entry) for entry in CMDLETS.items())})
        return
    cmdlet = CMDLETS.get(request.cmdlet)
    if cmdlet is None or request.parameters.keys() - cmdlet.parameters.keys():
        raise InvalidRequest("Packhorse has changed since its module was imported. Run Import-Module -Force.")
    values = {name: cmdlet.parameters[name].parse(name, texts) for name, texts in request.parameters.items()}
    cmdlet.run(Call(values, request.targets))
