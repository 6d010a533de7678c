"""Accounts, and the user and system levels of a task's environment, as Linux keeps them."""

import grp
import json
import os
import pwd
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache

from msgspec.structs import replace

from packhorse.model import text
from packhorse.node.environment import Account, Identity
from packhorse.node.posix.process import processes
from packhorse.node.refusals import LaunchError

_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(?:"(.*)"|'(.*)'|(.*?))\s*""")
_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::([-+])((?:[^{}]|\{\w+\})*))?\})")
_SETTLED_SECONDS = 5
"""A file that is younger could change again within the same tick of its file system's clock."""


def current_account() -> Account:
    uid = os.getuid()
    try:
        return _account(pwd.getpwuid(uid))
    except KeyError:  # Containers often run under a uid that has no entry.
        return _account(pwd.struct_passwd((str(uid), "", uid, 0, "", os.environ.get("HOME", "/"), "")))


def identity(user: str) -> Identity | None:
    try:
        entry = pwd.getpwnam(text.unescape(user))
    except (KeyError, ValueError):
        return current_identity() if user == current_account().name else None
    return Identity(entry.pw_uid, entry.pw_gid, group_name(entry.pw_gid))


def become(user: str, group: str | None = None, *, keep_root: bool = False) -> Account:
    """Take on the user's identity, in a group as `Work.group` names it.

    With `keep_root`, root stays the saved user, which no executed program inherits.
    """
    own = current_account()
    if user in (own.name, ""):
        if group is not None:
            _change_own_group(own.name, group)
        return own
    if os.getuid():
        raise LaunchError(f"its node manager is not root, so it runs jobs as {own.name} only, and not as {user}.")
    try:
        entry = pwd.getpwnam(text.unescape(user))
    except (KeyError, ValueError):
        raise LaunchError(f"this node has no account named {user}.") from None
    gid = _gid(group) if group else entry.pw_gid
    if group and gid not in os.getgrouplist(entry.pw_name, entry.pw_gid):
        raise LaunchError(f"it was submitted in the group {group}, and on this node {user} is no member of that.")
    try:
        os.initgroups(entry.pw_name, entry.pw_gid)
        os.setresgid(gid, gid, gid)
        os.setresuid(entry.pw_uid, entry.pw_uid, 0 if keep_root else entry.pw_uid)
    except OSError as error:
        raise LaunchError(f"cannot switch to the account {user}: {error.strerror}.") from None
    processes.forbid_inspection()
    return replace(_account(entry), name=user)  # A directory service may spell the name otherwise.


def _change_own_group(user: str, group: str) -> None:
    usual = identity(user)
    gid = _gid(group) if group else usual.gid if usual else os.getegid()
    try:
        os.setresgid(gid, gid, gid)
    except OSError:
        raise LaunchError(
            f"it was submitted in the group {group_name(gid)}, but its node manager runs in {group_name(os.getegid())} "
            "and is not root. After `packhorse down`, the next command starts a personal cluster in its own group."
        ) from None


def _gid(group: str) -> int:
    with suppress(KeyError, ValueError):
        return grp.getgrnam(text.unescape(group)).gr_gid
    if group.isascii() and group.isdigit() and int(group) < 2**32 - 1:
        return int(group)
    raise LaunchError(f"it was submitted in the group {group}, which this node lacks.")


def group_name(gid: int) -> str:
    with suppress(KeyError):
        return text.escape(grp.getgrgid(gid).gr_name)
    return str(gid)


def current_identity() -> Identity:
    return Identity(os.getuid(), os.getgid(), group_name(os.getgid()))


@contextmanager
def root_for_the_last_time() -> Iterator[None]:
    """Be root if `become` kept that possible, and afterwards the user for good."""
    (uid, _, saved), gid = os.getresuid(), os.getgid()
    if saved == uid:
        yield
        return
    # The user chose the folder and the mask, and neither may steer what root does.
    os.setresuid(0, 0, 0)
    folder, mask = os.open("/proc/self/cwd", os.O_PATH), os.umask(0o022)
    try:
        os.setresgid(0, 0, 0)
        os.chdir("/")
        yield
    finally:
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        processes.forbid_inspection()
        os.umask(mask)
        with suppress(OSError):  # A task may have closed its own folder before its epilogs run.
            os.fchdir(folder)
        os.close(folder)


def _account(entry: pwd.struct_passwd) -> Account:
    name, home = text.escape(entry.pw_name), text.escape(entry.pw_dir)
    return Account(name, home, entry.pw_shell or "/bin/sh", f"S-1-22-1-{entry.pw_uid}")


def system_variables(path: str = "/etc/environment") -> dict[str, str]:
    """Every lease needs these, so the file is read again only if it may have changed."""
    try:
        found = os.stat(path)
    except OSError:
        return {}
    is_settled = time.time() - found.st_ctime > _SETTLED_SECONDS
    return dict(_known_assignments(path, (found.st_ino, found.st_ctime_ns)) if is_settled else _assignments(path))


@lru_cache(1)
def _known_assignments(path: str, _version: tuple[int, int]) -> list[tuple[str, str]]:
    return _assignments(path)


def user_variables(home: str, below: Mapping[str, str]) -> dict[str, str]:
    """Reads `~/.config/environment.d/*.conf`, where a value may refer to earlier ones and to those `below`."""
    folder = os.path.join(text.unescape(home), ".config/environment.d")
    found: dict[str, str] = {}
    if not os.access(folder, os.F_OK):  # Few users have one, and this is cheaper than an exception.
        return found

    def expand(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        value = found.get(name, below.get(name, ""))
        other = _REFERENCE.sub(expand, reference[4] or "")
        if reference[3] == "+":
            return other if value else ""
        return value or other

    with suppress(OSError):
        for file in sorted(name for name in os.listdir(folder) if name.endswith(".conf")):
            for name, value in _assignments(os.path.join(folder, file)):
                found[name] = _REFERENCE.sub(expand, value)
    return found


def _assignments(path: str) -> list[tuple[str, str]]:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return []
    try:
        content = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise LaunchError(
            f"{text.escape(path)} looks like {error.encoding}, but is damaged at byte {error.start}."
        ) from None
    lines = re.split("[\r\n]", text.from_bytes(content.encode(errors="surrogateescape")))
    matches = (_ASSIGNMENT.fullmatch(line) for line in lines if "\0" not in line)
    return [(found[1], found[2] or found[3] or found[4] or "") for found in matches if found]
