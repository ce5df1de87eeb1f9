"""Turns requests into jobs. Whatever is wrong with a request is found here, before anything is stored."""

import time
from collections.abc import Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from ckv_models.errors import InputError
from ckv_server.jobs import DeleteJob, IngestJob, RecommendJob
from ckv_server.settings import ServerSettings
from ckv_store.events import Event
from collectivekv.v1 import recommender_pb2 as pb

DEFAULT_K = 10
MAX_REPLY_BYTES = 4 << 20  # What gRPC clients accept unless told otherwise.

_TIMESTAMP_SECONDS = range(-62_135_596_800, 253_402_300_800)  # Years 1 to 9999.
_ENTRY_BYTES = 16  # Tags, lengths and a score or status.
_RESPONSE_BYTES = 512  # A response's own fields, or an error.


class Parser:
    def __init__(self, limits: ServerSettings, item_ids: Sequence[str]) -> None:
        self._limits = limits
        self._items = len(item_ids)
        self._item_bytes = max(len(item_id.encode()) for item_id in item_ids) + _ENTRY_BYTES

    def ingest(self, request: pb.IngestRequest) -> IngestJob:
        events = self._events(request.events, None)
        _check_reply(self._outcome_bytes(request.events))
        return IngestJob(events=events)

    def delete(self, request: pb.DeleteUserRequest) -> DeleteJob:
        return DeleteJob(user_id=self._id("user_id", request.user_id, required=True))

    def recommend(self, request: pb.RecommendRequest) -> RecommendJob:
        limits, now = self._limits, time.time_ns() // 1000
        user_id = self._id("user_id", request.user_id)
        self._id("request_id", request.request_id)
        if not 0 <= request.k <= limits.max_k:
            raise InputError(f"k is {request.k}; it must be from 1 to {limits.max_k}")
        exclude, allow = (
            request.exclude_item_ids,
            request.allow.item_ids if request.HasField("allow") else None,
        )
        if (count := len(exclude) + len(allow or ())) > limits.max_filter_ids:
            raise InputError(f"the filters hold {count} ids; the limit is {limits.max_filter_ids}")
        job = RecommendJob(
            user_id=user_id or None,
            k=request.k or min(DEFAULT_K, limits.max_k),
            time=_microseconds("time", request.time) if request.HasField("time") else now,
            include_seen=request.include_seen if request.HasField("include_seen") else None,
            exclude=[self._id("an id in exclude_item_ids", item_id) for item_id in exclude],
            allow=None if allow is None else [self._id("an id in allow", item_id) for item_id in allow],
        )
        events = self._events(request.events, user_id)
        _check_reply(self._reply_bytes(request))
        if user_id:
            job.events = events
        else:
            job.session = _as_stored(events, now)
        return job

    def check_batch(self, batch: pb.BatchRecommendRequest) -> None:
        """Checks the limits on the call as a whole."""
        limits = self._limits
        if len(batch.requests) > limits.max_batch_requests:
            raise InputError(
                f"the batch has {len(batch.requests)} requests; the limit is {limits.max_batch_requests}"
            )
        self._check_count(sum(len(request.events) for request in batch.requests))
        _check_reply(sum(map(self._reply_bytes, batch.requests)))

    def _reply_bytes(self, request: pb.RecommendRequest) -> int:
        k = request.k if 0 < request.k <= self._limits.max_k else DEFAULT_K
        items = min(k, self._items) * self._item_bytes
        return (
            items + self._outcome_bytes(request.events) + len(request.request_id.encode()) + _RESPONSE_BYTES
        )

    def _outcome_bytes(self, events: Sequence[pb.Event]) -> int:
        return sum(max(len(event.event_id.encode()), 32) + _ENTRY_BYTES for event in events)

    def _check_count(self, events: int) -> None:
        if events > self._limits.max_events:
            raise InputError(f"the call has {events} events; the limit is {self._limits.max_events}")

    def _events(self, messages: Sequence[pb.Event], user_id: str | None) -> list[Event]:
        """With a `user_id`, even an empty one, every event must be that user's."""
        self._check_count(len(messages))
        events = []
        for position, message in enumerate(messages):
            try:
                owner = self._id("user_id", message.user_id, required=user_id is None)
                if user_id is not None and owner not in ("", user_id):
                    raise InputError("user_id differs from the request's")
                event = Event(
                    user_id or owner,
                    self._id("item_id", message.item_id, required=True),
                    _microseconds("time", message.time) if message.HasField("time") else None,
                    self._id("event_id", message.event_id),
                    self._id("event_type", message.event_type),
                )
            except InputError as error:
                raise InputError(f"events[{position}].{error}") from None
            events.append(event)
        return events

    def _id(self, name: str, value: str, required: bool = False) -> str:
        if required and not value:
            raise InputError(f"{name} is empty")
        if (size := len(value.encode())) > self._limits.max_id_bytes:
            raise InputError(f"{name} has {size} bytes; the limit is {self._limits.max_id_bytes}")
        return value


def _microseconds(name: str, stamp: Timestamp) -> int:
    if stamp.seconds not in _TIMESTAMP_SECONDS or not 0 <= stamp.nanos < 1_000_000_000:
        raise InputError(f"{name} is not a valid timestamp; its unit is seconds, not milliseconds")
    return stamp.seconds * 1_000_000 + stamp.nanos // 1000


def _check_reply(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise InputError(
            f"the reply could take {size} bytes, and the limit is {MAX_REPLY_BYTES}; ask for less"
        )


def _as_stored(events: list[Event], now: int) -> list[Event]:
    """An anonymous session under the store's rules: no future times, and no repeated event ids."""
    distinct: dict[str | int, Event] = {}
    for position, event in enumerate(events):
        when = now if event.time is None else min(event.time, now)
        distinct.setdefault(event.event_id or position, event._replace(time=when))
    return list(distinct.values())
