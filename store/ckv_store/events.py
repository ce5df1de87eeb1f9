"""Events, and the version that names exactly which of them a user has. Times are Unix microseconds."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

RESERVED_PREFIX = "__ckv_loadtest__/"
"""User ids that start with this belong to load tests, and are left out of everything that learns."""

MAX_ID_BYTES = 256

SEPARATOR = b"\xff"
"""No UTF-8 text holds it."""

STEP_EVENTS = 1000
"""How many events one transaction removes, so that a long history holds up no other writer."""

LATE_EVENTS = 256
"""How far beyond the newest events the search for recent arrivals goes."""

KEPT_DELETIONS = 10_000

MOST_MERGED_EVENTS = 25_000
"""A merge is atomic, so it holds up other writers for as long as it takes."""


class StoreError(Exception):
    """The store cannot be opened, read or written. A failed write may have happened, so repeat it."""


class TooManyEvents(Exception):
    """A user has more than `MOST_MERGED_EVENTS`."""


def sortable(time: int) -> bytes:
    return (time + 2**62).to_bytes(8)


class Event(NamedTuple):
    """An event as its sender gave it."""

    user_id: str
    item_id: str
    time: int | None = None  # None means now.
    event_id: str = ""  # Empty: the store assigns one.
    event_type: str = ""


class Action(NamedTuple):
    """What a model may see of a stored event. A history is ordered by (time, seq)."""

    seq: int  # Arrival order. Never reused for a user, even after a deletion.
    time: int  # The given time, or the receipt time if none was given or it lay in the future.
    item_id: str
    event_type: str


class Status(Enum):
    ACCEPTED = "accepted"
    DUPLICATE = "duplicate"  # The user has this event id, with the same item.
    CONFLICT = "conflict"  # The user has this event id, with another item.
    ERASED = "erased"  # The event was deleted or merged away, or predates the user's deletion.


class Outcome(NamedTuple):
    status: Status
    event_id: str


class HistoryVersion(NamedTuple):
    """The last sequence number, and a digest chained over every action in arrival order.

    Equal versions mean equal histories. A length would not do, since deletion and failover can leave a
    different history of the same length.
    """

    seq: int = 0
    digest: bytes = b""

    def after(self, actions: Iterable[Action]) -> "HistoryVersion":
        seq, digest = self
        for seq, time, item_id, event_type in actions:
            link = sortable(time) + seq.to_bytes(6) + item_id.encode() + SEPARATOR + event_type.encode()
            digest = hashlib.sha1(digest.hex().encode() + link).digest()[:16]  # As a Valkey script can.
        return HistoryVersion(seq, digest)


@dataclass
class Advance:
    """How one call moved a user's history version."""

    before: HistoryVersion
    after: HistoryVersion
    actions: list[Action]
    earlier: list[Action] = field(default_factory=list)  # From what the caller knew, to `before`.


class Known(NamedTuple):
    """How much of a user's history the caller has, and the most actions that it would catch up on."""

    seq: int
    most_behind: int


@dataclass
class Exchanged:
    outcomes: list[Outcome | None]  # One for each event, in order. None if its user's write failed.
    advances: dict[str, Advance]  # One for each user whose history version could be read.
    failures: dict[str, StoreError]


@dataclass
class Written:
    outcomes: list[Outcome]  # One for each event, in order.
    advances: dict[str, Advance]  # One for each user named.


@dataclass
class Tail:
    """A user's newest actions, and all their distinct items, as of one history version."""

    history_version: HistoryVersion
    actions: list[Action]  # Oldest first.
    item_ids: list[str]


class Entry(NamedTuple):
    """A stored event, as a history shows it. The first two fields are its place there."""

    time: int
    seq: int
    item_id: str
    event_id: str
    event_type: str


class ItemUpdate(NamedTuple):
    """A change to the catalogue. None keeps a field's value."""

    item_id: str
    tags: tuple[str, ...] | None = None
    hidden: bool | None = None
    title: str | None = None
    vector: bytes | None = None  # From `pack_vector`.


class Listing(NamedTuple):
    """What the catalogue says of an item."""

    tags: tuple[str, ...] = ()
    hidden: bool = False
    title: str = ""
    vector: bytes = b""  # Little-endian float32.


class SavedCodes(NamedTuple):
    user_id: str
    seq: int  # Of the history version that they encode.
    model: str  # Names the model and the layout of `data`.
    data: bytes


class PromptCodes(NamedTuple):
    """Codes of a history that a caller sent to vLLM. The store may have none of its events."""

    user_id: str
    since: int | None  # When its oldest event happened. None: unknown, so before any deletion.
    model: str
    data: bytes


class Removal(NamedTuple):
    events: int
    wiped: bool  # Whether their bytes have left the store's files too.


class Merged(NamedTuple):
    """What became of a guest's events."""

    merged: int = 0
    duplicates: int = 0  # The account had them.
    erased: int = 0  # The account had deleted them, or they predate its deletion.
