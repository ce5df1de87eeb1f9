"""Saved codes, in a file of their own: they never wait for events, hold them up, or enter a backup."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import apsw

from ckv_store.embedded.database import Database, Format
from ckv_store.embedded.schema import CODES, PROMPT_CODES
from ckv_store.events import PromptCodes, SavedCodes, StoreError

log = logging.getLogger(__name__)

_DAMAGE = (apsw.CorruptError, apsw.NotADBError)


class CodeFile:
    def __init__(self, directory: Path, format: Format, user_hash: Callable[[str], bytes]) -> None:
        self._hash = user_hash
        try:
            self._database = Database(directory, format)
        except StoreError as error:
            if not isinstance(error.__cause__ and error.__cause__.__cause__, _DAMAGE):
                raise
            log.warning("discarding the saved codes: %s", error)
            _discard(directory, format)
            self._database = Database(directory, format)

    def save(self, codes: Iterable[SavedCodes | PromptCodes], capacity_bytes: int) -> None:
        """`codes` is read under this file's write lock, which `drop` needs too."""
        with self._database.writing() as connection:
            for user_id, _, model, data in codes:
                connection.execute("DELETE FROM codes WHERE user_hash = ?", (self._hash(user_id),))
                if _make_room(connection, capacity_bytes - len(data)):
                    connection.execute(
                        "INSERT INTO codes VALUES (NULL, ?, ?, ?)", (self._hash(user_id), model, data)
                    )

    def load(self, user_id: str, model: str) -> bytes | None:
        with self._database.reading() as connection:
            query = "SELECT data FROM codes WHERE user_hash = ? AND model = ?"
            return connection.execute(query, (self._hash(user_id), model)).get

    def drop(self, user_ids: Iterable[str]) -> None:
        with self._database.writing() as connection:
            connection.executemany(
                "DELETE FROM codes WHERE user_hash = ?", [(self._hash(u),) for u in user_ids]
            )

    def wipe(self) -> bool:
        return self._database.wipe()

    def close(self) -> None:
        self._database.close()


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
        _discard(directory, format)


def _discard(directory: Path, format: Format) -> None:
    for file in directory.glob(f"{format.file_name}*"):
        file.unlink()
