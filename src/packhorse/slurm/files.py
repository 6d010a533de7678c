"""Reads scripts and configuration files, which may have been saved on Windows."""

import codecs
import re


def decode(data: bytes) -> str:
    """Bytes that are not UTF-8 are kept as they are. So is a carriage return, unless the first line ends in one."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    return re.sub(r"\r+\n|\r", "\n", text) if re.match(r"[^\n]*\r", text) else text
