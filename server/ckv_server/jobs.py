"""The units of work that the transport hands to the worker, and their results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ckv_server.engine.state import Snapshot
from ckv_store.events import Event, Outcome


class Overloaded(Exception):
    """Too much work is waiting. Nothing was stored."""


@dataclass(eq=False, slots=True, kw_only=True)
class Job:
    """Jobs that name the same user run one after another, in the order they were submitted."""

    user_id: str | None = None
    events: Sequence[Event] = ()  # Stored before anything else is done.
    outcomes: list[Outcome] | None = None  # Set once they are stored.
    error: Exception | None = None

    submitted: float = 0.0
    abandoned: bool = False  # Its caller has gone, so it is dropped if it has not begun.
    waiter: Any = None  # The transport's own.


@dataclass(eq=False, slots=True, kw_only=True)
class IngestJob(Job):
    pass


@dataclass(eq=False, slots=True, kw_only=True)
class DeleteJob(Job):
    user_id: str
    erased: bool = False


@dataclass(eq=False, slots=True, kw_only=True)
class RecommendJob(Job):
    k: int
    time: int
    session: Sequence[Event] = ()  # An anonymous user's history, each event with a time.
    include_seen: bool | None = None
    exclude: Sequence[str] = ()
    allow: Sequence[str] | None = None

    snapshot: Snapshot | None = None  # Set by a rebuild.

    item_ids: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    popular: bool = False
    model_version: str = ""
