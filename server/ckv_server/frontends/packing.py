"""Jobs and their results, as they cross between processes. The engine's half must cost it little.

Every field of a job travels both ways unless it is named here, so a new one cannot be lost.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from ckv_server.handlers.status import portable
from ckv_server.scheduler.jobs import Job
from ckv_store.events import Outcome

KEPT_BY_EACH_SIDE = frozenset({"waiter", "abandoned"})
KEPT_BY_ENGINE = frozenset(
    {"state", "length", "newest", "submitted", "prepared", "prepared_by", "forecast", "sampled"}
)
UNCHANGED_BY_ENGINE = frozenset(
    {"user_id", "events", "deadline", "weight", "wanted", "time", "session", "include_seen", "ranks"}
)

PackedJob = tuple[type[Job], dict[str, Any]]
"""The job's class, and the arguments that make it."""

Result = list[Any]


class _Layout(NamedTuple):
    defaults: list[tuple[str, Any]]  # Of the fields that go to the engine.
    returned: list[str]
    get_returned: Callable[[Job], tuple[Any, ...]]
    outcomes: int  # Their place in `returned`.


def pack_job(job: Job) -> PackedJob:
    defaults = _layout(kind := type(job)).defaults
    return kind, {name: value for name, usual in defaults if (value := getattr(job, name)) is not usual}


def pack_result(job: Job) -> Result:
    if job.error:
        job.error = portable(job.error)
    layout = _layout(type(job))
    result = [*layout.get_returned(job)]
    if type(job.outcomes) is list:  # Plain tuples pickle in a fraction of the time.
        result[layout.outcomes] = tuple(map(tuple, job.outcomes))
    return result


def unpack_result(job: Job, result: Result) -> None:
    layout = _layout(type(job))
    if type(outcomes := result[layout.outcomes]) is tuple:
        result[layout.outcomes] = [*map(Outcome._make, outcomes)]
    for name, value in zip(layout.returned, result, strict=True):
        setattr(job, name, value)


def _lay_out(kind: type[Job]) -> _Layout:
    defaults = [(field.name, field.default) for field in fields(kind) if field.name not in KEPT_BY_EACH_SIDE]
    returned = [name for name, _ in defaults if name not in KEPT_BY_ENGINE | UNCHANGED_BY_ENGINE]
    return _Layout(defaults, returned, attrgetter(*returned), returned.index("outcomes"))


_layout: Callable[[Any], _Layout] = cache(_lay_out)
