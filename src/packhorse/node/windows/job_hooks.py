"""Runs the hooks that the head orders one by one: Prolog, Epilog and health checks."""

import math
import os
import time

from packhorse.model.protocol.hooks import SCRATCH, Hook, ScriptResult
from packhorse.model.protocol.messages import RunHook
from packhorse.node import endings, environment
from packhorse.node.windows.attempt import Attempt
from packhorse.node.windows.programs import Programs
from packhorse.node.windows.tree import Place
from packhorse.node.windows.variables import Spellings


class HookLauncher:
    def __init__(self, order: RunHook, host: environment.Host, place: Place, tools: str, token: dict[str, str]) -> None:
        self._order, self._host, self._place, self._tools, self._token = order, host, place, tools, token

    def launch(self, attempt: Attempt) -> None:
        order, command, result, spellings = self._order, self._order.command, attempt.result, Spellings()
        deadline = time.monotonic() + (order.limit or math.inf)
        base = spellings.folded(self._place.logon.variables())
        variables = base | spellings.folded(environment.hook_environment(order, result.number, self._host, None))
        variables |= self._token | {"PATH": os.pathsep.join([base.get("PATH", ""), self._tools])}
        programs = Programs(attempt, self._place, spellings, base.get("SYSTEMROOT", "C:\\"))
        exports: dict[str, str | None] = {}

        if command.scratch and command.hook is Hook.PROLOG:
            programs.note(ScriptResult(SCRATCH, ",".join(command.scratch)[:200], output="It has no effect on Windows."))
        for script in programs.scripts(command.scripts):
            if attempt.interrupted or time.monotonic() >= deadline:
                break
            ending = programs.run_script(command.hook, script, variables, deadline, command.arguments)
            if ending.failure and not command.hook.cleans_up:
                result.exit_code = 1
                return
            exports |= {name: value for verb, name, value in endings.commands(ending.stdout) if verb != "print"}
        result.exports = exports if command.hook is Hook.PROLOG else None
        result.exit_code = int(time.monotonic() >= deadline)
