"""Turns finished jobs into replies."""

from collections import Counter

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
    source = pb.SOURCE_POPULAR if job.popular else pb.SOURCE_MODEL
    reply = pb.RecommendResponse(model_version=job.model_version, source=source, request_id=request_id)
    if job.partial:
        reply.partial = True
    add = reply.items.add
    for item_id, score in zip(job.item_ids, job.scores, strict=True):
        add(item_id=item_id, score=score)
    for item_id in job.unscored:
        add(item_id=item_id, unscored=True)
    for status, event_id in job.outcomes or ():
        reply.outcomes.add(status=_STATUSES[status], event_id=event_id)
    return reply
