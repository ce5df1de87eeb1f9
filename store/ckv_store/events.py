"""Events, and the head that names exactly which of them a user has. Times are Unix microseconds."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

RESERVED_PREFIX = "__ckv_loadtest__/"
"""User ids that start with this belong to load tests, and are left out of everything that learns."""

MAX_ID_BYTES = 256


class StoreError(Exception):
    """The store cannot be opened, read or written. A failed write has changed nothing."""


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
    ERASED = "erased"  # The event predates the user's deletion.


class Outcome(NamedTuple):
    status: Status
    event_id: str


class Head(NamedTuple):
    """The last sequence number, and a digest chained over every action in arrival order.

    Equal heads mean equal histories. A length would not do, since deletion and failover can leave a
    different history of the same length.
    """

    seq: int = 0
    digest: bytes = b""

    def after(self, actions: Iterable[Action]) -> "Head":
        seq, digest = self
        for seq, time, item_id, event_type in actions:
            link = f"{seq} {time} {len(item_id)} {item_id}{event_type}".encode()
            digest = hashlib.blake2b(link, digest_size=16, key=digest).digest()
        return Head(seq, digest)


@dataclass
class Advance:
    """How one write moved a user's head."""

    before: Head
    after: Head
    actions: list[Action]


@dataclass
class Written:
    outcomes: list[Outcome]  # One for each event, in order.
    advances: dict[str, Advance]  # One for each user named.


@dataclass
class Tail:
    """A user's newest actions, and all their distinct items, as of one head."""

    head: Head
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


class Listing(NamedTuple):
    """What the catalogue says of an item."""

    tags: tuple[str, ...] = ()
    hidden: bool = False


class SavedCodes(NamedTuple):
    user_id: str
    seq: int  # Of the head that they encode.
    model: str  # Names the model and the layout of `data`.
    data: bytes
