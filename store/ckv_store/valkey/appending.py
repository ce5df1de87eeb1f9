"""The write path: a batch's events and heads, as one script call for each user."""

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ckv_store.events import (
    LATE_EVENTS,
    RESERVED_PREFIX,
    SEPARATOR,
    Action,
    Advance,
    Event,
    Exchanged,
    HistoryVersion,
    Known,
    Outcome,
    Status,
    StoreError,
    sortable,
)
from ckv_store.marks import NEVER, Marks
from ckv_store.ordering import storing_order
from ckv_store.valkey import records, scripts
from ckv_store.valkey.keys import Layout
from ckv_store.valkey.shards import Shards

NOTHING = Known(0, 0)

_STATUSES = {ord(status.name[0]): status for status in Status}


def salt_of(marks: Marks, user_id: str) -> bytes:
    """Empty for a load-test user, who leaves no tombstone."""
    return b"" if user_id.startswith(RESERVED_PREFIX) else marks.salt(user_id)


def exchange(
    shards: Shards, layout: Layout, marks: Marks, events: Sequence[Event], known: Mapping[str, Known]
) -> Exchanged:
    event_ids = [event.event_id or secrets.token_hex(12) for event in events]
    positions: dict[str, list[int]] = defaultdict(list)
    for position in storing_order(events):
        positions[events[position].user_id].append(position)
    user_ids, commands = list({**positions, **known}), []
    for user_id in user_ids:
        user = layout.user(marks.user(user_id))
        values: list[object] = [*known.get(user_id, NOTHING), LATE_EVENTS]
        if user_id not in positions:
            commands.append(scripts.LOOK.of(user, *values))
            continue
        values += user_id, salt_of(marks, user_id)
        for position in positions[user_id]:
            _, item_id, given, own_id, event_type = events[position]
            text = item_id.encode() + SEPARATOR + event_type.encode()
            values += (
                sortable(NEVER if given is None else given),
                text,
                event_ids[position],
                int(bool(own_id)),
            )
        commands.append(scripts.APPEND.of(user, *values, ack=shards.address.ack))

    result = Exchanged([None] * len(events), {}, {})
    for user_id, reply in zip(user_ids, shards.attempt(commands), strict=True):
        if isinstance(reply, StoreError):
            result.failures[user_id] = reply
            continue
        version = HistoryVersion(reply[0], bytes.fromhex(reply[1].decode()))
        advance = result.advances[user_id] = Advance(
            version, version, [], sorted(map(records.action, reply[2]))
        )
        if user_id in positions:
            own = positions[user_id]
            for position, status in zip(
                own, _apply(advance, [events[n] for n in own], *reply[3:]), strict=True
            ):
                result.outcomes[position] = Outcome(status, event_ids[position])
    return result


def _apply(
    advance: Advance, events: list[Event], letters: bytes, seq: int, now: int, digest: bytes
) -> list[Status]:
    """Works out the actions that the script has stored."""
    statuses = [_STATUSES[letter] for letter in letters]
    for (_, item_id, given, _, event_type), status in zip(events, statuses, strict=True):
        if status is Status.ACCEPTED:
            seq += 1
            advance.actions.append(
                Action(seq, now if given is None else min(given, now), item_id, event_type)
            )
    if advance.actions:
        advance.after = HistoryVersion(seq, bytes.fromhex(digest.decode()))
    return statuses
