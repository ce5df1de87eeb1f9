"""Turns requests into jobs. Whatever is wrong with a request is found here, before anything is stored."""

import base64
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.timestamp_pb2 import Timestamp

from ckv_models.errors import InputError
from ckv_server.scheduler.jobs import DeleteJob, IngestJob, MergeJob, RecommendJob, weight_of
from ckv_server.serving.params import RecommendParams, Tags
from ckv_server.settings import ServerSettings
from ckv_store.events import RESERVED_PREFIX, Entry, Event, ItemUpdate
from ckv_store.items import MAX_TITLE_BYTES, pack_vector
from ckv_store.ordering import storing_order
from collectivekv.v1 import catalogue_pb2
from collectivekv.v1 import recommender_pb2 as pb

DEFAULT_K = 10
DEFAULT_PAGE_SIZE = 100
MAX_CONTEXT_ENTRIES = 64
MAX_BOOST = 1_000_000
MAX_REPLY_BYTES = 4 << 20  # What gRPC clients accept unless told otherwise.
ENTRY_BYTES = 16  # Tags, lengths and a score or status.

_TIMESTAMP_SECONDS = range(-62_135_596_800, 253_402_300_800)  # Years 1 to 9999.
_RESPONSE_BYTES = 512  # A response's own fields, or an error.
_PLACE = struct.Struct(">qq")

_Filtered = pb.RecommendRequest | pb.RankRequest | pb.SimilarItemsRequest


class Parser:
    def __init__(self, limits: ServerSettings, item_sizes: Callable[[], tuple[int, int, int]]) -> None:
        """`item_sizes` is the served model's."""
        self._limits, self._item_sizes = limits, item_sizes
        self._id_bytes = limits.max_id_bytes

    def ingest(self, request: pb.IngestRequest) -> IngestJob:
        events = self._events(request.events, None)
        check_reply(self._outcome_bytes(len(events)))
        return IngestJob(events=events, weight=weight_of(len(events)))

    def delete(self, request: pb.DeleteUserRequest) -> DeleteJob:
        return DeleteJob(user_id=self.id("user_id", request.user_id, required=True))

    def delete_events(self, request: pb.DeleteEventsRequest) -> DeleteJob:
        if not request.event_ids:
            raise InputError("event_ids is empty; to delete every event, call DeleteUser")
        _check_count("the call", len(request.event_ids), "event ids", self._limits.max_events)
        return DeleteJob(
            user_id=self.id("user_id", request.user_id, required=True),
            event_ids=self._ids("event_ids", request.event_ids, required=True),
            weight=weight_of(len(request.event_ids)),
        )

    def merge(self, request: pb.MergeUsersRequest) -> MergeJob:
        guest = self.id("from_user_id", request.from_user_id, required=True)
        account = self.id("to_user_id", request.to_user_id, required=True)
        if guest == account:
            raise InputError("from_user_id and to_user_id are the same")
        if guest.startswith(RESERVED_PREFIX) != account.startswith(RESERVED_PREFIX):
            raise InputError("only one of from_user_id and to_user_id is a load-test user")
        return MergeJob(user_id=guest, to_user_id=account)

    def recommend(self, request: pb.RecommendRequest) -> RecommendJob:
        job = self._job(request, self._wanted(request, self._k(request.k)))
        check_reply(self._reply_bytes(job.wanted.k, len(job.events), job.wanted.include_tags))
        return job

    def rank(self, request: pb.RankRequest) -> RecommendJob:
        _check_count("the request", len(request.item_ids), "candidates", self._limits.max_candidates)
        candidates = list(dict.fromkeys(self._ids("item_ids", request.item_ids, required=True)))
        wanted = self._wanted(request, max(1, len(candidates)))
        if wanted.allow is not None:
            candidates = list(filter(set(wanted.allow).__contains__, candidates))
        job = self._job(request, wanted._replace(allow=candidates))
        job.ranks, job.include_seen = True, job.include_seen is not False
        entry = ENTRY_BYTES + wanted.include_tags * self._item_sizes()[2]
        size = sum(len(item_id.encode()) + entry for item_id in candidates)
        check_reply(size + self._reply_bytes(0, len(job.events), False))
        return job

    def prefetch(self, request: pb.PrefetchRequest) -> list[str]:
        _check_count("the call", len(request.user_ids), "users", self._limits.max_batch_requests)
        return self._ids("user_ids", request.user_ids, required=True)

    def similar(self, request: pb.SimilarItemsRequest) -> tuple[str, RecommendParams]:
        wanted = self._wanted(request, self._k(request.k))
        check_reply(self._reply_bytes(wanted.k, 0, wanted.include_tags))
        return self.id("item_id", request.item_id, required=True), wanted

    def history(self, request: pb.GetHistoryRequest) -> tuple[str, int, tuple[int, int] | None]:
        """The user, the size of the page, and the place that it follows."""
        if request.page_size < 0:
            raise InputError(f"page_size is {request.page_size}; it cannot be negative")
        fitting = max(1, (MAX_REPLY_BYTES - _RESPONSE_BYTES) // (4 * (self._id_bytes + ENTRY_BYTES)))
        size = min(request.page_size or DEFAULT_PAGE_SIZE, self._limits.max_events, fitting)
        try:
            token = request.page_token
            place = _PLACE.unpack(base64.b64decode(token, b"-_", validate=True)) if token else None
        except (ValueError, struct.error):
            raise InputError("page_token is not one that GetHistory returned") from None
        return self.id("user_id", request.user_id, required=True), size, place

    def item_updates(self, request: catalogue_pb2.UpdateItemsRequest) -> list[ItemUpdate]:
        _check_count("the call", len(request.items), "items", self._limits.max_events)
        updates = []
        for position, item in enumerate(request.items):
            name = f"items[{position}]"
            _check_count(name, len(item.tags.tags), "tags", self._limits.max_tags)
            tags = tuple(dict.fromkeys(self._ids(f"{name}.tags", item.tags.tags, required=True)))
            updates.append(
                ItemUpdate(
                    self.id(f"{name}.item_id", item.item_id, required=True),
                    tags if item.HasField("tags") else None,
                    item.hidden if item.HasField("hidden") else None,
                    *_contents(item),
                )
            )
        return updates

    def item_ids(self, request: catalogue_pb2.GetItemsRequest) -> list[str]:
        _check_count("the call", len(request.item_ids), "items", self._limits.max_events)
        return self._ids("item_ids", request.item_ids, required=True)

    def check_batch(self, batch: pb.BatchRecommendRequest) -> None:
        """Checks the limits on the call as a whole."""
        limits = self._limits
        _check_count("the batch", len(batch.requests), "requests", limits.max_batch_requests)
        sizes = [(request.k, len(request.events), request.include_tags) for request in batch.requests]
        _check_count("the call", sum(events for _, events, _ in sizes), "events", limits.max_events)
        check_reply(
            sum(self._reply_bytes(k if 0 < k <= limits.max_k else DEFAULT_K, *rest) for k, *rest in sizes)
        )

    def id(self, name: str, value: str, required: bool = False) -> str:
        if not value:
            if required:
                raise InputError(f"{name} is empty")
        elif 4 * len(value) > self._id_bytes and (size := len(value.encode())) > self._id_bytes:
            raise InputError(f"{name} has {size} bytes; the limit is {self._id_bytes}")
        return value

    def _ids(self, name: str, values: Sequence[str], required: bool = False) -> list[str]:
        name = f"an entry of {name}"
        return [self.id(name, value, required) for value in values]

    def _k(self, k: int) -> int:
        if not 0 <= k <= self._limits.max_k:
            raise InputError(f"k is {k}; it must be from 1 to {self._limits.max_k}")
        return k or min(DEFAULT_K, self._limits.max_k)

    def _wanted(self, request: _Filtered, k: int) -> RecommendParams:
        wanted = self._filters(request, k)
        if not (request.max_per_tag or request.boosts or request.include_tags):
            return wanted
        _check_count(
            "the request", len(request.max_per_tag) + len(request.boosts), "rules", self._limits.max_tags
        )
        limits = tuple(
            (self.id("max_per_tag's prefix", rule.prefix), rule.limit) for rule in request.max_per_tag
        )
        boosts = tuple((self.id("a boost's tag", boost.tag, True), boost.add) for boost in request.boosts)
        for prefix, limit in limits:
            if limit < 1:
                raise InputError(
                    f"max_per_tag's limit for {prefix!r} is {limit}; it must be at least 1. "
                    "To leave a tag out, use tags.none_of"
                )
        for tag, add in boosts:
            if not abs(add) <= MAX_BOOST:
                raise InputError(f"the boost of {tag!r} is {add:g}; it must be between ±{MAX_BOOST:,}")
        return wanted._replace(max_per_tag=limits, boosts=boosts, include_tags=request.include_tags)

    def _filters(self, request: _Filtered, k: int) -> RecommendParams:
        exclude, tags = request.exclude_item_ids, None
        allow = request.allow.item_ids if request.HasField("allow") else None
        if request.HasField("tags"):
            lists = (request.tags.any_of, request.tags.all_of, request.tags.none_of)
            _check_count("the filter", sum(map(len, lists)), "tags", self._limits.max_tags)
            tags = Tags(*(frozenset(self._ids("tags", names)) for names in lists))
        if allow is None and not exclude:
            return RecommendParams(k, (), None, tags)
        _check_count(
            "the request", len(exclude) + len(allow or ()), "filter ids", self._limits.max_filter_ids
        )
        return RecommendParams(
            k,
            self._ids("exclude_item_ids", exclude),
            None if allow is None else self._ids("allow", allow),
            tags,
        )

    def _job(self, request: pb.RecommendRequest | pb.RankRequest, wanted: RecommendParams) -> RecommendJob:
        now, user_id = time.time_ns() // 1000, self.id("user_id", request.user_id)
        self.id("request_id", request.request_id)
        events = self._events(request.events, user_id)
        if request.context:
            _check_count("context", len(request.context), "entries", MAX_CONTEXT_ENTRIES)
            self._ids("context", [text for entry in request.context.items() for text in entry])
            wanted = wanted._replace(context=dict(request.context))
        return RecommendJob(
            user_id=user_id or None,
            wanted=wanted,
            time=_microseconds("time", request.time) if request.HasField("time") else now,
            include_seen=request.include_seen if request.HasField("include_seen") else None,
            events=events if user_id else (),
            session=() if user_id else _as_stored(events, now),
            weight=weight_of(len(events) + len(wanted.exclude) + len(wanted.allow or ())),
        )

    def _reply_bytes(self, k: int, events: int, with_tags: int) -> int:
        items, id_bytes, tag_bytes = self._item_sizes()
        return (
            min(k, items) * (id_bytes + ENTRY_BYTES + with_tags * tag_bytes)
            + self._outcome_bytes(events)
            + self._id_bytes
            + _RESPONSE_BYTES
        )

    def _outcome_bytes(self, events: int) -> int:
        return events * (max(self._id_bytes, 32) + ENTRY_BYTES)

    def _events(self, messages: Sequence[pb.Event], user_id: str | None) -> list[Event]:
        """With a `user_id`, even an empty one, every event must be that user's."""
        _check_count("the call", len(messages), "events", self._limits.max_events)
        events: list[Event] = []
        try:
            for message in messages:
                owner = self.id("user_id", message.user_id, required=user_id is None)
                if user_id is not None and owner and owner != user_id:
                    raise InputError("user_id differs from the request's")
                event = Event(
                    user_id or owner,
                    self.id("item_id", message.item_id, required=True),
                    _microseconds("time", message.time) if message.HasField("time") else None,
                    self.id("event_id", message.event_id),
                    self.id("event_type", message.event_type),
                )
                events.append(event)
        except InputError as error:
            raise InputError(f"events[{len(events)}].{error}") from None
        return events


def decode(kind: Any, data: bytes) -> Any:
    """gRPC would report a message that it could not decode as the server's fault."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"the message is not a valid {kind.DESCRIPTOR.full_name}") from None


def page_token(last: Entry) -> str:
    return base64.urlsafe_b64encode(_PLACE.pack(last.time, last.seq)).decode()


def check_reply(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise InputError(
            f"the reply could take {size} bytes, and the limit is {MAX_REPLY_BYTES}; ask for less"
        )


def _contents(item: catalogue_pb2.ItemUpdate) -> tuple[str | None, bytes | None]:
    name = f"item {item.item_id!r}"
    _check_count(f"the title of {name}", len(item.title.encode()), "bytes", MAX_TITLE_BYTES)
    if item.vector and item.clear_vector:
        raise InputError(f"{name} has both a vector and clear_vector")
    try:
        vector = pack_vector(item.vector[:]) if item.vector or item.clear_vector else None
    except ValueError as error:
        raise InputError(f"the vector of {name} {error}") from None
    return item.title if item.HasField("title") else None, vector


def _check_count(holder: str, count: int, things: str, limit: int) -> None:
    if count > limit:
        raise InputError(f"{holder} has {count} {things}; the limit is {limit}")


def _microseconds(name: str, stamp: Timestamp) -> int:
    if stamp.seconds not in _TIMESTAMP_SECONDS or not 0 <= stamp.nanos < 1_000_000_000:
        raise InputError(f"{name} is not a valid timestamp; its unit is seconds, not milliseconds")
    return stamp.seconds * 1_000_000 + stamp.nanos // 1000


def _as_stored(events: list[Event], now: int) -> list[Event]:
    """An anonymous session under the store's rules: no future times, and no repeated event ids."""
    distinct: dict[str | int, Event] = {}
    for position in storing_order(events):
        _, item_id, given, event_id, event_type = events[position]
        when = now if given is None or given > now else given
        distinct.setdefault(event_id or position, Event("", item_id, when, event_id, event_type))
    return list(distinct.values())
