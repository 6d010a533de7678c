"""Accounts, and the user and system levels of a task's environment, as Linux keeps them."""

import os
import pwd
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from packhorse.model import text
from packhorse.node.environment import Account
from packhorse.node.posix import processes
from packhorse.node.posix.paths import LaunchError

_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(?:"(.*)"|'(.*)'|(.*?))\s*""")
_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::([-+])((?:[^{}]|\{\w+\})*))?\})")
_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")


def current_account() -> Account:
    uid = os.getuid()
    try:
        return _account(pwd.getpwuid(uid))
    except KeyError:  # Containers often run under a uid that has no entry.
        return _account(pwd.struct_passwd((str(uid), "", uid, 0, "", os.environ.get("HOME", "/"), "")))


def become(user: str) -> Account:
    """Take on the user's identity for good."""
    own = current_account()
    if user == own.name:
        return own
    if os.getuid():
        raise LaunchError(f"its node manager is not root, so it runs jobs as {own.name} only, and not as {user}.")
    try:
        entry = pwd.getpwnam(text.unescape(user))
    except (KeyError, ValueError):
        raise LaunchError(f"this node has no account named {user}.") from None
    try:
        os.initgroups(entry.pw_name, entry.pw_gid)
        os.setresgid(entry.pw_gid, entry.pw_gid, entry.pw_gid)
        os.setresuid(entry.pw_uid, entry.pw_uid, entry.pw_uid)
    except OSError as error:
        raise LaunchError(f"cannot switch to the account {user}: {error.strerror}.") from None
    processes.forbid_inspection()
    return replace(_account(entry), name=user)  # A directory service may spell the name otherwise.


def _account(entry: pwd.struct_passwd) -> Account:
    name, home = text.escape(entry.pw_name), text.escape(entry.pw_dir)
    return Account(name, home, entry.pw_shell or "/bin/sh", f"S-1-22-1-{entry.pw_uid}")


def system_variables(path: str = "/etc/environment") -> dict[str, str]:
    return dict(_assignments(path))


def user_variables(home: str, below: Mapping[str, str]) -> dict[str, str]:
    """Reads `~/.config/environment.d/*.conf`, where a value may refer to earlier ones and to those `below`."""
    folder = os.path.join(text.unescape(home), ".config/environment.d")
    found: dict[str, str] = {}

    def expand(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        value = found.get(name, below.get(name, ""))
        other = _REFERENCE.sub(expand, reference[4] or "")
        return other * bool(value) if reference[3] == "+" else value or other

    with suppress(OSError):
        for file in sorted(name for name in os.listdir(folder) if name.endswith(".conf")):
            for name, value in _assignments(os.path.join(folder, file)):
                found[name] = _REFERENCE.sub(expand, value)
    return found


def _assignments(path: str) -> Iterator[tuple[str, str]]:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return
    content = data.decode("utf-16", "replace") if data.startswith(_BYTE_ORDER_MARKS) else text.from_bytes(data)
    for line in re.split("[\r\n]", content.removeprefix("\ufeff")):
        if "\0" not in line and (found := _ASSIGNMENT.fullmatch(line)):
            yield found[1], found[2] or found[3] or found[4] or ""
