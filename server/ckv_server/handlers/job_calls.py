"""The calls of `RecommenderService` that only make jobs. Front ends answer these, and pass on the rest."""

import asyncio
from functools import partial

from ckv_server.handlers import replies
from ckv_server.handlers.access import Access
from ckv_server.handlers.endpoints import Endpoint
from ckv_server.handlers.intake import Intake
from ckv_server.handlers.parsing import Parser
from ckv_server.handlers.requests import Requests
from ckv_server.handlers.status import Meter
from ckv_server.metrics import Metrics
from ckv_server.scheduler.job_queue import JobQueue
from ckv_server.settings import ServerSettings
from collectivekv.v1 import recommender_pb2 as pb


class JobCalls:
    descriptor = pb.DESCRIPTOR.services_by_name["RecommenderService"]

    def __init__(self, parser: Parser, queue: JobQueue, settings: ServerSettings, metrics: Metrics) -> None:
        self._parser = parser
        self._intake = Intake(queue, settings)
        self._new_batch, new_stream = (
            partial(Requests, self._intake, parser, Meter(metrics, method), settings.max_batch_requests)
            for method in ("BatchRecommend", "StreamRecommend")
        )
        self.endpoints = {
            "Ingest": Endpoint(self._ingest, Access.APP),
            "Recommend": Endpoint(self._recommend, Access.APP, timed=True),
            "BatchRecommend": Endpoint(self._batch_recommend, Access.APP, counts_itself=True, timed=True),
            "StreamRecommend": Endpoint(new_stream, Access.APP, timed=True),
            "Rank": Endpoint(self._rank, Access.APP, timed=True),
        }

    async def _ingest(self, request: pb.IngestRequest) -> pb.IngestResponse:
        return replies.ingest_reply(await self._intake.run(request, self._parser.ingest))

    async def _recommend(self, request: pb.RecommendRequest, deadline: float) -> pb.RecommendResponse:
        job = await self._intake.run(request, self._parser.recommend, deadline)
        return replies.recommend_reply(job, request.request_id)

    async def _rank(self, request: pb.RankRequest, deadline: float) -> pb.RecommendResponse:
        job = await self._intake.run(request, self._parser.rank, deadline)
        return replies.recommend_reply(job, request.request_id)

    async def _batch_recommend(
        self, batch: pb.BatchRecommendRequest, deadline: float
    ) -> pb.BatchRecommendResponse:
        self._parser.check_batch(batch)
        responses: dict[int, pb.RecommendResponse] = {}
        count, done = len(batch.requests), asyncio.Event()

        def collect(position: int, response: pb.RecommendResponse) -> None:
            responses[position] = response
            if len(responses) == count:
                done.set()

        with self._new_batch(deadline) as requests:
            for position, request in enumerate(batch.requests):
                requests.start(request, partial(collect, position))
            if count:
                await done.wait()
        return pb.BatchRecommendResponse(responses=[responses[position] for position in range(count)])
