"""A backup: one tar file with the database, the keys and the head's own settings."""

import os
import secrets
import shutil
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection

from packhorse.head.auth.revocations import RevocationLog
from packhorse.head.node_pools.controller import POOLS
from packhorse.model.api import JobStop
from packhorse.model.errors import InvalidRequest, WrongState
from packhorse.model.spec.states import JobState
from packhorse.scheduler import events
from packhorse.scheduler.core import Scheduler
from packhorse.store import access, backup, recovery, writes
from packhorse.store.database import open_database
from packhorse.system.files import write_private

DATABASE = "packhorse.db"
KEYS = ("authority.crt", "authority.key", "job-tokens.key")
_COMPANIONS = (*KEYS, "head.json")
_IN_DOUBT = "The head was restored from a backup, and a task that is not rerunnable may have started since it was made."


def create(connection: Connection, folder: Path, descriptor: int) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, open(descriptor, "wb", closefd=False) as file:
        backup.copy(connection, Path(scratch, DATABASE))
        with tarfile.open(fileobj=file, mode="w") as archive:
            archive.add(Path(scratch, DATABASE), DATABASE)
            for name in _COMPANIONS:
                if (folder / name).exists():
                    archive.add(folder / name, name)


def restore(source: Path, folder: Path) -> bool:
    """Make `folder`, which must not exist, from a backup. It appears only if all of it could be read.

    Returns whether the tokens and the nodes' credentials could be kept.
    """
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir(0o700)
        try:
            with tarfile.open(source) as archive:
                for member in archive:
                    if member.name in (DATABASE, *_COMPANIONS) and (content := archive.extractfile(member)):
                        with open(os.open(draft / member.name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                            shutil.copyfileobj(content, file)
                            file.flush()
                            os.fsync(file.fileno())
        except (tarfile.TarError, EOFError):
            raise InvalidRequest(f"{source} is not a whole backup.") from None
        if not all((draft / name).exists() for name in (DATABASE, "head.json")):
            raise InvalidRequest(f"{source} is not a backup of a system-wide head.")
        engine = open_database(draft / DATABASE, set_up=True)
        with engine.begin() as connection:
            _cancel_what_may_have_run(connection)
            tokens_kept = _revoke_again(connection, RevocationLog(folder))
            mark = folder.with_name("head.restored")
            last_job_id = backup.prepare_restored(connection, int(mark.read_text()) if mark.exists() else 0)
        engine.dispose()
        write_private(mark, str(last_job_id).encode())
        draft.rename(folder)
    return tokens_kept


def _revoke_again(connection: Connection, log: RevocationLog) -> bool:
    """Revoke what has been revoked since the backup. If that is not known, revoke everything and return False."""
    entries = log.read(connection)
    if entries is None:
        access.revoke_all(connection)
        return False
    for token_id, expire_time in entries:
        if expire_time:
            access.expire_token(connection, token_id, expire_time)
        else:
            access.revoke_token(connection, token_id)
    # The credential of a borrowed node ends with its allocation, which the log does not follow.
    for pool in POOLS.items(connection).values():
        for allocation in pool.allocations.values():
            for node in allocation.nodes:
                access.revoke_node(connection, node)
    return True


def _cancel_what_may_have_run(connection: Connection) -> None:
    """What the backup shows as waiting may have run since, and only its owner can tell."""
    snapshot, now = recovery.load_snapshot(connection), events.Instant(time.monotonic(), time.time())
    doubtful = [
        stored.job.id
        for stored in snapshot.jobs
        if stored.job.state in (JobState.QUEUED, JobState.RUNNING)
        and any(task.spec.rerunnable is False and not task.state.ended for task, _ in stored.tasks)
    ]
    scheduler = Scheduler(snapshot, secrets.token_hex(6), now)
    for job_id in doubtful:
        with suppress(WrongState):  # It has ended with its parent.
            scheduler.handle(events.StopJob(job_id, "restore", JobState.CANCELED, JobStop(message=_IN_DOUBT)), now)
    writes.write(connection, scheduler.flush().changes, {})
