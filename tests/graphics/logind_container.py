"""Real systemd and logind in a private container. It borrows this machine's /usr, so there is nothing to build."""

import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path

import psutil

from packhorse.node.posix.graphics.console import new_authority
from tests.support.cluster import needs_program, wait_until

STATE = ("seats", "sessions", "users")
TARGET = """[Unit]
Wants=dbus.socket dbus.service systemd-logind.service
DefaultDependencies=no
"""
PAM = "account required pam_permit.so\nsession required pam_systemd.so\n"
# What a display manager does: it opens a session, starts a server, and runs the user's programs with its variables.
LOGIN = """
import ctypes, os, pwd, subprocess, sys

user, number, told, *settings = sys.argv[1:]
pam, handle, conversation = ctypes.CDLL("libpam.so.0"), ctypes.c_void_p(), (ctypes.c_void_p * 2)()
assert not pam.pam_start(b"desktop", user.encode(), conversation, ctypes.byref(handle))
if told:
    pam.pam_set_item(handle, 11, f":{number}".encode())
for setting in ["XDG_SESSION_TYPE=x11", *settings]:
    name, _, value = setting.encode().partition(b"=")
    pam.pam_set_item(handle, 4, value) if name == b"RHOST" else pam.pam_putenv(handle, setting.encode())
assert not pam.pam_open_session(handle, 0)
entry = pwd.getpwnam(user)
os.setgid(entry.pw_gid)
os.setuid(entry.pw_uid)
authority, (reader, writer) = f"{entry.pw_dir}/cookie-{number}", os.pipe()
server = ["Xvfb", f":{number}", "-auth", authority, "-displayfd", str(writer), "-noreset"]
subprocess.Popen([*server, "-screen", "0", f"{number}0x480x24"], pass_fds=[writer])
os.read(reader, 16)
variables = {"DISPLAY": f":{number}", "XAUTHORITY": authority}
if "XDG_SESSION_TYPE=wayland" in settings:
    variables["WAYLAND_DISPLAY"] = "wayland-1"
subprocess.run(["/bin/sh", "-c", ': > "$XAUTHORITY.ready"; exec sleep infinity'], env=variables)
"""
BOOT = """
for group in {groups}; do echo $$ > $group/cgroup.procs; done
mount -t tmpfs tmpfs /run
mount --bind -o ro /usr {root}/usr
exec systemd-nspawn -q -D {root} --register=no --keep-unit --private-network --link-journal=no --console=pipe \\
    --timezone=off --resolv-conf=off {binds} -b systemd.unit=desktops.target
"""
NODE = """
mount -t tmpfs tmpfs /run
mkdir /run/systemd /run/user
for each in {state}; do mkdir /run/systemd/$each; mount --bind {folder}/$each /run/systemd/$each; done
for each in {uids}; do install -d -o $each /run/user/$each; done
mkdir -p -m 1777 /tmp/.X11-unix
mount --bind {folder}/x11 /tmp/.X11-unix
exec "$@"
"""


class LogindContainer:
    """A node that is started under `node_prefix` has its sessions, and its displays' sockets, as its own."""

    def __init__(self, site, users):
        for program in ("systemd-nspawn", "dbus-daemon", "Xvfb"):
            needs_program(program)
        self._folder = folder = site.folder / "logind"
        root = self._make_root(folder / "root")
        for name in (*STATE, "x11"):
            (folder / name).mkdir()
        (folder / "x11").chmod(0o1777)
        uids = " ".join(str(pwd.getpwnam(user).pw_uid) for user in users)
        node = NODE.format(state=" ".join(STATE), folder=folder, uids=uids)
        self.node_prefix = ["unshare", "--mount", "sh", "-ec", node, "sh"]

        binds = [f"{folder}/{name}:/run/systemd/{name}" for name in STATE] + [f"{folder}/x11:/tmp/.X11-unix"]
        binds += [pwd.getpwnam(user).pw_dir for user in users]
        self._groups = [parent / site.folder.name for parent in _own_cgroups()]
        for group in self._groups:
            group.mkdir()
        groups, binds = " ".join(map(str, self._groups)), " ".join(f"--bind={each}" for each in binds)
        with (folder / "boot.log").open("wb") as log:
            words = "unshare", "--mount", "sh", "-ec", BOOT.format(groups=groups, root=root, binds=binds)
            self._process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._next_display = 60

    def wait_until_booted(self):
        def booted():
            assert self._process.poll() is None, (self._folder / "boot.log").read_text()
            return (self._folder / "seats/seat0").exists()

        wait_until(booted, "logind")

    def log_in(self, user, *settings, tells_display=True):
        """Returns the session's id and display. Its screen is ten times as wide as its display's number."""
        self._next_display = number = self._next_display + 1
        entry, before = pwd.getpwnam(user), self._sessions()
        cookie = Path(entry.pw_dir, f"cookie-{number}")
        cookie.touch(0o600)
        cookie.write_bytes(new_authority())
        os.chown(cookie, entry.pw_uid, entry.pw_gid)
        told = "yes" * tells_display
        self.run("systemd-run", "--quiet", "/usr/bin/python3", "/login.py", user, str(number), told, *settings)
        wait_until(Path(f"{cookie}.ready").exists, "the session")
        (session,) = self._sessions() - before
        return session, f":{number}"

    def log_out_all(self):
        if sessions := self._sessions():
            self.run("loginctl", "terminate-session", *sessions)
        wait_until(lambda: not self._sessions(), "the sessions to end")

    def run(self, *words):
        (init,) = psutil.Process(self._process.pid).children()
        subprocess.run(["nsenter", "--all", "--target", str(init.pid), *words], check=True, timeout=60)

    def close(self):
        for init in psutil.Process(self._process.pid).children() if self._process.poll() is None else ():
            init.send_signal(signal.SIGKILL)  # The kernel ends the rest of its namespace.
        self._process.wait(30)
        for group in self._groups:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)

    def _sessions(self):
        return {path.name for path in (self._folder / "sessions").iterdir() if "." not in path.name}

    def _make_root(self, root):
        for name in ("usr", "etc/pam.d", "etc/systemd/system", "var/lib", "tmp"):
            (root / name).mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        for name in ("passwd", "group", "os-release"):
            shutil.copy(f"/etc/{name}", root / "etc")
        (root / "etc/machine-id").write_text(os.urandom(16).hex() + "\n")
        for service in ("desktop", "systemd-user"):
            (root / "etc/pam.d" / service).write_text(PAM)
        (root / "etc/systemd/system/desktops.target").write_text(TARGET)
        # Nothing else is to start, least of all what this machine has installed for its own boot.
        for unit in ("sysinit.target", "basic.target"):
            (root / "etc/systemd/system" / unit).write_text("[Unit]\nDefaultDependencies=no\n")
            for wanted in Path("/usr/lib/systemd/system", f"{unit}.wants").glob("*"):
                (root / "etc/systemd/system" / wanted.name).symlink_to("/dev/null")
        (root / "login.py").write_text(LOGIN)
        return root


def _own_cgroups():
    """This process's groups in the hierarchies that systemd uses."""
    top = Path("/sys/fs/cgroup")
    mounts = {"name=systemd": top / "systemd", "": top / "unified" if (top / "unified").is_dir() else top}
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = (mounts[kind] / path.lstrip("/") for _, kind, path in lines if kind in mounts)
    return [group for group in groups if (group / "cgroup.procs").exists()]
