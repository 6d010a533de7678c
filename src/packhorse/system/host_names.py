"""This machine's name. Every command imports this, so it loads `socket` only where it must."""

import os
import sys


def host_name() -> str:
    return full_host_name().partition(".")[0] or "localhost"


def full_host_name() -> str:
    if sys.platform == "win32":
        import socket

        return socket.gethostname().lower()
    return os.uname().nodename.lower()
