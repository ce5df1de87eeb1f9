"""`RecommenderService`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from time import perf_counter

import grpc

from ckv_models.errors import InputError
from ckv_server.jobs import Overloaded, RecommendJob
from ckv_server.metrics import Metrics
from ckv_server.rpc import replies
from ckv_server.rpc.accounting import Meter, unary
from ckv_server.rpc.dispatch import Dispatcher
from ckv_server.rpc.parsing import Parser
from ckv_server.settings import ServerSettings
from collectivekv.v1 import recommender_pb2 as pb


class RecommenderService:
    def __init__(
        self, dispatcher: Dispatcher, parser: Parser, settings: ServerSettings, metrics: Metrics
    ) -> None:
        self._dispatcher, self._parser, self._settings = dispatcher, parser, settings
        self._batches, self._streams = Meter(metrics, "BatchRecommend"), Meter(metrics, "StreamRecommend")
        self.Ingest = unary(self._ingest, Meter(metrics, "Ingest"))
        self.Recommend = unary(self._recommend, Meter(metrics, "Recommend"))
        self.BatchRecommend = unary(self._batch_recommend, self._batches, counts_itself=True)
        self.DeleteUser = unary(self._delete_user, Meter(metrics, "DeleteUser"))

    async def _ingest(self, request: pb.IngestRequest) -> pb.IngestResponse:
        return replies.ingest_reply(await self._dispatcher.run(self._parser.ingest(request)))

    async def _recommend(self, request: pb.RecommendRequest) -> pb.RecommendResponse:
        job = await self._dispatcher.run(self._parser.recommend(request))
        return replies.recommend_reply(job, request.request_id)

    async def _delete_user(self, request: pb.DeleteUserRequest) -> pb.DeleteUserResponse:
        job = await self._dispatcher.run(self._parser.delete(request))
        return pb.DeleteUserResponse(erasure_delayed=not job.erased)

    async def _batch_recommend(self, batch: pb.BatchRecommendRequest) -> pb.BatchRecommendResponse:
        self._parser.check_batch(batch)
        futures = [asyncio.get_running_loop().create_future() for _ in batch.requests]
        with _Requests(self._dispatcher, self._parser, self._batches) as requests:
            for request, future in zip(batch.requests, futures, strict=True):
                requests.start(request, future.set_result)
            if futures:
                await asyncio.wait(futures)
        return pb.BatchRecommendResponse(responses=[future.result() for future in futures])

    async def StreamRecommend(
        self, incoming: AsyncIterator[pb.RecommendRequest], context: grpc.aio.ServicerContext
    ) -> None:
        """Reads while it writes, and stops reading when too many replies are owed."""
        finished: asyncio.Queue[pb.RecommendResponse] = asyncio.Queue()
        room = asyncio.Semaphore(self._settings.max_batch_requests)

        async def write() -> None:
            while True:
                await context.write(await finished.get())
                room.release()

        with _Requests(self._dispatcher, self._parser, self._streams) as requests:
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(write())
                async for request in incoming:
                    await room.acquire()
                    requests.start(request, finished.put_nowait)
                for _ in range(self._settings.max_batch_requests):  # Until every reply is written.
                    await room.acquire()
                writer.cancel()


class _Requests:
    """The requests of one batch or stream. Each gets a reply or an error, unless the call ends first."""

    def __init__(self, dispatcher: Dispatcher, parser: Parser, meter: Meter) -> None:
        self._dispatcher, self._parser, self._meter = dispatcher, parser, meter
        self._running: set[RecommendJob] = set()

    def start(self, request: pb.RecommendRequest, send: Callable[[pb.RecommendResponse], None]) -> None:
        began = perf_counter()
        try:
            job = self._parser.recommend(request)
            self._dispatcher.start(job, partial(self._finish, began, request.request_id, send))
            self._running.add(job)
        except (InputError, Overloaded) as error:
            self._meter.record(began, error)
            send(replies.error_reply(error, request.request_id))

    def _finish(
        self, began: float, request_id: str, send: Callable[[pb.RecommendResponse], None], job: RecommendJob
    ) -> None:
        self._running.remove(job)
        self._meter.record(began, job.error)
        send(
            replies.error_reply(job.error, request_id)
            if job.error
            else replies.recommend_reply(job, request_id)
        )

    def __enter__(self) -> "_Requests":
        return self

    def __exit__(self, *_: object) -> None:
        self._meter.cancelled(len(self._running))
        for job in self._running:
            job.abandoned = True
