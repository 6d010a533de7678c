"""Nests runners in cgroups (version 2), job then runner, where the node manager is allowed to make them.

Runners end their own tasks. A cgroup catches what they cannot: a process that took another user's identity, or one
whose runner and fork server were both killed.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


class Cgroups:
    def __init__(self, folder: Path) -> None:
        """`folder` is the node's own. It remembers the root, as a restarted node manager may sit in another cgroup."""
        memo = folder / "cgroup"
        remembered = memo.read_text() if memo.exists() else ""
        self._root = remembered if os.path.isdir(remembered) else _make_root(folder)
        memo.write_text(self._root)

    def create(self, runner: str, beside: str = "") -> str:
        """A cgroup for a runner: in the job of the cgroup `beside`, or else in a new job's. Empty if none can be."""
        if not self._root:
            return ""
        path = f"{os.path.dirname(beside) or f'{self._root}/job-{runner}'}/{runner}"
        try:
            os.makedirs(path)
        except OSError:
            return ""
        return path

    def find(self, runner: str) -> list[str]:
        return [str(path) for path in Path(self._root).glob(f"*/{runner}")] if self._root else []

    def kill_all(self) -> None:
        if self._root:
            kill(self._root)

    def tidy(self, *, keep_root: bool) -> None:
        """Remove the cgroups that are empty."""
        if self._root:
            for path, _, _ in os.walk(self._root, topdown=False):
                if not (keep_root and path == self._root):
                    with suppress(OSError):
                        os.rmdir(path)


def kill(cgroup: str) -> None:
    with suppress(OSError):
        Path(cgroup, "cgroup.kill").write_bytes(b"1")


def remove(cgroup: str) -> bool:
    """Remove a runner's cgroup, and its job's with the last one. False while a process is in it."""
    try:
        os.rmdir(cgroup)
    except OSError:
        for nested, _, _ in os.walk(cgroup, topdown=False):  # A task that is root may have made some.
            with suppress(OSError):
                os.rmdir(nested)
        if os.path.exists(cgroup):
            return False
    with suppress(OSError):
        os.rmdir(os.path.dirname(cgroup))
    return True


def own_cgroup() -> Path | None:
    with suppress(OSError):
        mounts = (line.split() for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines())
        mount = next((fields[1] for fields in mounts if fields[2] == "cgroup2"), None)
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if mount and line.startswith("0::"):
                return Path(mount + line[3:])
    return None


def _make_root(folder: Path) -> str:
    own = own_cgroup()
    if own is None:
        return ""
    root = own / f"packhorse-{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
    with suppress(OSError):
        root.mkdir(exist_ok=True)
        if (root / "cgroup.kill").exists():
            return str(root)
        root.rmdir()
    return ""
