"""Between the client's types and the wire's."""

import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from numbers import Integral, Real
from typing import Any

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from collectivekv._tables import is_table
from collectivekv._types import (
    ClientError,
    Event,
    EventOutcome,
    HistoryPage,
    IngestResult,
    Recommendations,
    RecommendRequest,
    ScoredItem,
    TagFilter,
    Time,
)
from collectivekv.v1 import recommender_pb2 as pb

_TIME_FORMS = (
    "a datetime with a time zone, as in datetime.now(UTC), text such as '2024-05-01T12:00:00Z', "
    "a numpy.datetime64, or Unix seconds"
)
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_STATUSES: dict[int, Any] = {
    n: name.removeprefix("EVENT_STATUS_").lower() for name, n in pb.EventStatus.items()
}


def timestamp(time: Time | None) -> Timestamp | None:
    if time is None:
        return None
    stamp = Timestamp()
    try:
        _set_time(stamp, time)
    except TypeError:
        raise TypeError(f"the time {time!r} is not {_TIME_FORMS}") from None
    except (ValueError, OverflowError):
        raise ValueError(f"the time {time!r} is not {_TIME_FORMS}") from None
    return stamp


def _set_time(stamp: Timestamp, time: Any) -> None:
    if isinstance(time, str):
        time = datetime.fromisoformat(time)
    if isinstance(time, datetime):
        if time.utcoffset() is None:
            raise ValueError
        stamp.FromDatetime(time)
    elif type(time).__name__ == "datetime64":  # By name, since the client does not import NumPy.
        stamp.FromMicroseconds(int(time.astype("datetime64[us]").astype("int64")))
    else:
        stamp.FromMicroseconds(round(float(time) * 1_000_000))
    stamp.ToDatetime()  # Checks the range, which older releases of protobuf do only here.


def text(name: str, value: str, optional: bool = False) -> str:
    """Ids are never converted, since the number 7 may have been `007`."""
    if isinstance(value, str):
        return value
    if optional and value is None:
        return ""
    raise TypeError(f"{name} must be a string, not the {type(value).__name__} {value!r:.60}")


def id_list(name: str, ids: Iterable[str]) -> list[str]:
    if isinstance(ids, str):
        raise TypeError(f"{name}: expected a list, not the string {ids!r}")
    listed = [] if ids is None else list(ids)
    for value in listed:
        if not isinstance(value, str):
            text(f"each of {name}", value)
    return listed


def event_messages(events: Iterable[Event]) -> list[pb.Event]:
    if is_table(events):
        raise TypeError("events must be a list of Event; only ingest takes a table")
    return [
        pb.Event(
            user_id=text("an event's user_id", event.user_id, optional=True),
            item_id=text("an event's item_id", event.item_id),
            time=timestamp(event.time),
            event_id=text("event_id", event.event_id, optional=True) or uuid.uuid4().hex,
            event_type=text("event_type", event.event_type, optional=True),
        )
        for event in events
    ]


def filter_fields(
    exclude_item_ids: Sequence[str], allow: Sequence[str] | None, tags: TagFilter | None
) -> dict[str, Any]:
    return {
        "exclude_item_ids": id_list("exclude_item_ids", exclude_item_ids),
        "allow": None if allow is None else pb.AllowList(item_ids=id_list("allow", allow)),
        "tags": tags and pb.TagFilter(**{name: id_list(name, given) for name, given in vars(tags).items()}),
    }


def rule_fields(
    max_per_tag: Mapping[str, int] | None, boosts: Mapping[str, float] | None, include_tags: bool
) -> dict[str, Any]:
    fields: dict[str, Any] = {"include_tags": True} if include_tags else {}
    if max_per_tag:
        limits = _entries("max_per_tag", max_per_tag, Integral, '{"brand:": 2}')
        fields["max_per_tag"] = [pb.TagLimit(prefix=prefix, limit=int(limit)) for prefix, limit in limits]
    if boosts:
        added = _entries("boosts", boosts, Real, '{"sale": 0.5}')
        fields["boosts"] = [pb.Boost(tag=tag, add=float(add)) for tag, add in added]
    return fields


def _entries(name: str, given: Mapping[str, Any], kind: type, example: str) -> Iterable[tuple[str, Any]]:
    if isinstance(given, Mapping) and all(
        isinstance(k, str) and isinstance(v, kind) for k, v in given.items()
    ):
        return given.items()
    raise TypeError(f"{name} must be a dict such as {example}, not {given!r:.100}")


def context_map(context: Mapping[str, str] | None) -> Mapping[str, str] | None:
    for name, value in (context or {}).items():
        if not isinstance(value, str):
            raise TypeError(f"the context {name!r} must be a string, spelled as in the log, not {value!r}")
    return context


def recommend_message(request: RecommendRequest) -> pb.RecommendRequest:
    return pb.RecommendRequest(
        user_id=text("user_id", request.user_id, optional=True),
        k=request.k,
        events=event_messages(request.events),
        time=timestamp(request.time),
        include_seen=request.include_seen,  # type: ignore[arg-type]
        request_id=text("request_id", request.request_id, optional=True),
        context=context_map(request.context),
        **filter_fields(request.exclude_item_ids, request.allow, request.tags),
        **rule_fields(request.max_per_tag, request.boosts, request.include_tags),
    )


def _outcomes(messages: Iterable[pb.EventOutcome]) -> list[EventOutcome]:
    return [EventOutcome(message.event_id, _STATUSES[message.status]) for message in messages]


def ingest_result(reply: pb.IngestResponse, rows: Sequence[int] = ()) -> IngestResult:
    """With the `rows` that the events came from, the outcomes are put in the rows' order."""
    outcomes = _outcomes(reply.outcomes)
    if rows:
        outcomes = [outcomes[place] for place in sorted(range(len(rows)), key=rows.__getitem__)]
    counts = Counter(outcome.status for outcome in outcomes)
    return IngestResult(
        counts["accepted"], counts["duplicate"], counts["conflict"], counts["erased"], outcomes
    )


def scored_items(reply: pb.RecommendResponse | pb.SimilarItemsResponse) -> list[ScoredItem]:
    return [ScoredItem(item.item_id, item.score, item.unscored, item.tags[:]) for item in reply.items]


def recommendations(reply: pb.RecommendResponse) -> Recommendations:
    return Recommendations(
        scored_items(reply),
        "popular" if reply.source == pb.SOURCE_POPULAR else "model",
        reply.model_version,
        reply.request_id,
        _outcomes(reply.outcomes),
        reply.partial,
    )


def result_or_error(reply: pb.RecommendResponse) -> Recommendations | ClientError:
    if reply.HasField("error"):
        return ClientError(_CODES[reply.error.code], reply.error.message, reply.request_id)
    return recommendations(reply)


def history_page(reply: pb.GetHistoryResponse) -> HistoryPage:
    events = [
        Event(
            user_id=event.user_id,
            item_id=event.item_id,
            time=event.time.ToDatetime(UTC),
            event_id=event.event_id,
            event_type=event.event_type,
        )
        for event in reply.events
    ]
    return HistoryPage(events, reply.next_page_token)
