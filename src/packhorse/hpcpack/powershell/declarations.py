"""Writes the cmdlets as PowerShell functions, which the module defines as it is imported.

Dynamic parameters would not do: PowerShell would take -Progress for its own -ProgressAction before it asked for them.
"""

from collections.abc import Iterable

from packhorse.hpcpack.powershell.cmdlets import Cmdlet, Parameter
from packhorse.model.spec import grammar

_BINDING = "DefaultParameterSetName = 'Name', PositionalBinding = $false"
_SELF_EVIDENT = (grammar.TEXT, grammar.PATH, grammar.NAMES)


def function(name: str, cmdlet: Cmdlet) -> str:
    changes = not name.startswith("Get-")
    about = [f".SYNOPSIS\n{cmdlet.about}"]
    about += [f".PARAMETER {label}\n{_help(parameter)}" for label, parameter in cmdlet.parameters.items()]
    declared = [f"[Parameter({each.binding})] [{each.type}] ${label}" for label, each in cmdlet.parameters.items()]
    gather = ""
    if takes := cmdlet.takes:
        about.append(f".PARAMETER {takes}\nHpc{takes} objects, which may come from the pipeline.")
        binding = "ParameterSetName = 'Object', Mandatory = $true, Position = 0, ValueFromPipeline = $true"
        declared.append(f"[Parameter({binding})] [PSTypeName('Packhorse.Hpc{takes}')] [psobject[]] ${takes}")
        # All go in one call, so that a long pipeline starts one program.
        gather = f"process {{ if (${takes}) {{ $objects.AddRange(${takes}) }} }}"
    names = _array(cmdlet.parameters)
    files = _array(label for label, parameter in cmdlet.parameters.items() if parameter.is_file)
    lines = (
        f"function {name} {{",
        "<#",
        *about,
        "#>",
        f"[CmdletBinding({_BINDING}, SupportsShouldProcess = ${changes})]",
        "param(" + ",\n".join(declared) + ")",
        "begin { $objects = New-Object System.Collections.ArrayList }",
        gather,
        f"end {{ Invoke-Cmdlet $PSCmdlet {name} $PSBoundParameters {names} {files} $objects ${changes} }}",
        "}",
    )
    return "\n".join(lines)


def _help(parameter: Parameter) -> str:
    has_form = parameter.type.startswith("string") and parameter.grammar not in _SELF_EVIDENT
    return f"{parameter.help} Takes {parameter.grammar.form}." if has_form else parameter.help


def _array(names: Iterable[str]) -> str:
    return "@(" + ", ".join(f"'{name}'" for name in names) + ")"
