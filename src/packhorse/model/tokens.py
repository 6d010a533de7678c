"""The form of a token: `ph_ID_SECRET_PIN`.

The id names it in lists. The pin is a hash of the cluster's certificate authority, so whoever holds a token can tell
the real head from an impostor with nothing else to go on.
"""

import hashlib
import re

from msgspec import Struct

AUTHORITY_NAME = "Packhorse cluster authority"

_TOKEN = re.compile("ph_([0-9a-z]{1,40})_([0-9a-f]{48})_([0-9a-f]{32})")


class TokenParts(Struct, frozen=True):
    id: str
    secret: str
    pin: str

    def __repr__(self) -> str:
        return f"<token {self.id}>"

    @property
    def text(self) -> str:
        return f"ph_{self.id}_{self.secret}_{self.pin}"

    @classmethod
    def parse(cls, text: str) -> "TokenParts | None":
        found = _TOKEN.fullmatch(text.strip())
        return cls(*found.groups()) if found else None


def pin_of(authority: str) -> str:
    """`authority` is in PEM form. White space does not count, so a copy made on another system still matches."""
    return hashlib.sha256("".join(authority.split()).encode()).hexdigest()[:32]
