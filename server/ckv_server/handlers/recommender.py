"""`RecommenderService`."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter

from ckv_models.errors import InputError
from ckv_server.errors import Overloaded
from ckv_server.handlers import replies
from ckv_server.handlers.access import Access
from ckv_server.handlers.endpoints import Endpoint
from ckv_server.handlers.parsing import Parser, decode, page_token
from ckv_server.handlers.status import Meter
from ckv_server.metrics import Metrics
from ckv_server.scheduler.dispatch import Dispatcher, SideThread
from ckv_server.scheduler.jobs import RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_store.base import Store
from collectivekv.v1 import recommender_pb2 as pb

Send = Callable[[pb.RecommendResponse], None]


class RecommenderService:
    descriptor = pb.DESCRIPTOR.services_by_name["RecommenderService"]

    def __init__(
        self,
        parser: Parser,
        dispatcher: Dispatcher,
        reads: SideThread,
        scheduler: Scheduler,
        store: Store,
        metrics: Metrics,
    ) -> None:
        self._dispatcher, self._parser, self._reads = dispatcher, parser, reads
        self._scheduler, self._store = scheduler, store
        self._batches, streams = Meter(metrics, "BatchRecommend"), Meter(metrics, "StreamRecommend")
        self.endpoints = {
            "Ingest": Endpoint(self._ingest, Access.APP),
            "Recommend": Endpoint(self._recommend, Access.APP),
            "BatchRecommend": Endpoint(self._batch_recommend, Access.APP, counts_itself=True),
            "StreamRecommend": Endpoint(lambda: Requests(dispatcher, parser, streams), Access.APP),
            "Rank": Endpoint(self._rank, Access.APP),
            "SimilarItems": Endpoint(self._similar_items, Access.APP),
            "GetHistory": Endpoint(self._get_history, Access.HISTORY),
            "DeleteUser": Endpoint(self._delete_user, Access.HISTORY),
            "DeleteEvents": Endpoint(self._delete_events, Access.HISTORY),
        }

    async def _ingest(self, request: pb.IngestRequest) -> pb.IngestResponse:
        return replies.ingest_reply(await self._dispatcher.run(self._parser.ingest(request)))

    async def _recommend(self, request: pb.RecommendRequest) -> pb.RecommendResponse:
        job = await self._dispatcher.run(self._parser.recommend(request))
        return replies.recommend_reply(job, request.request_id)

    async def _rank(self, request: pb.RankRequest) -> pb.RecommendResponse:
        job = await self._dispatcher.run(self._parser.rank(request))
        return replies.recommend_reply(job, request.request_id)

    async def _similar_items(self, request: pb.SimilarItemsRequest) -> pb.SimilarItemsResponse:
        item_id, wanted = self._parser.similar(request)
        model = self._scheduler.model
        item_ids, scores = await self._reads.run(partial(model.similar, item_id, wanted))
        items = [pb.ScoredItem(item_id=i, score=score) for i, score in zip(item_ids, scores, strict=True)]
        return pb.SimilarItemsResponse(items=items, model_version=model.version)

    async def _get_history(self, request: pb.GetHistoryRequest) -> pb.GetHistoryResponse:
        user_id, size, after = self._parser.history(request)
        entries = await self._reads.run(partial(self._store.history, user_id, size + 1, after))
        reply = pb.GetHistoryResponse(next_page_token=page_token(entries[size - 1]) if entries[size:] else "")
        for time, _, item_id, event_id, event_type in entries[:size]:
            event = reply.events.add(
                user_id=user_id, item_id=item_id, event_id=event_id, event_type=event_type
            )
            event.time.seconds, event.time.nanos = divmod(1000 * time, 1_000_000_000)
        return reply

    async def _delete_user(self, request: pb.DeleteUserRequest) -> pb.DeleteUserResponse:
        job = await self._dispatcher.run(self._parser.delete(request))
        return pb.DeleteUserResponse(erasure_delayed=not job.erased)

    async def _delete_events(self, request: pb.DeleteEventsRequest) -> pb.DeleteEventsResponse:
        job = await self._dispatcher.run(self._parser.delete_events(request))
        return pb.DeleteEventsResponse(deleted=job.deleted, erasure_delayed=not job.erased)

    async def _batch_recommend(self, batch: pb.BatchRecommendRequest) -> pb.BatchRecommendResponse:
        self._parser.check_batch(batch)
        responses: dict[int, pb.RecommendResponse] = {}
        count, done = len(batch.requests), asyncio.Event()

        def collect(position: int, response: pb.RecommendResponse) -> None:
            responses[position] = response
            if len(responses) == count:
                done.set()

        with Requests(self._dispatcher, self._parser, self._batches) as requests:
            for position, request in enumerate(batch.requests):
                requests.start(request, partial(collect, position))
            if count:
                await done.wait()
        return pb.BatchRecommendResponse(responses=[responses[position] for position in range(count)])


class Requests:
    """The requests of one batch or stream. Each gets a reply or an error, unless the call ends first."""

    def __init__(self, dispatcher: Dispatcher, parser: Parser, meter: Meter) -> None:
        self._dispatcher, self._parser, self._meter = dispatcher, parser, meter
        self._running: set[RecommendJob] = set()

    def start(self, message: pb.RecommendRequest | bytes, send: Send) -> None:
        began, request_id = perf_counter(), ""
        try:
            request = decode(pb.RecommendRequest, message) if isinstance(message, bytes) else message
            request_id = self._parser.id("request_id", request.request_id)
            job = self._parser.recommend(request)
            self._dispatcher.start(job, partial(self._finish, began, request_id, send))
            self._running.add(job)
        except (InputError, Overloaded) as error:
            self._meter.record(began, error)
            send(replies.error_reply(error, request_id))

    def _finish(self, began: float, request_id: str, send: Send, job: RecommendJob) -> None:
        self._running.remove(job)
        self._meter.record(began, job.error)
        send(
            replies.error_reply(job.error, request_id)
            if job.error
            else replies.recommend_reply(job, request_id)
        )

    def __enter__(self) -> "Requests":
        return self

    def __exit__(self, *_: object) -> None:
        self._meter.cancelled(len(self._running))
        for job in self._running:
            job.abandoned = True
