"""Writes the files that a node gives its tasks to read.

The node manager keeps each file, and an access control list lets the task's user read it. A user who owned the file
could write to it, and so fill the node's disk.
"""

import errno
import os
import struct

_LIST_ATTRIBUTE, _LIST_VERSION = "system.posix_acl_access", 2
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20
_ENTRY = struct.Struct("<HHi")
"""The kind, the rights and, for a named user, the uid."""


def write(path: str, data: bytes, mode: int, reader: int = -1) -> None:
    """Create the file, whole or not at all. The uid `reader` gets the owner's rights, except that to write."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.fchmod(file, mode)
        while data:
            data = data[os.write(file, data) :]
        if reader > 0:
            _admit(file, reader, mode >> 6)
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(file)


def _admit(file: int, reader: int, owners_rights: int) -> None:
    rights = owners_rights & ~os.W_OK
    entries = (
        (_OWNER, owners_rights, -1),
        (_USER, rights, reader),
        (_GROUP, 0, -1),
        (_MASK, rights, -1),
        (_OTHERS, 0, -1),
    )
    access_list = struct.pack("<I", _LIST_VERSION) + b"".join(_ENTRY.pack(*entry) for entry in entries)
    try:
        os.setxattr(file, _LIST_ATTRIBUTE, access_list)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        os.fchown(file, reader, -1)  # On a file system without such lists, nothing else keeps other users out.
