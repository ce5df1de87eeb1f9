"""Each unary call, described once for both clients. These signatures are the clients' methods'."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from os import PathLike, fspath
from typing import Any, Generic, TypeVar

from collectivekv import _messages
from collectivekv._messages import id_list, text
from collectivekv._tables import is_table, table_request
from collectivekv._types import (
    ClientError,
    DeleteResult,
    Event,
    HistoryPage,
    IngestResult,
    Item,
    ItemUpdate,
    LiveQuality,
    MergeResult,
    ModelStatus,
    Recommendations,
    RecommendRequest,
    ScoredItem,
    TagFilter,
    Time,
)
from collectivekv.v1 import admin_pb2, catalogue_pb2
from collectivekv.v1 import recommender_pb2 as pb

Result = TypeVar("Result")

_SWAP_TIMEOUT = 600.0


@dataclass(frozen=True)
class Call(Generic[Result]):
    """Every attempt sends the same message, event ids included, so a retry counts no event twice."""

    method: str
    message: Any
    convert: Callable[[Any], Result]
    timeout: float | None
    repeatable: bool = True
    divisible: str = ""  # The message's one field, if that is a list that may go in several calls.


def ingest(
    events: Iterable[Event] | Any,
    *,
    user_col: str | None = None,
    item_col: str | None = None,
    time_col: str | None = None,
    type_col: str | None = None,
    event_id_col: str | None = None,
    timeout: float | None = None,
) -> Call[IngestResult]:
    """Stores events durably, in several calls if need be. After a retry, some may be reported as duplicates.

    A pandas, Polars or Arrow table's rows get the ids that `ckv ingest` would give them, so sending them
    again adds nothing. Its columns are found by their usual names, or by those given here.
    """
    named = {"user": user_col, "item": item_col, "time": time_col, "type": type_col, "event_id": event_id_col}
    if is_table(events):
        message, rows = table_request(events, named)
    elif any(named.values()):
        raise TypeError("columns can be named only for a table")
    else:
        message, rows = pb.IngestRequest(events=_messages.event_messages(events)), []
    return Call("Ingest", message, partial(_messages.ingest_result, rows=rows), timeout, divisible="events")


def recommend(
    user_id: str = "",
    k: int = 10,
    *,
    events: Sequence[Event] = (),
    time: Time | None = None,
    include_seen: bool | None = None,
    exclude_item_ids: Sequence[str] = (),
    allow: Sequence[str] | None = None,
    tags: TagFilter | None = None,
    context: Mapping[str, str] | None = None,
    max_per_tag: Mapping[str, int] | None = None,
    boosts: Mapping[str, float] | None = None,
    include_tags: bool = False,
    timeout: float | None = None,
) -> Call[Recommendations]:
    """Stores `events`, then recommends. With no `user_id` they are a session, and are not stored."""
    request = RecommendRequest(
        user_id,
        k,
        events=events,
        time=time,
        include_seen=include_seen,
        exclude_item_ids=exclude_item_ids,
        allow=allow,
        tags=tags,
        context=context,
        max_per_tag=max_per_tag,
        boosts=boosts,
        include_tags=include_tags,
    )
    return Call("Recommend", _messages.recommend_message(request), _messages.recommendations, timeout)


def batch_recommend(
    requests: Iterable[RecommendRequest], *, timeout: float | None = None
) -> Call[list[Recommendations | ClientError]]:
    """A result for each request, in order. One that fails is returned as its error, not raised."""
    message = pb.BatchRecommendRequest(requests=map(_messages.recommend_message, requests))
    return Call(
        "BatchRecommend", message, lambda reply: [*map(_messages.result_or_error, reply.responses)], timeout
    )


def rank(
    user_id: str,
    item_ids: Sequence[str],
    *,
    events: Sequence[Event] = (),
    time: Time | None = None,
    include_seen: bool = True,
    exclude_item_ids: Sequence[str] = (),
    allow: Sequence[str] | None = None,
    tags: TagFilter | None = None,
    context: Mapping[str, str] | None = None,
    max_per_tag: Mapping[str, int] | None = None,
    boosts: Mapping[str, float] | None = None,
    include_tags: bool = False,
    timeout: float | None = None,
) -> Call[Recommendations]:
    """Stores `events`, then orders `item_ids`. Items that the model does not know come last."""
    message = pb.RankRequest(
        user_id=text("user_id", user_id, optional=True),
        item_ids=id_list("item_ids", item_ids),
        events=_messages.event_messages(events),
        time=_messages.timestamp(time),
        include_seen=include_seen,
        context=_messages.context_map(context),
        **_messages.filter_fields(exclude_item_ids, allow, tags),
        **_messages.rule_fields(max_per_tag, boosts, include_tags),
    )
    return Call("Rank", message, _messages.recommendations, timeout)


def prefetch(user_ids: Sequence[str], *, timeout: float | None = None) -> Call[None]:
    """Has the server get these users' codes ready, and returns without waiting for that."""
    return Call(
        "Prefetch", pb.PrefetchRequest(user_ids=id_list("user_ids", user_ids)), lambda _: None, timeout
    )


def similar_items(
    item_id: str,
    k: int = 10,
    *,
    exclude_item_ids: Sequence[str] = (),
    allow: Sequence[str] | None = None,
    tags: TagFilter | None = None,
    max_per_tag: Mapping[str, int] | None = None,
    boosts: Mapping[str, float] | None = None,
    include_tags: bool = False,
    timeout: float | None = None,
) -> Call[list[ScoredItem]]:
    """The nearest items by cosine."""
    filters = _messages.filter_fields(exclude_item_ids, allow, tags)
    rules = _messages.rule_fields(max_per_tag, boosts, include_tags)
    message = pb.SimilarItemsRequest(item_id=text("item_id", item_id), k=k, **filters, **rules)
    return Call("SimilarItems", message, _messages.scored_items, timeout)


def get_history(
    user_id: str, *, page_size: int = 100, page_token: str = "", timeout: float | None = None
) -> Call[HistoryPage]:
    """One page of the user's events, oldest first."""
    message = pb.GetHistoryRequest(
        user_id=text("user_id", user_id), page_size=page_size, page_token=page_token
    )
    return Call("GetHistory", message, _messages.history_page, timeout)


def delete_user(user_id: str, *, timeout: float | None = None) -> Call[bool]:
    """Returns whether the user's bytes are gone from the store's files too, and not only deleted."""
    message = pb.DeleteUserRequest(user_id=text("user_id", user_id))
    return Call("DeleteUser", message, lambda reply: not reply.erasure_delayed, timeout)


def delete_events(
    user_id: str, event_ids: Sequence[str], *, timeout: float | None = None
) -> Call[DeleteResult]:
    """Leaves the history as if these events had never been sent, and refuses their ids from then on."""
    message = pb.DeleteEventsRequest(
        user_id=text("user_id", user_id), event_ids=id_list("event_ids", event_ids)
    )
    return Call(
        "DeleteEvents", message, lambda reply: DeleteResult(reply.deleted, reply.erasure_delayed), timeout
    )


def merge_users(from_user_id: str, to_user_id: str, *, timeout: float | None = None) -> Call[MergeResult]:
    """Moves all of a guest's events into an account's history. It is safe to repeat."""
    message = pb.MergeUsersRequest(
        from_user_id=text("from_user_id", from_user_id), to_user_id=text("to_user_id", to_user_id)
    )
    return Call(
        "MergeUsers",
        message,
        lambda reply: MergeResult(reply.merged, reply.duplicates, reply.erased),
        timeout,
    )


def update_items(items: Iterable[ItemUpdate], *, timeout: float | None = None) -> Call[None]:
    """Describes, tags, hides or shows items, for every later request."""
    message = catalogue_pb2.UpdateItemsRequest()
    for item in items:
        tags = None if item.tags is None else catalogue_pb2.TagList(tags=id_list("tags", item.tags))
        update = message.items.add(
            item_id=text("item_id", item.item_id), tags=tags, hidden=item.hidden, title=item.title
        )
        if isinstance(item.vector, str | bytes):
            raise TypeError(f"the vector of item {item.item_id!r} must be a list of numbers")
        if item.vector is not None:
            update.vector.extend(map(float, item.vector))
            update.clear_vector = not update.vector
    return Call("UpdateItems", message, lambda _: None, timeout, divisible="items")


def get_items(item_ids: Sequence[str], *, timeout: float | None = None) -> Call[list[Item]]:
    """What the catalogue says of each item."""

    def convert(reply: catalogue_pb2.GetItemsResponse) -> list[Item]:
        return [
            Item(i.item_id, list(i.tags), i.hidden, i.known, i.title, list(i.vector)) for i in reply.items
        ]

    message = catalogue_pb2.GetItemsRequest(item_ids=id_list("item_ids", item_ids))
    return Call("GetItems", message, convert, timeout, divisible="item_ids")


def load_model(
    path: str | PathLike[str], *, traffic_share: float | None = None, timeout: float = _SWAP_TIMEOUT
) -> Call[ModelStatus]:
    """Swaps in the bundle at `path`, under the server's --model-root, or serves it to a share of users."""
    message = admin_pb2.LoadModelRequest(path=fspath(path), traffic_share=traffic_share)
    return Call("LoadModel", message, _model_status, timeout)


def rollback_model(
    *, model_version: str = "", immediate: bool = False, timeout: float = _SWAP_TIMEOUT
) -> Call[ModelStatus]:
    """Returns to the model that the last swap replaced. `immediate` encodes no users before the switch.

    Naming the `model_version` wanted makes it safe to repeat. Otherwise a second call undoes the first, so
    it is never retried.
    """
    message = admin_pb2.RollbackModelRequest(model_version=model_version, immediate=immediate)
    return Call("RollbackModel", message, _model_status, timeout, repeatable=bool(model_version))


def promote_canary(*, model_version: str = "", timeout: float = _SWAP_TIMEOUT) -> Call[ModelStatus]:
    """Serves the canary to everybody. Naming its `model_version` makes the call safe to repeat."""
    message = admin_pb2.PromoteCanaryRequest(model_version=model_version)
    return Call("PromoteCanary", message, _model_status, timeout, repeatable=bool(model_version))


def drop_canary(*, timeout: float = _SWAP_TIMEOUT) -> Call[ModelStatus]:
    """Returns the canary's users to the current model."""
    return Call("DropCanary", admin_pb2.DropCanaryRequest(), _model_status, timeout)


def get_model(*, timeout: float | None = None) -> Call[ModelStatus]:
    """The model being served, any canary, how they are doing, and what a rollback would serve."""
    return Call("GetModel", admin_pb2.GetModelRequest(), _model_status, timeout)


def _model_status(reply: admin_pb2.ModelStatus) -> ModelStatus:
    return ModelStatus(
        reply.model_version,
        reply.previous_model_version,
        list(reply.warnings),
        reply.encoder_version,
        reply.canary_version,
        reply.canary_share,
        [LiveQuality(*(getattr(each, f.name) for f in fields(LiveQuality))) for each in reply.live_quality],
    )
