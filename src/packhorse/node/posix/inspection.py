"""Answers the head's questions about this machine. It may block, so it runs in a thread."""

import os
from collections.abc import Mapping

from packhorse.model.errors import InvalidRequest
from packhorse.model.protocol.hooks import Flaw
from packhorse.model.protocol.messages import CheckHooks, ListGraphicalSessions, MeasureGpus, MeasureMachine, Subject
from packhorse.model.spec.desktops import Seat, Session
from packhorse.node import nvml, usage
from packhorse.node.posix.graphics import console, logind
from packhorse.node.posix.hooks import scripts
from packhorse.node.posix.process import account
from packhorse.system import plugins, script_patterns


def answer(subject: Subject, consoles: Mapping[str, str]) -> object:
    """`consoles` are the users of those that the node runs, by their files."""
    match subject:
        case MeasureGpus():
            return nvml.measure()
        case MeasureMachine():
            return usage.measure()
        case ListGraphicalSessions():
            return [login.describe() for login in logind.logins()] + [
                Session(seat=Seat.CONSOLE, user=user, display=console.display(path), created=True)
                for path, user in consoles.items()
            ]
    return _check_hooks(subject)


def _check_hooks(subject: CheckHooks) -> list[Flaw]:
    problems = []
    for name in subject.plugins:
        try:
            plugins.load(name)
        except InvalidRequest as error:
            problems.append(ascii(str(error))[1:-1] if not str(error).isprintable() else str(error))
    for user in subject.users:
        if (found := account.identity(user)) is None:
            problems.append(f"there is no account {user}")
        elif os.getuid() not in (0, found.uid):
            problems.append(f"only root can run hooks as {user}")
    return [*script_patterns.flaws(subject.scripts, scripts.problem), *map(Flaw, problems)]
