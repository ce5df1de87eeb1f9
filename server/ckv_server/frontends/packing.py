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


class _Form(NamedTuple):
    """A form of a field's list that pickles in a fraction of the time. `squeeze` may return the list."""

    squeeze: Callable[[list[Any]], Any]
    restore: Callable[[Any], list[Any]]
    kind: type


_FORMS = {
    "outcomes": _Form(
        lambda outcomes: tuple(map(tuple, outcomes)), lambda rows: [*map(Outcome._make, rows)], tuple
    ),
}


class _Layout(NamedTuple):
    defaults: list[tuple[str, Any]]  # Of the fields that go to the engine.
    returned: list[str]
    get_returned: Callable[[Job], tuple[Any, ...]]
    forms: list[tuple[int, _Form]]  # By place in `returned`.


def pack_job(job: Job) -> PackedJob:
    defaults = _layout(kind := type(job)).defaults
    return kind, {name: value for name, usual in defaults if (value := getattr(job, name)) is not usual}


def pack_result(job: Job) -> Result:
    if job.error:
        job.error = portable(job.error)
    layout = _layout(type(job))
    result = [*layout.get_returned(job)]
    for place, form in layout.forms:
        if type(result[place]) is list:
            result[place] = form.squeeze(result[place])
    return result


def unpack_result(job: Job, result: Result) -> None:
    layout = _layout(type(job))
    for place, form in layout.forms:
        if type(result[place]) is form.kind:
            result[place] = form.restore(result[place])
    for name, value in zip(layout.returned, result, strict=True):
        setattr(job, name, value)


def _lay_out(kind: type[Job]) -> _Layout:
    defaults = [(field.name, field.default) for field in fields(kind) if field.name not in KEPT_BY_EACH_SIDE]
    returned = [name for name, _ in defaults if name not in KEPT_BY_ENGINE | UNCHANGED_BY_ENGINE]
    forms = [(place, _FORMS[name]) for place, name in enumerate(returned) if name in _FORMS]
    return _Layout(defaults, returned, attrgetter(*returned), forms)


_layout: Callable[[Any], _Layout] = cache(_lay_out)
