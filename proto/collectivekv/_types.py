"""What the client takes and returns."""

import uuid
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Literal

import grpc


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
    time: datetime | float | None = None  # A datetime with a time zone, or Unix seconds. None means now.
    event_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    event_type: str = ""


@dataclass(frozen=True)
class RecommendRequest:
    """The arguments of `Client.recommend`, for batches and streams."""

    user_id: str = ""
    k: int = 10
    _: KW_ONLY
    events: Sequence[Event] = ()
    time: datetime | float | None = None
    include_seen: bool | None = None
    exclude_item_ids: Sequence[str] = ()
    allow: Sequence[str] | None = None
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


@dataclass(frozen=True)
class Recommendations:
    items: list[ScoredItem]
    source: Literal["model", "popular"]
    model_version: str
    request_id: str
    outcomes: list[EventOutcome]

    @property
    def item_ids(self) -> list[str]:
        return [item.item_id for item in self.items]
