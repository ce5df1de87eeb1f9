"""Noticing what SQLite does not: files that go from under it, and a log that has lost its end."""

import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import apsw

from ckv_store.events import StoreError

SECTOR = 512  # Every page size is a multiple of it.
READ_ONLY = "the store's files are read-only; mend their permissions, and restart"
_COUNT = struct.Struct(">4sBQ")
_COUNT_FORMAT = (b"CKVN", 1)


class Damaged(StoreError):
    """Trying again will not help: the files need mending, restoring or discarding."""

    path: Path | None = None  # The database's, once it has passed through `Database`.


def translated(error: Exception) -> StoreError:
    if isinstance(error, apsw.FullError):
        return StoreError("the store's disk is full")
    if isinstance(error, apsw.ReadOnlyError):
        return Damaged(READ_ONLY)
    if isinstance(error, apsw.CorruptError | apsw.NotADBError):
        return Damaged(f"the store is damaged ({error}); restore a backup")
    if isinstance(error, UnicodeDecodeError):
        return Damaged("the store is damaged (it holds text that is not UTF-8); restore a backup")
    if getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_SHORT_READ:
        return Damaged("the store is damaged (a file is cut short); restore a backup")
    if isinstance(error, apsw.IOError):
        return StoreError("the store's disk failed a read or write; it may be full, or over a quota")
    if isinstance(error, apsw.BusyError):
        return StoreError("the store is locked by another writer")
    return StoreError(f"the store failed: {error}")


def files_of(database: Path) -> list[Path]:
    """The database first, then its write-ahead log and that log's index."""
    return [database.with_name(database.name + suffix) for suffix in ("", "-wal", "-shm")]


def check_not_empty(database: Path) -> None:
    """SQLite would take such a file for a new database, and delete its log."""
    try:
        size = database.stat().st_size
    except OSError as error:
        raise Damaged(f"{database.name} cannot be found: {error.strerror}") from error
    if size < SECTOR:
        raise Damaged(f"it has been cut to {size} bytes; restore a backup")


class OpenFiles:
    """SQLite goes on writing to a file that has been removed or replaced, and reports success."""

    def __init__(self, database: Path) -> None:
        self._paths = [os.fspath(path) for path in files_of(database)]
        self._inodes = [found and found.st_ino for found in self._found()]
        self._sectors = 0  # The database never shrinks.

    def check(self) -> None:
        least, files = self._sectors, self._found()
        for path, inode, found in zip(self._paths, self._inodes, files, strict=True):
            if not found or found.st_ino != inode:
                raise Damaged(f"the store's {os.path.basename(path)} was removed or replaced while in use")
        assert files[0]
        if (sectors := files[0].st_size // SECTOR) < least:
            raise Damaged("the store is damaged (its file was cut short while in use); restore a backup")
        self._sectors = sectors

    def writable(self) -> bool:
        return all(os.access(path, os.W_OK, effective_ids=True) for path in self._paths)

    def superseded(self) -> bool:
        """Whether another database has taken this one's path."""
        found = self._found()[0]
        return found is not None and found.st_ino != self._inodes[0]

    def _found(self) -> list[os.stat_result | None]:
        files: list[os.stat_result | None] = []
        for path in self._paths:
            try:
                files.append(os.stat(path))
            except OSError:
                files.append(None)
        return files


class CommitCount:
    """The number of commits, in the database and again in a file beside it.

    After a crash SQLite keeps a damaged log only up to the damage, and takes a missing one for empty. The
    file shows that loss. It is written after each commit and never synced, so it is never ahead of a sound
    database. If it is itself lost or damaged, it counts as zero.
    """

    def __init__(self, database: Path) -> None:
        self._path = database.with_name(f"{database.name}-commits")
        self._descriptor: int | None = None

    @staticmethod
    def advance(connection: apsw.Connection) -> int:
        return connection.execute(
            "INSERT INTO settings VALUES ('commits', 1)"
            " ON CONFLICT DO UPDATE SET value = value + 1 RETURNING value"
        ).get

    def record(self, count: int) -> None:
        data = _COUNT.pack(*_COUNT_FORMAT, count)
        with suppress(OSError):  # The commit stands.
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            os.pwrite(self._descriptor, data + zlib.crc32(data).to_bytes(4), 0)

    def check(self, connection: apsw.Connection) -> None:
        recorded = self._recorded()  # First, since others may be committing.
        stored = connection.execute("SELECT value FROM settings WHERE name = 'commits'").get or 0
        if not isinstance(stored, int) or stored < recorded:
            raise Damaged(
                "the store has lost its newest writes, as when its -wal file is damaged or removed; "
                f"restore a backup, or remove {self._path} to go on with what is left"
            )

    def _recorded(self) -> int:
        with suppress(OSError), open(self._path, "rb") as file:
            data, checksum = file.read(_COUNT.size), file.read(4)
            if zlib.crc32(data).to_bytes(4) == checksum and _COUNT.unpack(data)[:2] == _COUNT_FORMAT:
                return _COUNT.unpack(data)[2]
        return 0

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
