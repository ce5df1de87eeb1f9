"""A SQLite file: its format, settings, connections and transactions."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import apsw

from ckv_store.embedded.checkpoints import Checkpointer
from ckv_store.events import StoreError

# Before 3.51.3 a commit that races with a checkpoint can be lost. And 3.51.3 itself leaves copies of rows in
# the unallocated part of rebalanced pages, where `secure_delete` never finds them. 3.55 leaves none.
_OLDEST_SAFE_SQLITE = (3, 55, 0)
_BUSY_TIMEOUT_MS = 10_000
_ROWS_PER_STATEMENT = 64


@dataclass(frozen=True)
class Format:
    file_name: str
    application_id: bytes
    version: int
    schema: str
    durable: bool  # Whether a commit waits for the disk.


class Database:
    """Gives each thread its own connection, so that readers never wait for the writer."""

    def __init__(self, directory: Path, format: Format) -> None:
        if tuple(map(int, apsw.sqlite_lib_version().split("."))) < _OLDEST_SAFE_SQLITE:
            raise StoreError(
                f"SQLite {apsw.sqlite_lib_version()} cannot be trusted to erase; upgrade apsw to 3.55"
            )
        self.path, self._format = directory.absolute() / format.file_name, format
        self._local = threading.local()
        self._connections: list[apsw.Connection] = []
        self._writer = threading.Lock()
        self._checkpointer: Checkpointer | None = None
        try:
            with self.reading() as connection:
                self._prepare(connection)
                self._checkpointer = Checkpointer(self.path, self._writer)
        except StoreError as error:
            self.close()
            raise StoreError(f"cannot open {self.path}: {error}") from error

    def _prepare(self, connection: apsw.Connection) -> None:
        if not connection.execute("SELECT count(*) FROM sqlite_schema").get:
            connection.pragma("journal_mode", "wal")
            with self.writing():
                if not connection.pragma("user_version"):  # Unless another process was first.
                    connection.execute(self._format.schema)
                    connection.pragma("application_id", int.from_bytes(self._format.application_id))
                    connection.pragma("user_version", self._format.version)
        check_format(connection, self._format)
        connection.pragma("journal_mode", "wal")

    def _connection(self) -> apsw.Connection:
        if (connection := getattr(self._local, "connection", None)) is None:
            connection = apsw.Connection(os.fspath(self.path), statementcachesize=512)
            self._connections.append(connection)
            connection.set_wal_hook(self._committed)
            connection.set_busy_timeout(_BUSY_TIMEOUT_MS)
            connection.pragma("synchronous", "full" if self._format.durable else "normal")
            connection.pragma("secure_delete", "on")
            connection.pragma("temp_store", "memory")
            self._local.connection = connection
        return connection

    def _committed(self, connection: apsw.Connection, database: str, log_pages: int) -> int:
        return self._checkpointer.committed(connection, database, log_pages) if self._checkpointer else 0

    @contextmanager
    def reading(self) -> Iterator[apsw.Connection]:
        """This thread's connection, with SQLite's errors translated."""
        try:
            yield self._connection()
        except apsw.Error as error:
            raise translated(error) from error

    @contextmanager
    def writing(self) -> Iterator[apsw.Connection]:
        """One transaction, committed when the block ends."""
        with self._writer, self.reading() as connection:
            connection.execute("BEGIN IMMEDIATE")
            try:
                yield connection
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")

    def wipe(self) -> bool:
        """Whether deleted rows have left the files. If not, they leave once no reader is in the way."""
        assert self._checkpointer
        return self._checkpointer.wipe()

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()
        if self._checkpointer:
            self._checkpointer.close()


def check_format(connection: apsw.Connection, format: Format) -> None:
    if connection.pragma("application_id") != int.from_bytes(format.application_id):
        raise StoreError("it is not a CollectiveKV store")
    if (version := connection.pragma("user_version")) > format.version:
        raise StoreError(
            f"it has format version {version}, and this release reads up to {format.version}; "
            "upgrade collectivekv"
        )


def translated(error: apsw.Error) -> StoreError:
    if isinstance(error, apsw.FullError):
        return StoreError("the store's disk is full")
    if isinstance(error, apsw.IOError):
        return StoreError("the store's disk failed a read or write; it may be full, or over a quota")
    if isinstance(error, apsw.BusyError):
        return StoreError("the store is locked by another writer")
    return StoreError(f"the store failed: {error}")


# Python gives up its interpreter lock for each statement and each row, and a busy server is slow to hand
# it back. So these two move many rows at a time.


def select(connection: apsw.Connection, columns: str, rest: str, values: Sequence[Any] = ()) -> list[Any]:
    """The rows of `SELECT columns rest`, as lists. `columns` are plain names, of text or numbers."""
    query = f"SELECT json_group_array(json_array({columns})) FROM (SELECT {columns} {rest})"
    return json.loads(connection.execute(query, values).get)


def in_groups(rows: Sequence[Sequence[Any]]) -> Iterator[tuple[str, list[Any]]]:
    """A `VALUES` clause and its values, for each group of rows."""
    for first in range(0, len(rows), _ROWS_PER_STATEMENT):
        group = rows[first : first + _ROWS_PER_STATEMENT]
        marks = f"({','.join('?' * len(group[0]))})"
        yield f"VALUES {','.join([marks] * len(group))}", list(chain.from_iterable(group))
