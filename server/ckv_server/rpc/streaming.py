"""A stream of requests, whose replies go out as they are ready."""

import asyncio
from collections.abc import AsyncIterator

import grpc

from ckv_server.handlers.recommender import Requests
from collectivekv.v1 import recommender_pb2 as pb


async def answer_stream(
    requests: Requests, most_owed: int, incoming: AsyncIterator[bytes], context: grpc.aio.ServicerContext
) -> None:
    """Reads while it writes, and stops reading when too many replies are owed."""
    finished: asyncio.Queue[pb.RecommendResponse] = asyncio.Queue()
    room = asyncio.Semaphore(most_owed)

    async def write() -> None:
        while True:
            await context.write((await finished.get()).SerializeToString())
            room.release()

    with requests:
        try:
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(write())
                async for data in incoming:
                    await room.acquire()
                    requests.start(data, finished.put_nowait)
                for _ in range(most_owed):  # Until every reply is written.
                    await room.acquire()
                writer.cancel()
        except* grpc.aio.BaseError:
            pass  # The caller has gone.
