"""A daemon's log, in lines of text, or of JSON."""

import json
import logging
import os
from datetime import UTC, datetime

from packhorse.model.errors import InvalidRequest

_STANDARD = vars(logging.makeLogRecord({})).keys() | {"message", "asctime"}


def start(handler: logging.Handler | None = None) -> None:
    """The first call decides where the log goes; by default, to standard error."""
    logging.basicConfig(handlers=[handler := handler or logging.StreamHandler()])
    handler.setFormatter(_chosen_format())
    logging.getLogger("packhorse").setLevel(logging.INFO)
    logging.raiseExceptions = False  # The log may be on the disk that is full.


def _chosen_format() -> logging.Formatter:
    match os.environ.get("PACKHORSE_LOG_FORMAT", "").strip().lower():
        case "" | "text":
            return logging.Formatter("%(asctime)s %(levelname)s %(message)s")
        case "json":
            return _JsonLines()
        case other:
            raise InvalidRequest(f"PACKHORSE_LOG_FORMAT cannot be {other[:40]!r}. Expected text or json.")


class _JsonLines(logging.Formatter):
    """Whatever a call passes as `extra` becomes a field."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        } | {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)
