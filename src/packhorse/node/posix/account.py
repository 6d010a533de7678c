"""The user and system levels of a task's environment, as Linux keeps them."""

import os
import pwd
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from packhorse.model import text
from packhorse.node.environment import Account

_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(?:"(.*)"|'(.*)'|(.*?))\s*""")
_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::([-+])((?:[^{}]|\{\w+\})*))?\})")
_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")


def current_account() -> Account:
    uid = os.getuid()
    try:
        entry = pwd.getpwuid(uid)
        name, home, shell = entry.pw_name, entry.pw_dir, entry.pw_shell
    except KeyError:  # Containers often run under a uid that has no entry.
        name, home, shell = str(uid), os.environ.get("HOME", "/"), ""
    return Account(text.escape(name), text.escape(home), shell or "/bin/sh", f"S-1-22-1-{uid}")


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
