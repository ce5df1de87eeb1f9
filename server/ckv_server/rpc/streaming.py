"""A stream of requests, whose replies go out as they are ready."""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic

import grpc

from ckv_server.errors import Stopping
from ckv_server.handlers.requests import Requests
from collectivekv.v1 import recommender_pb2 as pb

_IDLE_SECONDS = 2.0  # A stopping server ends a stream that has been idle for this long.
_POLL_SECONDS = 0.1


async def answer_stream(
    requests: Requests,
    most_owed: int,
    incoming: AsyncIterator[bytes],
    context: grpc.aio.ServicerContext,
    stopping: asyncio.Event,
) -> None:
    """Reads while it writes, and stops reading when too many replies are owed."""
    finished: asyncio.Queue[pb.RecommendResponse] = asyncio.Queue()
    room = asyncio.Semaphore(most_owed)
    owed, active, ended = 0, monotonic(), False

    async def write() -> None:
        nonlocal owed, active
        while True:
            await context.write((await finished.get()).SerializeToString())
            owed, active = owed - 1, monotonic()
            room.release()

    async def end_once_idle() -> None:
        await stopping.wait()
        while owed or monotonic() - active < _IDLE_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
        raise Stopping

    with requests:
        try:
            async with asyncio.TaskGroup() as tasks:
                helpers = tasks.create_task(write()), tasks.create_task(end_once_idle())
                async for data in incoming:
                    owed += 1
                    await room.acquire()
                    requests.start(data, finished.put_nowait)
                for _ in range(most_owed):  # Until every reply is written.
                    await room.acquire()
                for helper in helpers:
                    helper.cancel()
        except* grpc.aio.BaseError:
            pass  # The caller has gone.
        except* Stopping:
            ended = True
    if ended:
        raise Stopping("the server is stopping; open another stream")
