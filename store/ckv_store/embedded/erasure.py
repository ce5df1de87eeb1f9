"""Removing events, and the tombstones that keep them from coming back."""

import secrets
from collections.abc import Sequence
from typing import Any

import apsw

from ckv_store.embedded import links
from ckv_store.embedded.database import in_groups, select
from ckv_store.events import KEPT_DELETIONS, STEP_EVENTS, Event
from ckv_store.marks import NEVER, SOME_EVENTS, Marks, content_mark, event_marks, id_mark

_COLUMNS = "time, seq, event_id, item_id, given_time, event_type"


class Tombstones:
    """A deleted user leaves a keyed hash of their id, with the time of the deletion.

    An event given an earlier time is then refused. An event with no time, or a future one, would look new
    when it is retried, so each of those leaves marks of its own. So does an event that is deleted singly.
    """

    def __init__(self, connection: apsw.Connection) -> None:
        self.marks = Marks(connection.execute("SELECT value FROM settings WHERE name = 'tombstone_key'").get)

    def of_user(self, connection: apsw.Connection, user_id: str) -> tuple[int, int]:
        """(time, seq), with the time NEVER if there is none."""
        query = "SELECT time, seq FROM tombstones WHERE hash = ?"
        return connection.execute(query, (self.marks.user(user_id),)).get or (NEVER, 0)

    def names(self, connection: apsw.Connection, event: Event) -> bool:
        """Whether the event has a tombstone of its own, or predates its user's.

        The user's row may not show that: a guest's tombstone is set by their mark alone.
        """
        if event.time is not None and event.time <= self.of_user(connection, event.user_id)[0]:
            return True
        salt = self.marks.salt(event.user_id)
        if event.event_id:
            mark = id_mark(salt, event.event_id)
        elif event.time is not None:
            mark = content_mark(salt, event.item_id, event.time, event.event_type)
        else:
            return False
        return bool(connection.execute("SELECT 1 FROM tombstones WHERE hash = ?", (mark,)).get)

    def leave(self, connection: apsw.Connection, rows: list[tuple[bytes, int, int]]) -> None:
        for marks, values in in_groups(rows):
            connection.execute(
                f"INSERT INTO tombstones {marks} ON CONFLICT DO UPDATE"
                " SET time = max(time, excluded.time), seq = max(seq, excluded.seq)",
                values,
            )


def remove_oldest(
    connection: apsw.Connection,
    user_id: str,
    until: int,
    tombstones: Tombstones | None,
    erased_at: int = NEVER,
) -> int:
    """Removes up to STEP_EVENTS of the user's events with times up to `until`, and returns how many.

    With `erased_at` it is a deletion, and they can never be stored again. Without `tombstones` nothing is
    remembered, not even the sequence number.
    """
    user = _number(connection, user_id)
    source = "FROM events WHERE user = ? AND time <= ? ORDER BY time, seq LIMIT ?"
    if rows := select(connection, _COLUMNS, source, (user, until, STEP_EVENTS)):
        connection.execute(
            "DELETE FROM events WHERE user = ? AND (time, seq) <= (?, ?)", (user, *rows[-1][:2])
        )
    _settle(connection, user_id, rows, tombstones, erased_at)
    return len(rows)


def remove_named(
    connection: apsw.Connection, user_id: str, event_ids: Sequence[str], tombstones: Tombstones | None
) -> int:
    """An id that is not stored gets a tombstone too, since its event may still be on its way."""
    user, rows = _number(connection, user_id), []
    for marks, values in in_groups([(event_id,) for event_id in set(event_ids)]):
        source = (
            f"FROM ({marks}) CROSS JOIN events INDEXED BY events_by_id ON user = ? AND event_id = column1"
        )
        rows += select(connection, _COLUMNS, source, (*values, user))
    connection.executemany(
        "DELETE FROM events WHERE user = ? AND time = ? AND seq = ?", [(user, *row[:2]) for row in rows]
    )
    if tombstones:
        salt = tombstones.marks.salt(user_id)
        tombstones.leave(connection, [(id_mark(salt, event_id), SOME_EVENTS, 0) for event_id in event_ids])
        contents = [(item_id, given, kind) for *_, item_id, given, kind in rows if given is not None]
        links.delete_originals(connection, tombstones.marks.user(user_id), event_ids, contents)
    _settle(connection, user_id, rows, tombstones, SOME_EVENTS)
    return len(rows)


def bury_guests(connection: apsw.Connection, user_id: str, tombstones: Tombstones) -> list[bytes]:
    """Leaves a deleted account's guests as if each had been deleted at their merge. Returns their marks."""
    guests = links.take(connection, tombstones.marks.user(user_id))
    tombstones.leave(connection, [(mark, time, 0) for mark, time in guests])
    return [mark for mark, _ in guests]


def announce(connection: apsw.Connection, mark: bytes) -> None:
    """Tells other processes that what they hold of this user may be void."""
    connection.execute("INSERT INTO deletions VALUES (NULL, ?)", (mark.hex(),))
    connection.execute("DELETE FROM deletions WHERE number <= last_insert_rowid() - ?", (KEPT_DELETIONS,))


def _number(connection: apsw.Connection, user_id: str) -> int:
    return connection.execute("SELECT user FROM users WHERE user_id = ?", (user_id,)).get or 0


def _settle(
    connection: apsw.Connection,
    user_id: str,
    removed: list[Any],
    tombstones: Tombstones | None,
    erased_at: int,
) -> None:
    """Brings the user's row and tombstones into line with a removal."""
    user, seq = connection.execute("SELECT user, seq FROM users WHERE user_id = ?", (user_id,)).get or (0, 0)
    emptied = (
        bool(removed) and not connection.execute("SELECT 1 FROM events WHERE user = ? LIMIT 1", (user,)).get
    )
    if emptied:
        connection.execute("DELETE FROM users WHERE user = ?", (user,))
    elif removed:  # A version that no cached or saved state has, or can reach.
        seq += 1
        connection.execute(
            "UPDATE users SET seq = ?1, floor = ?1, digest = ?2 WHERE user = ?3",
            (seq, secrets.token_hex(16), user),
        )
    if not tombstones or not (emptied or erased_at != NEVER):
        return
    marks = []
    if erased_at != NEVER:
        connection.execute(
            "UPDATE users SET erased_until = max(erased_until, ?) WHERE user = ?", (erased_at, user)
        )
        salt = tombstones.marks.salt(user_id)
        for _, _, event_id, item_id, given, event_type in removed:
            if given is None or given > erased_at:
                marks += event_marks(salt, event_id, item_id, given, event_type)
    own = (tombstones.marks.user(user_id), erased_at, seq)
    tombstones.leave(connection, [own, *((mark, SOME_EVENTS, 0) for mark in marks)])
