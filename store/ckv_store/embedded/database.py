"""A SQLite file: its format, settings, connections and transactions."""

import json
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import apsw

from ckv_store.embedded.checkpoints import Checkpointer
from ckv_store.embedded.damage import READ_ONLY, CommitCount, Damaged, OpenFiles, check_not_empty, translated
from ckv_store.embedded.directory import move_durably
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
    version: int  # The newest that can be read.
    schema: str  # Of version 1, at which every file starts.
    durable: bool  # Whether a commit waits for the disk, and is counted in the table `settings`.


def create_database(directory: Path, format: Format) -> None:
    """The file appears whole, so one that is empty or has no tables is known to be damaged."""
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as staging:
            staged = Path(staging, format.file_name).absolute()
            with closing(apsw.Connection(os.fspath(staged))) as connection:
                connection.pragma("synchronous", "off")
                connection.execute(format.schema)
                connection.pragma("application_id", int.from_bytes(format.application_id))
                connection.pragma("user_version", 1)
                connection.pragma("journal_mode", "wal")
            move_durably(staged, directory / format.file_name)
    except OSError as error:
        raise StoreError(f"cannot make {directory / format.file_name}: {error.strerror}") from error
    except apsw.Error as error:
        raise StoreError(f"cannot make {directory / format.file_name}: {translated(error)}") from error


class Database:
    """Gives each thread its own connection, so that readers never wait for the writer.

    Once it has met damage it refuses every write, since what it took might never be read back.
    """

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
        self._files: OpenFiles | None = None
        self._commits = CommitCount(self.path) if format.durable else None
        self._damage = ""
        try:
            check_not_empty(self.path)
            with self.reading() as connection:
                # Closing deletes the log. Whoever mends a store that is refused may want it.
                connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
                check_format(connection, format)
                if self._commits:
                    self._commits.check(connection)
                connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0)
                connection.pragma("journal_mode", "wal")
                self._checkpointer = Checkpointer(self.path, self._writer, self._failed)
            self._files = OpenFiles(self.path)
            if self._is_read_only():
                self._damage = READ_ONLY
        except StoreError as error:
            self.close()
            raise type(error)(f"cannot open {self.path}: {error}") from error

    def _connection(self) -> apsw.Connection:
        if (connection := getattr(self._local, "connection", None)) is None:
            if self._files:
                self._files.check()
            connection = apsw.Connection(
                os.fspath(self.path), apsw.SQLITE_OPEN_READWRITE, statementcachesize=512
            )
            self._connections.append(connection)
            connection.set_wal_hook(self._committed)
            connection.set_busy_timeout(_BUSY_TIMEOUT_MS)
            connection.pragma("synchronous", "full" if self._format.durable else "normal")
            connection.pragma("secure_delete", "on")
            connection.pragma("cell_size_check", "on")
            connection.pragma("temp_store", "memory")
            self._local.connection = connection
        return connection

    def _committed(self, connection: apsw.Connection, database: str, log_pages: int) -> int:
        return self._checkpointer.committed(connection, database, log_pages) if self._checkpointer else 0

    def _failed(self, error: Exception) -> StoreError:
        failure = error if isinstance(error, StoreError) else translated(error)
        if getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_WRITE and self._is_read_only():
            failure = Damaged(READ_ONLY)
        if isinstance(failure, Damaged) and failure.path is None:
            failure.path, self._damage = self.path, self._damage or str(failure)
        return failure

    @contextmanager
    def reading(self) -> Iterator[apsw.Connection]:
        """This thread's connection, with SQLite's errors translated."""
        try:
            yield self._connection()
        except Damaged as error:
            self._failed(error)
            raise
        except (apsw.Error, UnicodeDecodeError) as error:
            raise self._failed(error) from error

    @contextmanager
    def writing(self) -> Iterator[apsw.Connection]:
        """One transaction. When the block ends it is committed, and in the files that `path` names."""
        with self._writer, self.reading() as connection:
            self._refuse_if_damaged()
            changes, count = connection.total_changes(), 0
            connection.execute("BEGIN IMMEDIATE")
            try:
                yield connection
                if self._commits and connection.total_changes() != changes:
                    count = self._commits.advance(connection)
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
            assert self._files
            self._files.check()
            if self._commits and count:
                self._commits.record(count)

    def check(self) -> None:
        """Raises if damage has been met, or shows in the files' names, the first page or the last commit."""
        with self.reading() as connection:
            self._refuse_if_damaged()
            assert self._files
            self._files.check()
            if self._commits:
                connection.release_memory()  # So that it reads the files, and not its cache.
                self._commits.check(connection)

    def _refuse_if_damaged(self) -> None:
        if self._damage:
            raise Damaged(self._damage)

    def _is_read_only(self) -> bool:
        return self._files is not None and not self._files.writable()

    def superseded(self) -> bool:
        return self._files is not None and self._files.superseded()

    def wipe(self) -> bool:
        """Whether deleted rows have left the files. If not, they leave once no reader is in the way."""
        assert self._checkpointer
        wiped = self._checkpointer.wipe()
        with self.reading():
            self._refuse_if_damaged()
        return wiped

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()
        if self._checkpointer:
            self._checkpointer.close()
        if self._commits:
            self._commits.close()


def check_format(connection: apsw.Connection, format: Format) -> None:
    if connection.pragma("application_id") != int.from_bytes(format.application_id):
        raise Damaged("it is not a CollectiveKV store")
    if (version := connection.pragma("user_version")) > format.version:
        raise StoreError(
            f"it has format version {version}, and this release reads up to {format.version}; "
            "upgrade collectivekv"
        )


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
