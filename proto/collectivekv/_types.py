"""What the client takes and returns."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Literal

import grpc

Time = datetime | float | str
"""A datetime or ISO 8601 text, with its time zone, or Unix seconds. A `numpy.datetime64` is taken as UTC."""


class ClientError(Exception):
    """A call, or one request of a batch or stream, failed."""

    def __init__(self, code: grpc.StatusCode, message: str, request_id: str = "") -> None:
        super().__init__(code, message, request_id)
        self.code, self.message, self.request_id = code, message, request_id

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


@dataclass(frozen=True, kw_only=True)
class Event:
    """An event gets its id when it is made, so sending the same object twice counts once."""

    item_id: str
    user_id: str = ""  # May be left out within a request for that user.
    time: Time | None = None  # None means now.
    event_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    event_type: str = ""


@dataclass(frozen=True, kw_only=True)
class TagFilter:
    """An item passes if it meets every list that is not empty."""

    any_of: Sequence[str] = ()
    all_of: Sequence[str] = ()
    none_of: Sequence[str] = ()


@dataclass(frozen=True)
class RecommendRequest:
    """The arguments of `Client.recommend`, for batches and streams."""

    user_id: str = ""
    k: int = 10
    _: KW_ONLY
    events: Sequence[Event] = ()
    time: Time | None = None
    include_seen: bool | None = None
    exclude_item_ids: Sequence[str] = ()
    allow: Sequence[str] | None = None
    tags: TagFilter | None = None
    context: Mapping[str, str] | None = None
    max_per_tag: Mapping[str, int] | None = None  # By tag prefix: {"brand:": 2}.
    boosts: Mapping[str, float] | None = None  # By tag: what is added to its items' scores.
    include_tags: bool = False
    request_id: str = ""


@dataclass(frozen=True)
class EventOutcome:
    event_id: str
    status: Literal["accepted", "duplicate", "conflict", "erased"]


@dataclass(frozen=True)
class IngestResult:
    accepted: int
    duplicates: int
    conflicts: int
    erased: int
    outcomes: list[EventOutcome]


@dataclass(frozen=True)
class ScoredItem:
    item_id: str
    score: float
    unscored: bool = False  # Only from `rank`: the model does not know the item, and `score` means nothing.
    tags: list[str] = field(default_factory=list, hash=False)  # Only with `include_tags`.


@dataclass(frozen=True)
class Recommendations:
    items: list[ScoredItem]
    source: Literal["model", "popular"]
    model_version: str
    request_id: str
    outcomes: list[EventOutcome]
    partial: bool = False  # To meet the deadline, the model read only the newest events.

    @property
    def item_ids(self) -> list[str]:
        return [item.item_id for item in self.items]


@dataclass(frozen=True)
class HistoryPage:
    events: list[Event]  # Oldest first. Their times are datetimes in UTC.
    next_page_token: str  # Empty on the last page.


@dataclass(frozen=True)
class DeleteResult:
    deleted: int  # How many of the events were stored.
    erasure_delayed: bool  # They are deleted, but their bytes have yet to leave the store's files.


@dataclass(frozen=True)
class MergeResult:
    """What became of the guest's events."""

    merged: int
    duplicates: int  # The account had them already.
    erased: int  # The account had deleted them, or they predate its deletion.


@dataclass(frozen=True)
class ItemUpdate:
    """None keeps a field's value. An empty title or vector removes it."""

    item_id: str
    _: KW_ONLY
    tags: Sequence[str] | None = None
    hidden: bool | None = None
    title: str | None = None
    vector: Iterable[float] | None = None  # Kept as 32-bit floats.


@dataclass(frozen=True)
class Item:
    item_id: str
    tags: list[str]
    hidden: bool
    known: bool  # Whether the model being served can score it.
    title: str = ""
    vector: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class LiveQuality:
    """How a model is doing on a sample of real users' replies."""

    model_version: str
    next_events: int  # Replies that the user followed with an event.
    hits: int  # Those that held the event's item.
    hit_rate: float
    hit_rate_low: float  # With the next, a 95% interval.
    hit_rate_high: float
    recommended_items: int  # Distinct ones, in recent replies.
    catalogue_items: int


@dataclass(frozen=True)
class ModelStatus:
    model_version: str
    previous_model_version: str  # What a rollback would serve, or empty.
    warnings: list[str] = field(default_factory=list, compare=False)  # From a swap: doubts about the model.
    encoder_version: str = field(default="", compare=False)  # A swap that leaves it alone keeps all codes.
    canary_version: str = ""
    canary_share: float = 0.0
    live_quality: list[LiveQuality] = field(default_factory=list, compare=False)  # The current model's first.
