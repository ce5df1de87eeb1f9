"""An event as a member of its user's sorted set, where the order of bytes is the order of the history.

time (8) | seq (6) | received (8) | given time (8, zero if none) | item FF type FF event id
"""

from ckv_store.events import SEPARATOR, Action, Entry, sortable
from ckv_store.marks import FOREVER, NEVER

_PLACE_BYTES = 14
_TEXT = 30
_LAST_SEQ = 2**48 - 1


def pack(entry: Entry, given: int | None, received: int) -> bytes:
    times = sortable(received) + sortable(NEVER if given is None else given)
    text = SEPARATOR.join(part.encode() for part in (entry.item_id, entry.event_type, entry.event_id))
    return sortable(entry.time) + entry.seq.to_bytes(6) + times + text


def action(record: bytes) -> Action:
    item_id, event_type, _ = record[_TEXT:].split(SEPARATOR)
    seq, time = int.from_bytes(record[8:_PLACE_BYTES]), int.from_bytes(record[:8]) + NEVER
    return Action(seq, time, item_id.decode(), event_type.decode())


def entry(record: bytes) -> Entry:
    seq, time, item_id, event_type = action(record)
    return Entry(time, seq, item_id, record.rpartition(SEPARATOR)[2].decode(), event_type)


def after(time: int, seq: int) -> bytes:
    """A bound for ZRANGE. The place comes from a caller's page token, so it may be anything."""
    return b"[" + sortable(min(max(time, NEVER), FOREVER)) + min(max(seq + 1, 0), _LAST_SEQ).to_bytes(6)


def before(record: bytes) -> bytes:
    return b"(" + record[:_PLACE_BYTES]
