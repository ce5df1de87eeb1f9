"""The write path: one transaction's events, in a fixed number of statements."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import apsw

from ckv_store.embedded.database import in_groups, select
from ckv_store.embedded.erasure import Tombstones
from ckv_store.events import Action, Advance, Event, HistoryVersion, Outcome, Status, Written
from ckv_store.marks import NEVER
from ckv_store.ordering import storing_order


@dataclass(slots=True)
class User:
    number: int | None  # None until their first event is accepted.
    seq: int
    erased_until: int
    advance: Advance


def find_users(connection: apsw.Connection, user_ids: Iterable[str]) -> dict[str, User]:
    """Those who have events."""
    users = {}
    for marks, values in in_groups([(user_id,) for user_id in user_ids]):
        source = f"FROM ({marks}) CROSS JOIN users ON user_id = column1"
        for user_id, number, seq, digest, erased_until in select(
            connection, "user_id, user, seq, digest, erased_until", source, values
        ):
            version = HistoryVersion(seq, bytes.fromhex(digest))
            users[user_id] = User(number, seq, erased_until, Advance(version, version, []))
    return users


def append(connection: apsw.Connection, tombstones: Tombstones, events: Sequence[Event], now: int) -> Written:
    users = find_users(connection, {event.user_id for event in events})
    stored = _stored_items(connection, users, events)
    outcomes, rows = {}, []
    for position in storing_order(events):
        user_id, item_id, given, event_id, event_type = event = events[position]
        if (user := users.get(user_id)) is None:
            erased_until, seq = tombstones.of_user(connection, user_id)
            user = users[user_id] = User(
                None, seq, erased_until, Advance(HistoryVersion(), HistoryVersion(), [])
            )
        event_id = event_id or secrets.token_hex(12)
        if user.erased_until != NEVER and (
            (given is not None and given <= user.erased_until) or tombstones.names(connection, event)
        ):
            status = Status.ERASED
        elif (earlier := stored.get((user.number, event_id))) is not None:
            status = Status.DUPLICATE if earlier == item_id else Status.CONFLICT
        else:
            status = Status.ACCEPTED
            user.seq += 1
            if user.number is None:
                user.number = _add_user(connection, user_id, user)
            time = now if given is None or given > now else given
            user.advance.actions.append(Action(user.seq, time, item_id, event_type))
            rows.append((user.number, time, user.seq, item_id, event_type, event_id, given, now))
            stored[user.number, event_id] = item_id
        outcomes[position] = Outcome(status, event_id)
    for marks, values in in_groups(rows):
        connection.execute(f"INSERT INTO events {marks}", values)
    _move_heads(connection, users.values())
    advances = {user_id: user.advance for user_id, user in users.items()}
    return Written([outcomes[position] for position in range(len(events))], advances)


def _stored_items(
    connection: apsw.Connection, users: dict[str, User], events: Sequence[Event]
) -> dict[tuple[Any, str], str]:
    """The item of each of these events that is already stored, by user number and event id."""
    named = [(users[e.user_id].number, e.event_id) for e in events if e.event_id and e.user_id in users]
    return {
        (number, event_id): item_id
        for marks, values in in_groups(named)
        for number, event_id, item_id in select(
            connection,
            "user, event_id, item_id",
            f"FROM ({marks}) CROSS JOIN events INDEXED BY events_by_id"
            " ON user = column1 AND event_id = column2",
            values,
        )
    }


def _add_user(connection: apsw.Connection, user_id: str, user: User) -> int:
    connection.execute(
        "INSERT INTO users VALUES (NULL, ?, 0, '', ?, ?)", (user_id, user.seq, user.erased_until)
    )
    return connection.last_insert_rowid()


def _move_heads(connection: apsw.Connection, users: Iterable[User]) -> None:
    rows = []
    for user in users:
        if (advance := user.advance).actions:
            advance.after = advance.before.after(advance.actions)
            rows.append((user.number, user.seq, advance.after.digest.hex()))
    for marks, values in in_groups(rows):
        connection.execute(
            f"UPDATE users SET seq = column2, digest = column3 FROM ({marks}) WHERE user = column1", values
        )
