"""Which guests were merged into each account, by their marks, so that its deletions reach them too.

A merged event leaves marks among its guest's tombstones, with the time NEVER, and the merge's time in place
of a sequence number. They refuse a retry as any mark does. But they are not deletions: a restore leaves them
behind with the merge, and the event may be merged back.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import apsw

from ckv_store.embedded.schema import LINKS, TO_VERSION_2
from ckv_store.marks import NEVER, SOME_EVENTS, content_mark, id_mark


def add(connection: apsw.Connection, account: bytes, guest: bytes, salt: bytes, time: int) -> None:
    """The guest's own guests go with their events."""
    if not _exist(connection):
        connection.execute(TO_VERSION_2 * (connection.execute("PRAGMA user_version").get < 2) + LINKS)
    connection.execute("UPDATE OR REPLACE links SET account = ? WHERE account = ?", (account, guest))
    connection.execute("DELETE FROM links WHERE account = ?1 AND guest = ?1", (account,))
    connection.execute("REPLACE INTO links VALUES (?, ?, ?, ?)", (account, guest, time, salt))


def take(connection: apsw.Connection, account: bytes) -> list[tuple[bytes, int]]:
    """Removes an account's links, and returns each one's guest and time."""
    query = "DELETE FROM links WHERE account = ? RETURNING guest, time"
    return list(connection.execute(query, (account,))) if _exist(connection) else []


def delete_originals(
    connection: apsw.Connection, account: bytes, event_ids: Sequence[str], contents: Sequence[Sequence[Any]]
) -> None:
    """Turns the marks that these events left with guests into deletions. `contents` are those with a time."""
    query = "SELECT DISTINCT salt FROM links WHERE account = ?"
    marks: list[bytes] = []
    for (salt,) in list(connection.execute(query, (account,))) if _exist(connection) else ():
        marks += (id_mark(salt, event_id) for event_id in event_ids)
        marks += (content_mark(salt, *content) for content in contents)
    for event_id in event_ids if marks else ():
        with suppress(ValueError):
            marks.append(bytes.fromhex(event_id))  # An event whose id was taken is named after its mark.
    connection.executemany(
        "UPDATE tombstones SET time = ? WHERE hash = ? AND time = ?",
        [(SOME_EVENTS, mark, NEVER) for mark in marks],
    )


def every(connection: apsw.Connection) -> Iterable[tuple[bytes, bytes, int]]:
    """Each one's account, guest and time."""
    return connection.execute("SELECT account, guest, time FROM links") if _exist(connection) else ()


def drop_deleted(connection: apsw.Connection) -> None:
    """After a restore: those of the accounts that have been deleted since."""
    if _exist(connection):
        connection.execute(
            "DELETE FROM links WHERE time <= (SELECT time FROM tombstones WHERE hash = links.account)"
        )


def _exist(connection: apsw.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_schema WHERE name = 'links'").get)
