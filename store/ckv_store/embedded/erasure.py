"""Removing events, and the tombstones that keep them from coming back."""

import hashlib
import secrets

import apsw

from ckv_store.embedded.database import in_groups, select
from ckv_store.embedded.schema import NEVER

FOREVER = 2**62

STEP_EVENTS = 1000
"""How many events one transaction removes, so that a long history holds up no other writer."""


class Tombstones:
    """A deleted user leaves a keyed hash of their id, with the time of the deletion.

    An event given an earlier time is then refused. An event with no time, or a future one, would look new
    when it is retried, so each of those leaves a keyed hash of its own id.
    """

    def __init__(self, connection: apsw.Connection) -> None:
        self.key = connection.execute("SELECT value FROM settings WHERE name = 'tombstone_key'").get

    def hash(self, *ids: str) -> bytes:
        text = "".join(f"{len(part)} {part}" for part in ids)
        return hashlib.blake2b(text.encode(), digest_size=16, key=self.key).digest()

    def find(self, connection: apsw.Connection, *ids: str) -> tuple[int, int]:
        """(time, seq), with the time NEVER if there is none."""
        query = "SELECT time, seq FROM tombstones WHERE hash = ?"
        return connection.execute(query, (self.hash(*ids),)).get or (NEVER, 0)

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
    user, seq = connection.execute("SELECT user, seq FROM users WHERE user_id = ?", (user_id,)).get or (0, 0)
    rows = select(
        connection,
        "time, seq, event_id, given_time",
        "FROM events WHERE user = ? AND time <= ? ORDER BY time, seq LIMIT ?",
        (user, until, STEP_EVENTS),
    )
    emptied = False
    if rows:
        connection.execute(
            "DELETE FROM events WHERE user = ? AND (time, seq) <= (?, ?)", (user, *rows[-1][:2])
        )
        if emptied := not connection.execute("SELECT 1 FROM events WHERE user = ? LIMIT 1", (user,)).get:
            connection.execute("DELETE FROM users WHERE user = ?", (user,))
        else:  # A head that no cached or saved state has, or can reach.
            connection.execute(
                "UPDATE users SET seq = ?1, floor = ?1, digest = ?2, erased_until = max(erased_until, ?3)"
                " WHERE user = ?4",
                (seq + 1, secrets.token_hex(16), erased_at, user),
            )
    if tombstones and (emptied or erased_at != NEVER):
        marks = [(tombstones.hash(user_id), erased_at, seq)]
        if erased_at != NEVER:
            undated = (event_id for _, _, event_id, given in rows if given is None or given > erased_at)
            marks += [(tombstones.hash(user_id, event_id), erased_at, 0) for event_id in undated]
        tombstones.leave(connection, marks)
    return len(rows)
