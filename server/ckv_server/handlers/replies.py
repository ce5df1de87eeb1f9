"""Turns finished jobs into replies."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ckv_server.handlers.status import status_of
from ckv_server.scheduler.jobs import IngestJob, RecommendJob
from ckv_store.events import Status
from collectivekv.v1 import recommender_pb2 as pb

_STATUSES = {status: getattr(pb, f"EVENT_STATUS_{status.name}") for status in Status}


def error_reply(error: Exception, request_id: str) -> pb.RecommendResponse:
    code, message = status_of(error)
    return pb.RecommendResponse(request_id=request_id, error=pb.Error(code=code.value, message=message))


def ingest_reply(job: IngestJob) -> pb.IngestResponse:
    outcomes = job.outcomes or []
    counts = Counter(outcome.status for outcome in outcomes)
    reply = pb.IngestResponse(
        accepted=counts[Status.ACCEPTED],
        duplicates=counts[Status.DUPLICATE],
        conflicts=counts[Status.CONFLICT],
        erased=counts[Status.ERASED],
    )
    for status, event_id in outcomes:
        reply.outcomes.add(status=_STATUSES[status], event_id=event_id)
    return reply


def recommend_reply(job: RecommendJob, request_id: str) -> pb.RecommendResponse:
    reply = pb.RecommendResponse.FromString(job.items + _head(job.model_version, job.popular, job.partial))
    if request_id:
        reply.request_id = request_id
    for item_id in job.unscored:
        reply.items.add(item_id=item_id, unscored=True)
    if job.tags:
        add_tags(reply.items, job.tags)
    for status, event_id in job.outcomes or ():
        reply.outcomes.add(status=_STATUSES[status], event_id=event_id)
    return reply


def add_tags(items: Iterable[pb.ScoredItem], tags: Iterable[Sequence[str]]) -> None:
    for item, own in zip(items, tags, strict=True):
        item.tags.extend(own)


@lru_cache(16)
def _head(model_version: str, popular: bool, partial: bool) -> bytes:
    source = pb.SOURCE_POPULAR if popular else pb.SOURCE_MODEL
    return pb.RecommendResponse(
        model_version=model_version, source=source, partial=partial
    ).SerializeToString()
