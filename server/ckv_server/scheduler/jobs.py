"""The units of work that the transport hands to the worker, and their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import TYPE_CHECKING, Any

from ckv_server.serving.params import RecommendParams
from ckv_store.events import Event, Merged, Outcome
from collectivekv.v1.recommender_pb2 import RecommendResponse

if TYPE_CHECKING:  # A front end makes jobs, and imports no torch.
    from ckv_server.engine.core import Update

_LONG_HISTORY = 20_000
_IDS_PER_WEIGHT = 64


def weight_of(ids: int) -> int:
    """Of a request with this many events and other ids."""
    return 1 + ids // _IDS_PER_WEIGHT


class Lane(Enum):
    """Slow work leaves the batch for a thread of its kind, so that it delays only its own kind."""

    LOAD = "load"  # Reading saved codes.
    REBUILD = "rebuild"
    LONG_REBUILD = "long-rebuild"  # For users with so many events that reading them is slow.
    PARTIAL = "partial reply"  # For the newest events of users whose rebuild would be late.
    SESSION = "session rebuild"  # For long anonymous sessions, which warm nobody.
    DELETE = "delete"
    MERGE = "merge"


class RequestState(Enum):
    """Where a job stands. One that gets an `error` ends there, whatever its state."""

    NEW = auto()  # Waiting for its first batch.
    STORED = auto()  # Its batch stores its events, and then tries the resident codes.
    LOADING = auto()  # In a lane, reading saved codes.
    LOADED = auto()  # Back for a batch, with them in `prepared` if there were any.
    REBUILDING = auto()  # In a lane, encoding the history.
    REBUILT = auto()  # Back for a batch, with the codes in `prepared`.
    DELETING = auto()  # In a lane, or back for a batch that drops the user's codes again.
    MERGING = auto()  # Likewise.
    DONE = auto()

    __hash__ = object.__hash__  # Enum's own runs in Python, several times for each request.


_S = RequestState
_MOVES = {
    _S.NEW: (_S.STORED, _S.DELETING, _S.MERGING, _S.DONE),
    _S.STORED: (_S.DONE, _S.LOADING, _S.REBUILDING),
    _S.LOADING: (_S.LOADED,),
    _S.LOADED: (_S.DONE, _S.REBUILDING, _S.STORED),  # It starts again if a swap overtook it.
    _S.REBUILDING: (_S.REBUILT,),
    _S.REBUILT: (_S.DONE, _S.REBUILDING, _S.STORED),  # Or if it waited for its user to be warmed.
    _S.DELETING: (_S.DONE,),
    _S.MERGING: (_S.DONE,),
    _S.DONE: (),
}
_LANES = {
    _S.LOADING: Lane.LOAD,
    _S.REBUILDING: Lane.REBUILD,
    _S.DELETING: Lane.DELETE,
    _S.MERGING: Lane.MERGE,
}


@dataclass(eq=False, slots=True, kw_only=True)
class Job:
    """Jobs that name the same user run one after another, in the order they were submitted."""

    user_id: str | None = None
    events: Sequence[Event] = ()  # Stored before anything else is done.
    outcomes: list[Outcome] | None = None  # Set once they are stored.
    error: Exception | None = None
    state: RequestState = RequestState.NEW
    length: int = 0  # The user's last sequence number, once a batch has read it.
    newest: int = 0  # If set, a rebuild encodes only this many events, so as to meet `deadline`.
    deadline: float = inf  # The caller's, by `perf_counter`.

    weight: int = 1  # Its share of the queue: a large request counts as several.
    submitted: float = 0.0
    abandoned: bool = False  # Its caller has gone, so it is dropped if it has not begun.
    waiter: Any = None  # The transport's own.

    def move(self, state: RequestState) -> None:
        assert state in _MOVES[self.state], (self.state, state)
        self.state = state

    @property
    def lane(self) -> Lane | None:
        """Where it must go before it can finish."""
        lane = _LANES.get(self.state)
        if lane is Lane.REBUILD and self.user_id is None:
            return Lane.SESSION
        if lane is Lane.REBUILD and self.length > _LONG_HISTORY:
            return Lane.LONG_REBUILD
        return Lane.PARTIAL if lane is Lane.REBUILD and self.newest else lane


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
class MergeJob(Job):
    user_id: str  # The guest.
    to_user_id: str

    merged: Merged | None = None


@dataclass(eq=False, slots=True, kw_only=True)
class RecommendJob(Job):
    wanted: RecommendParams
    time: int
    session: Sequence[Event] = ()  # An anonymous user's history, each event with a time.
    include_seen: bool | None = None
    ranks: bool = False  # Whether `wanted.allow` holds candidates, to be returned even if unknown.

    prepared: "Update | None" = None  # By a lane.
    prepared_by: str = ""  # The version of the encoder that it is for.
    sampled: bool = False  # Whether live quality follows its reply.
    forecast: float = 0.0  # The seconds that its rebuild should take.

    items: bytes = b""  # A `RecommendResponse` of the scored items alone.
    unscored: Sequence[str] = ()
    tags: Sequence[Sequence[str]] = ()  # If asked for: of the scored items, and then the unscored.
    popular: bool = False
    partial: bool = False
    model_version: str = ""

    @property
    def item_ids(self) -> list[str]:
        return [item.item_id for item in RecommendResponse.FromString(self.items).items]

    @property
    def scores(self) -> list[float]:
        return [item.score for item in RecommendResponse.FromString(self.items).items]


@dataclass(eq=False, slots=True, kw_only=True)
class ControlJob(Job):
    """Runs between batches, on the thread that owns the engine. It is never shed."""

    action: Callable[[], object]
    result: Any = None
