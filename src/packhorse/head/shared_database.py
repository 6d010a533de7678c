"""Ties a head's folder to a PostgreSQL database. The first head moves its cluster in, and others fetch its keys."""

from pathlib import Path

from sqlalchemy import URL, inspect

from packhorse.head.auth.tls import JOB_TOKEN_KEY
from packhorse.head.backup import DATABASE, KEYS
from packhorse.model.errors import WrongState
from packhorse.store import database, leader_lock, postgres, schema, transfer
from packhorse.store.documents import Collection
from packhorse.system.files import write_private

URL_FILE = "database.url"

_KEYS = Collection("keys", bytes)


def url_of(folder: Path) -> URL | None:
    try:
        return postgres.parse((folder / URL_FILE).read_text())
    except FileNotFoundError:
        return None


def keys_in(url: URL) -> dict[str, bytes]:
    """The cluster's keys by file name. There are none if the database holds no cluster."""
    with postgres.transaction(url) as connection:
        leader_lock.check_server(connection)
        return _KEYS.items(connection) if inspect(connection).has_table(schema.documents.name) else {}


def share(folder: Path, url: URL, keys: dict[str, bytes], *, set_up: bool) -> None:
    """Make this one more head of the cluster that has these keys. A folder that is `set_up` must be one already."""
    if set_up and not (url_of(folder) and keys.get(JOB_TOKEN_KEY) == (folder / JOB_TOKEN_KEY).read_bytes()):
        raise WrongState(
            f"The database {postgres.show(url)} holds a cluster, and {folder} has one of its own. "
            "To move this one, name an empty database. To make this a standby of that one, move the folder aside."
        )
    if not set_up:
        for name, content in keys.items():
            write_private(folder / name, content)
    _remember(folder, url)


def move_in(folder: Path, url: URL, *, network_file_system: bool) -> Path:
    """Copy the folder's SQLite cluster to an empty database, all or nothing. Returns where the old file now is."""
    if url_of(folder):
        raise WrongState(
            f"The database {postgres.show(url)} holds no cluster. Copy the present one there with pg_dump."
        )
    engine = database.open_database(folder / DATABASE, network_file_system=network_file_system, set_up=True)
    with engine.begin() as source, postgres.transaction(url) as target:
        if not leader_lock.try_lock(target) or set(inspect(target).get_table_names()) & schema.metadata.tables.keys():
            raise WrongState(f"The database {postgres.show(url)} is not empty. Packhorse needs one of its own.")
        database.migrate(target, postgres.show(url))
        transfer.copy_all(source, target)
        for name in KEYS:
            if (folder / name).exists():
                _KEYS.put(target, name, (folder / name).read_bytes())
    engine.dispose()
    _remember(folder, url)
    return (folder / DATABASE).rename(folder / f"{DATABASE}.moved")


def _remember(folder: Path, url: URL) -> None:
    if url != url_of(folder):
        write_private(folder / URL_FILE, url.render_as_string(hide_password=False).encode())
