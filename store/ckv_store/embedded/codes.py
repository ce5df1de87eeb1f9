"""Saved codes, in a file of their own: they never wait for events, hold them up, or enter a backup."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import apsw

from ckv_store.embedded.damage import Damaged
from ckv_store.embedded.database import Database, Format, create_database
from ckv_store.embedded.directory import discard, sole_maker
from ckv_store.embedded.schema import CODES, PROMPT_CODES
from ckv_store.events import PromptCodes, SavedCodes

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Codes = TypeVar("Codes", SavedCodes, PromptCodes)


class CodeFile:
    """Whenever it is found damaged, it is discarded, and the call goes on with an empty one.

    Other processes then find that their file has been replaced, and open the new one.
    """

    def __init__(self, directory: Path, format: Format, user_hash: Callable[[str], bytes]) -> None:
        self._directory, self._format, self._hash = directory.absolute(), format, user_hash
        self._changed = threading.Condition()
        self._users = 0  # Threads that are using the database.
        self._unfit: Damaged | None = None
        self._database: Database | None = None
        with self._borrowed():
            pass

    def save(self, codes: Sequence[Codes], allowed: Callable[[Codes], bool], capacity_bytes: int) -> None:
        """`allowed` is asked under this file's write lock, which `drop` needs too."""

        def write(database: Database) -> None:
            with database.writing() as connection:
                for user_id, _, model, data in filter(allowed, codes):
                    connection.execute("DELETE FROM codes WHERE user_hash = ?", (self._hash(user_id),))
                    if _make_room(connection, capacity_bytes - len(data)):
                        connection.execute(
                            "INSERT INTO codes VALUES (NULL, ?, ?, ?)", (self._hash(user_id), model, data)
                        )

        self._use(write)

    def load(self, user_ids: Sequence[str], model: str) -> list[bytes | None]:
        def read(database: Database) -> list[bytes | None]:
            database.check()  # A file that another process has discarded may hold deleted users' codes.
            with database.reading() as connection:
                query = "SELECT data FROM codes WHERE user_hash = ? AND model = ? AND typeof(data) = 'blob'"
                return [connection.execute(query, (self._hash(u), model)).get for u in user_ids]

        return self._use(read)

    def latest(self, count: int) -> list[bytes]:
        """The users' hashes, from the last saved."""

        def read(database: Database) -> list[bytes]:
            with database.reading() as connection:
                rows = connection.execute("SELECT user_hash FROM codes ORDER BY age DESC LIMIT ?", (count,))
                return [user_hash for (user_hash,) in rows]

        return self._use(read)

    def drop(self, user_hashes: Sequence[bytes]) -> None:
        def write(database: Database) -> None:
            with database.writing() as connection:
                connection.executemany(
                    "DELETE FROM codes WHERE user_hash = ?", [(each,) for each in user_hashes]
                )

        self._use(write)

    def wipe(self) -> bool:
        return self._use(Database.wipe)

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _use(self, work: Callable[[Database], Result]) -> Result:
        with self._borrowed() as database:
            try:
                return work(database)
            except Damaged as error:
                if error.path != database.path:  # It came from the events.
                    raise
                self._unfit = error
        with self._borrowed() as database:
            return work(database)

    @contextmanager
    def _borrowed(self) -> Iterator[Database]:
        with self._changed:
            self._changed.wait_for(lambda: not (self._unfit and self._users))
            if self._unfit or not self._database:
                self._database = self._reopened()
            database = self._database
            self._users += 1
        try:
            yield database
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def _reopened(self) -> Database:
        old, error = self._database, self._unfit
        self._database = self._unfit = None
        path = self._directory / self._format.file_name
        if old:
            error = None if old.superseded() else error
            old.close()
        with sole_maker(self._directory):
            if not error and path.exists():
                try:
                    return Database(self._directory, self._format)
                except Damaged as found:
                    error = found
            if error:
                log.warning("discarding %s, which cannot be used; its codes will be made again", path)
            discard(path)
            create_database(self._directory, self._format)
            return Database(self._directory, self._format)


def _make_room(connection: apsw.Connection, most_bytes: int) -> bool:
    used = "SELECT (page_count - freelist_count) * page_size"
    used += " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    while connection.execute(used).get > most_bytes:
        connection.execute("DELETE FROM codes WHERE age IN (SELECT age FROM codes ORDER BY age LIMIT 4)")
        if not connection.changes():
            return False
    return True


def discard_codes(directory: Path) -> None:
    for format in (CODES, PROMPT_CODES):
        discard(directory / format.file_name)
