"""The SQLite file: its schema, settings, connections and transactions."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import apsw

from ckv_store.events import StoreError

FILE_NAME = "events.sqlite"
FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"CKVS")
_OLDEST_SAFE_SQLITE = (3, 51, 3)  # Older ones can lose a commit that races with a checkpoint.
_BUSY_TIMEOUT_MS = 10_000

_SCHEMA = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value ANY) STRICT, WITHOUT ROWID;
CREATE TABLE users (
    user INTEGER PRIMARY KEY, user_id TEXT NOT NULL UNIQUE, seq INTEGER NOT NULL, digest BLOB NOT NULL
) STRICT;
CREATE TABLE events (
    user INTEGER NOT NULL, seq INTEGER NOT NULL, time INTEGER NOT NULL,
    item_id TEXT NOT NULL, event_type TEXT NOT NULL,
    event_id TEXT NOT NULL, given_time INTEGER, received INTEGER NOT NULL,
    PRIMARY KEY (user, seq)
) STRICT, WITHOUT ROWID;
CREATE UNIQUE INDEX events_by_id ON events (user, event_id);
CREATE INDEX events_by_time ON events (user, time, seq);
CREATE TABLE tombstones (
    hash BLOB PRIMARY KEY, time INTEGER NOT NULL, seq INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
"""


class Database:
    """Gives each thread its own connection, so that readers never wait for the writer."""

    def __init__(self, directory: Path) -> None:
        if tuple(map(int, apsw.sqlite_lib_version().split("."))) < _OLDEST_SAFE_SQLITE:
            raise StoreError(f"SQLite {apsw.sqlite_lib_version()} can lose commits; upgrade apsw to 3.51.3")
        self.path = directory / FILE_NAME
        self._local = threading.local()
        self._connections: list[apsw.Connection] = []
        self._writer = threading.Lock()
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(f"cannot create the store directory {directory}: {error.strerror}") from error
        try:
            self._prepare()
        except StoreError as error:
            self.close()
            raise StoreError(f"cannot open {self.path}: {error}") from error

    def _prepare(self) -> None:
        with self.reading() as connection:
            if not connection.execute("SELECT count(*) FROM sqlite_schema").get:
                connection.pragma("journal_mode", "wal")
                self._create()
            if connection.pragma("application_id") != _APPLICATION_ID:
                raise StoreError("it is not a CollectiveKV store")
            if (version := connection.pragma("user_version")) > FORMAT_VERSION:
                raise StoreError(
                    f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                    "upgrade collectivekv"
                )

    def _create(self) -> None:
        with self.writing() as connection:
            if connection.pragma("user_version"):  # Another process was first.
                return
            connection.execute(_SCHEMA)
            connection.execute("INSERT INTO settings VALUES ('tombstone_key', ?)", (secrets.token_bytes(32),))
            connection.pragma("application_id", _APPLICATION_ID)
            connection.pragma("user_version", FORMAT_VERSION)

    def _connection(self) -> apsw.Connection:
        if (connection := getattr(self._local, "connection", None)) is None:
            connection = apsw.Connection(str(self.path))
            self._connections.append(connection)
            connection.set_busy_timeout(_BUSY_TIMEOUT_MS)
            connection.pragma("synchronous", "full")
            connection.pragma("secure_delete", "on")
            self._local.connection = connection
        return connection

    @contextmanager
    def reading(self) -> Iterator[apsw.Connection]:
        """This thread's connection, with SQLite's errors translated."""
        try:
            yield self._connection()
        except apsw.FullError as error:
            raise StoreError("the store's disk is full") from error
        except apsw.BusyError as error:
            raise StoreError("the store is locked by another writer") from error
        except apsw.Error as error:
            raise StoreError(f"the store failed: {error}") from error

    @contextmanager
    def writing(self) -> Iterator[apsw.Connection]:
        """One transaction, synced to disk when the block ends."""
        with self._writer, self.reading() as connection:
            connection.execute("BEGIN IMMEDIATE")
            try:
                yield connection
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")

    def empty_log(self) -> bool:
        """Truncates the write-ahead log, which keeps old pages. False if a reader is in the way."""
        with self._writer, self.reading() as connection:
            connection.set_busy_timeout(1000)
            try:
                return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
            finally:
                connection.set_busy_timeout(_BUSY_TIMEOUT_MS)

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()
