"""Moves the write-ahead log into the database file, on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import apsw

from ckv_store.embedded.damage import Damaged

log = logging.getLogger(__name__)

_DUE_PAGES = 8192
_FEW_PAGES = 256  # Writers are held up while the last of the log is moved, so that part must be small.
_READER_WAIT_MS = 20
_WIPE_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.0)
_RETRY_SECONDS = 1.0


class Checkpointer:
    """Left to itself, SQLite would make some request's commit do this."""

    def __init__(self, path: Path, writer: threading.Lock, failed: Callable[[Exception], Exception]) -> None:
        """`failed` hears of each error, and says what it means."""
        self._failed, self._damaged = failed, False
        self._connection = apsw.Connection(str(path), apsw.SQLITE_OPEN_READWRITE)
        self._connection.set_busy_timeout(10_000)
        self._connection.pragma("synchronous", "full")
        self._connection.execute("SELECT count(*) FROM sqlite_schema").fetchall()  # Opens the log.
        self._connection.set_busy_timeout(_READER_WAIT_MS)
        self._writer, self._busy = writer, threading.Lock()
        self._due, self._closing = threading.Event(), threading.Event()
        self._owed = True  # The last process may have stopped between a deletion and its wipe.
        self._thread = threading.Thread(target=self._run, name="ckv-checkpoint", daemon=True)
        self._thread.start()

    def committed(self, connection: apsw.Connection, database: str, log_pages: int) -> int:
        """SQLite's hook, which replaces its own automatic checkpoints."""
        if log_pages >= _DUE_PAGES:
            self._due.set()
        return apsw.SQLITE_OK

    def wipe(self) -> bool:
        """Empties the log, which keeps old pages. If that cannot be done now, it is done when it can."""
        for pause in _WIPE_PAUSES:
            if self._checkpoint(wipe=True):
                return True
            if self._damaged:
                break
            time.sleep(pause)
        return False

    def close(self) -> None:
        self._closing.set()
        self._due.set()
        self._thread.join()
        self._connection.close(force=True)

    def _run(self) -> None:
        while True:
            due = self._due.wait(_RETRY_SECONDS)
            if self._closing.is_set():
                return
            if (due or self._owed) and not self._checkpoint(wipe=False):
                self._closing.wait(_RETRY_SECONDS)
            if not self._closing.is_set():
                self._due.clear()

    def _checkpoint(self, *, wipe: bool) -> bool:
        with self._busy:
            self._owed |= wipe
            try:
                if not self._catch_up():
                    return False
                with self._writer:
                    mode = apsw.SQLITE_CHECKPOINT_TRUNCATE if self._owed else apsw.SQLITE_CHECKPOINT_RESTART
                    self._connection.wal_checkpoint("main", mode)
            except apsw.BusyError:
                return False
            except apsw.Error as error:
                if not self._damaged:
                    log.warning("cannot checkpoint the store: %s", error)
                self._damaged = isinstance(self._failed(error), Damaged)
                return False
            self._owed = False
            return True

    def _catch_up(self) -> bool:
        """Moves most of the log while writers go on. False if a long reader, such as a backup, pins it."""
        before = 0
        for _ in range(4):
            pages, moved = self._connection.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_PASSIVE)
            if moved - before < _FEW_PAGES:
                return pages - moved < _FEW_PAGES
            before = moved
        return True
