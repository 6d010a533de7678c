"""Gives a head what it needs to run filters: HPC Pack's job XML, the filter workers, and the filters' environment."""

import logging
import sys
from pathlib import Path

from packhorse.client import wrappers
from packhorse.head.context import HeadContext
from packhorse.head.filters.dispatch import Dialect, FilterDispatcher
from packhorse.head.filters.workers import FilterWorkers
from packhorse.hpcpack.xml import jobxml
from packhorse.model import text
from packhorse.model.commands import TOOLS
from packhorse.node.environment import HOOK_PATH

log = logging.getLogger(__name__)

# `node` and `test` would hide programs that a filter may need.
_COMMANDS = ("packhorse", *(name for name in TOOLS if name not in ("node", "test")))


def dispatcher(context: HeadContext, data: Path, place: dict[str, str], address: str) -> FilterDispatcher:
    """With the variables of `place`, a command finds this head even on a machine that has both kinds."""
    commands = data / "filter-bin"
    try:
        commands.mkdir(exist_ok=True)
        commands.chmod(0o755)
        for name in _COMMANDS:
            (commands / name).write_bytes(wrappers.script(name))
            (commands / name).chmod(0o755)
    except OSError as error:  # A full disk must not end the head.
        log.error("filters may not find our commands: %s", error)
    variables = {"CCP_DATA": str(data), "CCP_SCHEDULER": "localhost", "PATH": f"{commands}:{HOOK_PATH}"}
    variables |= place | {"LANG": "C.UTF-8"}
    worker = [sys.executable, "-I", "-c", wrappers.program("packhorse.daemons.filter_worker")]
    dialect, escaped = Dialect(jobxml.write_job, jobxml.edited), text.map_strings(text.escape, variables)
    return FilterDispatcher(context, dialect, FilterWorkers(worker, variables), escaped, address)
