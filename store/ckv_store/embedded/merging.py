"""Moving a guest's events to an account, in one transaction. valkey/lua/merging.lua has the same rules.

At equal times the account's events come first. An id that both users have counts once if the item, the type
and any times that both were given agree, and otherwise the guest's event gets a new id. Each event leaves
keyed hashes with the guest, which retention does not remove.
"""

from collections.abc import Sequence
from typing import Any

import apsw

from ckv_store.embedded import links
from ckv_store.embedded.database import in_groups, select
from ckv_store.embedded.erasure import Tombstones, announce
from ckv_store.events import MOST_MERGED_EVENTS, Action, HistoryVersion, Merged, TooManyEvents
from ckv_store.marks import NEVER, SOME_EVENTS, event_marks, id_mark

_COLUMNS = "time, item_id, event_type, event_id, given_time, received"


def merge(
    connection: apsw.Connection,
    tombstones: Tombstones,
    from_user_id: str,
    to_user_id: str,
    now: int,
    remembers: bool,
) -> Merged:
    """Unless it `remembers`, it leaves neither marks nor a link."""
    query = "SELECT user, seq FROM users WHERE user_id = ?"
    guest, seq = connection.execute(query, (from_user_id,)).get or (0, 0)
    source = "FROM events WHERE user = ? ORDER BY time, seq LIMIT ?"
    if not (rows := select(connection, _COLUMNS, source, (guest, MOST_MERGED_EVENTS + 1))):
        return Merged()
    if len(rows) > MOST_MERGED_EVENTS:
        raise TooManyEvents
    connection.execute("DELETE FROM events WHERE user = ?; DELETE FROM users WHERE user = ?", (guest,) * 2)
    marks, time = tombstones.marks, max(now, rows[-1][0])
    salt = marks.salt(from_user_id)
    account = _Account(connection, tombstones, to_user_id)
    erased_until, _ = tombstones.of_user(connection, from_user_id)  # A long deletion may be part way.
    kept = [row[-1] > erased_until and account.takes(row, salt) for row in rows]
    merged = account.write()
    announce(connection, marks.user(from_user_id))
    if remembers:
        left = [
            (mark, NEVER, time) if lives else (mark, SOME_EVENTS, 0)
            for (_, item_id, event_type, event_id, given, _), lives in zip(rows, kept, strict=True)
            for mark in event_marks(salt, event_id, item_id, given, event_type)
        ]
        tombstones.leave(connection, [(marks.user(from_user_id), SOME_EVENTS, seq), *left])
        links.add(connection, marks.user(to_user_id), marks.user(from_user_id), salt, time)
    return Merged(merged, sum(kept) - merged, len(rows) - sum(kept))


class _Account:
    def __init__(self, connection: apsw.Connection, tombstones: Tombstones, user_id: str) -> None:
        self._connection, self._user_id, self._salt = connection, user_id, tombstones.marks.salt(user_id)
        self._erased_until, seq = tombstones.of_user(connection, user_id)
        query = "SELECT user, seq, digest FROM users WHERE user_id = ?"
        number, seq, digest = connection.execute(query, (user_id,)).get or (0, seq, "")
        self._number: int = number  # 0 until they have an event.
        self._version = HistoryVersion(seq, bytes.fromhex(digest))
        self._rows: list[Sequence[Any]] = []

    def takes(self, row: Sequence[Any], guests_salt: bytes) -> bool:
        """Whether the account will have the event, be it new there or not."""
        time, item_id, event_type, event_id, given, received = row
        if self._erased_until != NEVER:
            marks = event_marks(self._salt, event_id, item_id, given, event_type)
            if time <= self._erased_until or any(map(self._is_deleted, marks)):
                return False
            # It may be coming back, from a user whom this one was merged into.
            self._connection.executemany("DELETE FROM tombstones WHERE hash = ?", [(m,) for m in marks])
        if own := self._stored(event_id):
            if own[:2] == (item_id, event_type) and (own[2] == given or None in (own[2], given)):
                return True
            if self._stored(event_id := id_mark(guests_salt, event_id).hex()):
                return True
        self._rows.append((time, item_id, event_type, event_id, given, received))
        return True

    def write(self) -> int:
        """The history grows as if by appends, so that the account's codes can catch up. Returns how many."""
        connection, first = self._connection, self._version.seq + 1
        if not self._rows:
            return 0
        if not self._number:
            values = self._user_id, first, self._erased_until
            connection.execute("INSERT INTO users VALUES (NULL, ?, 0, '', ?, ?)", values)
            self._number = connection.last_insert_rowid()
        numbered = list(enumerate(self._rows, first))
        for marks, group in in_groups([(self._number, row[0], seq, *row[1:]) for seq, row in numbered]):
            connection.execute(f"INSERT INTO events {marks}", group)
        seq, digest = self._version.after(Action(seq, *row[:3]) for seq, row in numbered)
        connection.execute(
            "UPDATE users SET seq = ?, digest = ? WHERE user = ?", (seq, digest.hex(), self._number)
        )
        return len(numbered)

    def _is_deleted(self, mark: bytes) -> bool:
        query = "SELECT 1 FROM tombstones WHERE hash = ? AND time != ?"
        return bool(self._connection.execute(query, (mark, NEVER)).get)

    def _stored(self, event_id: str) -> tuple[str, str, int | None] | None:
        query = "SELECT item_id, event_type, given_time FROM events INDEXED BY events_by_id"
        query += " WHERE user = ? AND event_id = ?"
        return self._connection.execute(query, (self._number, event_id)).get
