"""Gives a head what it needs to run filters: HPC Pack's job XML, the filter workers, and the filters' environment."""

import logging
import os
import shlex
import sys
from pathlib import Path

import msgspec

from packhorse.client.endpoints import show_address
from packhorse.head.context import HeadContext
from packhorse.head.filters.dispatch import Dialect, FilterDispatcher
from packhorse.head.filters.workers import FilterWorkers
from packhorse.hpcpack.xml import jobxml
from packhorse.model import text
from packhorse.model.commands import TOOLS
from packhorse.node.environment import HOOK_PATH

log = logging.getLogger(__name__)

_COMMANDS = ("packhorse", *(name for name in TOOLS if name not in ("node", "test")))
"""Those two would hide programs that a filter may need."""


def dispatcher(context: HeadContext) -> FilterDispatcher:
    """A filter's commands find this head's socket, even on a machine that has both kinds of head."""
    root = context.folder.parent
    if context.callers.sole_user:
        data, address, place = context.folder, "", {"PACKHORSE_HOME": str(root), "PACKHORSE_SYSTEM_DIR": os.devnull}
    else:
        data, address, place = root, _own_address(context), {"PACKHORSE_SYSTEM_DIR": str(root)}
    commands = data / "filter-bin"
    try:
        _write_commands(commands)
    except OSError as error:  # A full disk must not end the head.
        log.error("filters may not find our commands: %s", error)
    variables = {"CCP_DATA": str(data), "CCP_SCHEDULER": "localhost", "PATH": f"{commands}:{HOOK_PATH}"}
    variables |= place | {"LANG": "C.UTF-8"}
    workers = FilterWorkers(_python("packhorse.daemons.filter_worker"), variables)
    dialect = Dialect(jobxml.write_job, jobxml.edited)
    return FilterDispatcher(context, dialect, workers, text.map_strings(text.escape, variables), address)


def _python(module: str) -> list[str]:
    """The words that run a module's `main` with our packages, whatever the environment."""
    folders = list(filter(None, sys.path))
    return [sys.executable, "-I", "-c", f"import sys; sys.path[:] = {folders!a}; from {module} import main; main()"]


def _write_commands(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    for name in _COMMANDS:
        words = [*_python("packhorse.cli"), *[name] * (name in TOOLS)]
        (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n'))
        (folder / name).chmod(0o755)


def _own_address(context: HeadContext) -> str:
    """Where a system-wide head serves HTTPS, by a name that its certificate has."""
    from packhorse.daemons.setups import HeadSetup

    try:
        setup = msgspec.json.decode((context.folder / "head.json").read_bytes(), type=HeadSetup)
    except (OSError, msgspec.DecodeError):
        return ""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(setup.listen[0], setup.listen[0])
    return setup.address if setup.site_keys else show_address((host, setup.listen[1]))
