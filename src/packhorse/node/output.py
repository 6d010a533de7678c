"""Captured output on the node: one file for each stream of a lease, kept only if a result cannot carry it all."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from packhorse.model.messages import Report

_CHUNK_BYTES = 256 * 1024
_BINARY: int = getattr(os, "O_BINARY", 0)
_Extents = dict[int, tuple[int, int | None]]
"""Where each sub-task's output begins and ends in the file. None is "still growing"."""


class OutputStore:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def create(self, lease: str, error_stream: bool) -> int:
        return os.open(self._path(lease, error_stream), os.O_WRONLY | os.O_CREAT | os.O_APPEND | _BINARY, 0o600)

    def drop_unsealed(self) -> None:
        """For a node whose leases cannot outlive its manager."""
        for path in self._folder.iterdir():
            if path.suffix != ".index" and not Path(f"{path}.index").exists():
                with suppress(OSError):
                    path.unlink()

    def seal(self, report: Report) -> None:
        """Keep or drop the files of a lease that has ended."""
        for error_stream in (False, True):
            path = self._path(report.lease, error_stream)
            streams = (result.stderr if error_stream else result.stdout for result in report.results)
            if any(stream and stream.cut for stream in streams):
                with suppress(OSError):  # Without the file or its index, the head falls back on the excerpts.
                    Path(f"{path}.index").write_bytes(msgspec.msgpack.encode(_extents(report, error_stream)))
                    continue
                with suppress(OSError):
                    os.unlink(f"{path}.index")
            with suppress(OSError):
                os.unlink(path)

    def read(self, lease: str, number: int, error_stream: bool, offset: int, live: Report | None) -> Iterator[bytes]:
        """A sub-task's output from `offset` on. `live` describes the lease if it has not ended."""
        path = self._path(lease, error_stream)
        with suppress(FileNotFoundError, KeyError, msgspec.DecodeError), open(path, "rb", buffering=0) as file:
            if live:
                begin, end = _extents(live, error_stream)[number]
            else:
                begin, end = msgspec.msgpack.decode(Path(f"{path}.index").read_bytes(), type=_Extents)[number]
            end = os.fstat(file.fileno()).st_size if end is None else end
            for position in range(begin + offset, end, _CHUNK_BYTES):
                file.seek(position)
                yield file.read(min(_CHUNK_BYTES, end - position))

    def prune(self, total_bytes: int, seconds: float) -> None:
        """Delete sealed output that is too old or, oldest first, too much."""
        sealed = []
        for index in self._folder.glob("*.index"):
            with suppress(FileNotFoundError):
                sealed.append((index.stat().st_mtime, index.with_suffix("").stat().st_size, index))
        kept, oldest = 0, time.time() - seconds
        for modified, size, index in sorted(sealed, reverse=True):
            kept += size
            if kept > total_bytes or modified < oldest:
                with suppress(PermissionError):  # Windows keeps a file that is being read.
                    index.with_suffix("").unlink(missing_ok=True)
                    index.unlink(missing_ok=True)

    def _path(self, lease: str, error_stream: bool) -> str:
        return f"{self._folder}/{lease}.{'err' if error_stream else 'out'}"


def _extents(report: Report, error_stream: bool) -> _Extents:
    extents: _Extents = {}
    position = 0
    for result in report.results:
        stream = result.stderr if error_stream else result.stdout
        extents[result.number] = position, (position := position + (stream.spooled if stream else 0))
    if report.running is not None:
        extents[report.running] = position, None
    return extents
