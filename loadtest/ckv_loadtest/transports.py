"""The two ways to send a request, behind one interface."""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Protocol

import grpc

from collectivekv._channel import Metadata, user_header
from collectivekv.v1 import recommender_pb2 as pb

_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}

Answer = pb.RecommendResponse | str
"""A reply, or the name of the status that came instead."""


class Transport(Protocol):
    async def ask(self, request: pb.RecommendRequest) -> Answer: ...

    def close(self) -> None: ...


class Spread:
    """Keeps each user on one of several transports, so that only one of a server's workers caches them."""

    def __init__(self, transports: Sequence[Transport]) -> None:
        self._transports = transports

    async def ask(self, request: pb.RecommendRequest) -> Answer:
        return await self._transports[place_of(request.user_id, len(self._transports))].ask(request)

    def close(self) -> None:
        for transport in self._transports:
            transport.close()


def place_of(user_id: str, places: int) -> int:
    return int.from_bytes(hashlib.blake2s(user_id.encode(), digest_size=4).digest()) % places


class Unary:
    def __init__(self, stub: Any, metadata: Metadata, timeout: float) -> None:
        self._call, self._metadata, self._timeout = stub.Recommend, metadata, timeout

    async def ask(self, request: pb.RecommendRequest) -> Answer:
        metadata = self._metadata + user_header(request)
        try:
            return await self._call(request, timeout=self._timeout, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            return error.code().name

    def close(self) -> None:
        pass


class Streamed:
    """All requests share one stream. If it breaks, those in flight fail and the next opens another."""

    def __init__(self, stub: Any, metadata: Metadata, timeout: float) -> None:
        self._stub, self._metadata, self._timeout = stub, metadata, timeout
        self._numbers = count()
        self._waiting: dict[str, asyncio.Future[Answer]] = {}
        self._reader: asyncio.Task | None = None

    async def ask(self, request: pb.RecommendRequest) -> Answer:
        loop = asyncio.get_running_loop()
        if self._reader is None or self._reader.done():
            self._outbox: asyncio.Queue[pb.RecommendRequest] = asyncio.Queue()
            self._reader = asyncio.create_task(self._exchange(self._outbox))
        request.request_id = number = str(next(self._numbers))
        answer = self._waiting[number] = loop.create_future()
        self._outbox.put_nowait(request)
        deadline = loop.call_later(self._timeout, self._settle, number, "DEADLINE_EXCEEDED")
        try:
            return await answer
        finally:
            deadline.cancel()

    def close(self) -> None:
        if self._reader:
            self._reader.cancel()

    def _settle(self, number: str, answer: Answer) -> None:
        if (waiting := self._waiting.pop(number, None)) and not waiting.done():
            waiting.set_result(answer)

    async def _exchange(self, outbox: asyncio.Queue[pb.RecommendRequest]) -> None:
        call, status = self._stub.StreamRecommend(metadata=self._metadata), "UNAVAILABLE"

        async def write() -> None:
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # The reader reports why.
                while True:
                    if (request := await outbox.get()).request_id in self._waiting:
                        await call.write(request)

        writer = asyncio.create_task(write())
        try:
            async for reply in call:
                self._settle(reply.request_id, _CODE_NAMES[reply.error.code] if reply.error.code else reply)
        except grpc.aio.AioRpcError as error:
            status = error.code().name
        finally:
            writer.cancel()
            call.cancel()
            for number in list(self._waiting):
                self._settle(number, status)
