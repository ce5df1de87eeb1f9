"""The embedded event store."""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import apsw

from ckv_store.database import Database
from ckv_store.events import RESERVED_PREFIX, Action, Advance, Event, Head, Outcome, Status, Tail, Written

_USER = "(SELECT user FROM users WHERE user_id = ?)"
_ACTIONS = f"SELECT seq, time, item_id, event_type FROM events WHERE user = {_USER}"


@dataclass
class _Appending:
    """One user's state within a transaction."""

    user: int | None  # None until their first event is accepted.
    seq: int
    erased_until: int | None
    advance: Advance


class SqliteStore:
    """Implements `Store`. Several processes may share one directory, on a local disk."""

    def __init__(self, directory: Path) -> None:
        self._database = Database(directory)
        self._clock = 0
        with self._database.reading() as connection:
            self._key = connection.execute("SELECT value FROM settings WHERE name = 'tombstone_key'").get

    def append(self, events: Sequence[Event]) -> Written:
        users: dict[str, _Appending] = {}
        outcomes = []
        with self._database.writing() as connection:
            now = self._now()
            for event in events:
                if event.user_id not in users:
                    users[event.user_id] = self._begin(connection, event.user_id)
                outcomes.append(self._insert(connection, users[event.user_id], event, now))
            for state in users.values():
                if (advance := state.advance).actions:
                    advance.after = advance.before.after(advance.actions)
                    connection.execute(
                        "UPDATE users SET seq = ?, digest = ? WHERE user = ?", (*advance.after, state.user)
                    )
        return Written(outcomes, {user_id: state.advance for user_id, state in users.items()})

    def _begin(self, connection: apsw.Connection, user_id: str) -> _Appending:
        user, seq, digest, erased_until, erased_seq = connection.execute(
            "SELECT user, users.seq, digest, time, tombstones.seq FROM (SELECT 1)"
            " LEFT JOIN users ON user_id = ? LEFT JOIN tombstones ON hash = ?",
            (user_id, self._hash(user_id)),
        ).get
        head = Head() if user is None else Head(seq, digest)
        return _Appending(user, max(head.seq, erased_seq or 0), erased_until, Advance(head, head, []))

    def _insert(self, connection: apsw.Connection, state: _Appending, event: Event, now: int) -> Outcome:
        event_id = event.event_id or secrets.token_hex(12)
        if state.erased_until is not None and self._was_erased(connection, event, state.erased_until):
            return Outcome(Status.ERASED, event_id)
        if state.user is None:
            connection.execute("INSERT INTO users VALUES (NULL, ?, 0, x'')", (event.user_id,))
            state.user = connection.last_insert_rowid()
        when = now if event.time is None else min(event.time, now)
        action = Action(state.seq + 1, when, event.item_id, event.event_type)
        connection.execute(
            "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (user, event_id) DO NOTHING",
            (state.user, *action, event_id, event.time, now),
        )
        if not connection.changes():
            stored = connection.execute(
                "SELECT item_id FROM events WHERE user = ? AND event_id = ?", (state.user, event_id)
            ).get
            return Outcome(Status.DUPLICATE if stored == event.item_id else Status.CONFLICT, event_id)
        state.seq += 1
        state.advance.actions.append(action)
        return Outcome(Status.ACCEPTED, event_id)

    def _was_erased(self, connection: apsw.Connection, event: Event, erased_until: int) -> bool:
        if event.time is not None and event.time <= erased_until:
            return True
        tombstone = self._hash(event.user_id, event.event_id)
        return bool(connection.execute("SELECT 1 FROM tombstones WHERE hash = ?", (tombstone,)).get)

    def heads(self, user_ids: Sequence[str]) -> list[Head]:
        with self._database.reading() as connection:
            return [_head(connection, user_id) for user_id in user_ids]

    def between(self, user_id: str, after_seq: int, until_seq: int) -> list[Action]:
        with self._database.reading() as connection:
            query = f"{_ACTIONS} AND seq > ? AND seq <= ? ORDER BY seq"
            return [Action(*row) for row in connection.execute(query, (user_id, after_seq, until_seq))]

    def tail(self, user_id: str, count: int, counts: Callable[[str, str], bool]) -> Tail:
        with self._database.reading() as connection, connection:
            head = _head(connection, user_id)
            cursor: Any = connection.execute(f"{_ACTIONS} ORDER BY time DESC, seq DESC", (user_id,))
            actions = [Action(*row) for row in islice((r for r in cursor if counts(r[2], r[3])), count)]
            cursor.close()
            items = {action.item_id for action in actions}
            if len(actions) == count:
                query = f"SELECT DISTINCT item_id, event_type FROM events WHERE user = {_USER}"
                items.update(
                    item for item, kind in connection.execute(query, (user_id,)) if counts(item, kind)
                )
        return Tail(head, actions[::-1], list(items))

    def delete_user(self, user_id: str) -> bool:
        personal = not user_id.startswith(RESERVED_PREFIX)
        with self._database.writing() as connection:
            if personal:
                self._leave_tombstones(connection, user_id)
            connection.execute(f"DELETE FROM events WHERE user = {_USER}", (user_id,))
            connection.execute("DELETE FROM users WHERE user_id = ?", (user_id,))
        return not personal or self._database.empty_log()

    def _leave_tombstones(self, connection: apsw.Connection, user_id: str) -> None:
        """One for the user, and one for each event whose given time would not betray a retry as old."""
        now = self._now()
        undated = connection.execute(
            f"SELECT event_id FROM events WHERE user = {_USER} AND (given_time IS NULL OR given_time > ?)",
            (user_id, now),
        )
        rows = [(self._hash(user_id, event_id), now, 0) for (event_id,) in undated]
        rows.append((self._hash(user_id), now, _head(connection, user_id).seq))
        connection.executemany(
            "INSERT INTO tombstones VALUES (?, ?, ?) ON CONFLICT DO UPDATE"
            " SET time = max(time, excluded.time), seq = max(seq, excluded.seq)",
            rows,
        )

    def close(self) -> None:
        self._database.close()

    def _hash(self, *ids: str) -> bytes:
        text = "".join(f"{len(part)} {part}" for part in ids)
        return hashlib.blake2b(text.encode(), digest_size=16, key=self._key).digest()

    def _now(self) -> int:
        """Never steps back, so that a clock correction cannot reorder this process's events."""
        self._clock = max(self._clock, time.time_ns() // 1000)
        return self._clock


def _head(connection: apsw.Connection, user_id: str) -> Head:
    return Head(*connection.execute("SELECT seq, digest FROM users WHERE user_id = ?", (user_id,)).get or ())
