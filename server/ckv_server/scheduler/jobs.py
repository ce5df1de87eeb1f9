"""The units of work that the transport hands to the worker, and their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from ckv_server.engine.core import Update
from ckv_store.events import Event, Outcome


class Lane(Enum):
    """Slow work leaves the batch for a thread of its kind, so that it delays only its own kind."""

    LOAD = "load"  # Reading saved codes.
    REBUILD = "rebuild"
    LONG_REBUILD = "long-rebuild"  # For users with so many events that reading them is slow.
    DELETE = "delete"


class Tags(NamedTuple):
    any_of: frozenset[str]
    all_of: frozenset[str]
    none_of: frozenset[str]


class RecommendParams(NamedTuple):
    """What a request asks of the items in its reply."""

    k: int
    exclude: Sequence[str] = ()
    allow: Sequence[str] | None = None
    tags: Tags | None = None


@dataclass(eq=False, slots=True, kw_only=True)
class Job:
    """Jobs that name the same user run one after another, in the order they were submitted."""

    user_id: str | None = None
    events: Sequence[Event] = ()  # Stored before anything else is done.
    outcomes: list[Outcome] | None = None  # Set once they are stored.
    error: Exception | None = None
    lane: Lane | None = None  # Where it must go next, or last went.

    weight: int = 1  # Its share of the queue: a large request counts as several.
    submitted: float = 0.0
    abandoned: bool = False  # Its caller has gone, so it is dropped if it has not begun.
    waiter: Any = None  # The transport's own.


@dataclass(eq=False, slots=True, kw_only=True)
class IngestJob(Job):
    pass


@dataclass(eq=False, slots=True, kw_only=True)
class DeleteJob(Job):
    user_id: str
    event_ids: Sequence[str] | None = None  # None deletes the user.

    deleted: int = 0
    erased: bool = False


@dataclass(eq=False, slots=True, kw_only=True)
class RecommendJob(Job):
    wanted: RecommendParams
    time: int
    session: Sequence[Event] = ()  # An anonymous user's history, each event with a time.
    include_seen: bool | None = None
    ranks: bool = False  # Whether `wanted.allow` holds candidates, to be returned even if unknown.

    length: int = 0  # The user's last sequence number, once a miss has read it.
    prepared: Update | None = None  # By a lane, for the model `model_version`.

    item_ids: Sequence[str] = ()
    scores: Sequence[float] = ()
    unscored: Sequence[str] = ()
    popular: bool = False
    model_version: str = ""


@dataclass(eq=False, slots=True, kw_only=True)
class ControlJob(Job):
    """Runs between batches, on the thread that owns the engine. It is never shed."""

    action: Callable[[], object]
