"""Connections to a server that holds the load test's users, for as long as the test runs."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from ckv_loadtest.traffic import Traffic
from ckv_loadtest.transports import Spread, Streamed, Transport, Unary, place_of
from ckv_models.errors import InputError
from collectivekv._channel import Endpoint, Metadata, open_channel, user_header
from collectivekv.v1 import recommender_pb2 as pb
from collectivekv.v1.recommender_pb2_grpc import RecommenderServiceStub

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_SETUP_TIMEOUT = 120.0
_SETUP_EVENTS = 500
_PAUSES = (0.1, 0.5, 2.0, 5.0, None)  # Between tries, while the server sheds load.


@dataclass(frozen=True)
class Session:
    target: str
    stubs: Sequence[Any]  # One for each connection.
    metadata: Metadata

    def transport(self, stream: bool, timeout: float) -> Transport:
        each: list[Transport] = [
            (Streamed if stream else Unary)(s, self.metadata, timeout) for s in self.stubs
        ]
        return each[0] if len(each) == 1 else Spread(each)

    async def each(self, method: str, requests: Iterable[Any], concurrency: int = 8) -> None:
        remaining = iter(requests)

        async def work() -> None:
            for request in remaining:
                await self._insist(method, request)

        workers = [asyncio.create_task(work()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _insist(self, method: str, request: Any) -> None:
        stub = self.stubs[place_of(getattr(request, "user_id", ""), len(self.stubs))]
        metadata = self.metadata + user_header(request)
        for pause in _PAUSES:
            try:
                await getattr(stub, method)(request, timeout=_SETUP_TIMEOUT, metadata=metadata)
                return
            except grpc.aio.AioRpcError as error:
                if pause is None or error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                    status = f"{error.code().name}: {error.details()}"
                    raise InputError(f"the server at {self.target} refused {method}: {status}") from None
                await asyncio.sleep(pause)


@asynccontextmanager
async def connected(endpoint: Endpoint, connections: int = 1) -> AsyncIterator[Session]:
    async with AsyncExitStack() as stack:
        stubs = []
        for _ in range(connections):
            try:
                channel, metadata = open_channel(endpoint, aio=True)
            except (OSError, ValueError) as error:
                raise InputError(str(error)) from error
            stubs.append(RecommenderServiceStub(await stack.enter_async_context(channel)))
            await Session(endpoint.target, stubs[-1:], metadata).each("Recommend", [pb.RecommendRequest()])
        yield Session(endpoint.target, stubs, metadata)


@asynccontextmanager
async def prepared(endpoint: Endpoint, traffic: Traffic, connections: int = 1) -> AsyncIterator[Session]:
    """Gives the users their histories, and asks once for each. They are deleted however the test ends."""
    async with connected(endpoint, connections) as session:
        try:
            log.info("giving %d load-test users their histories", len(traffic.user_ids))
            await session.each("Ingest", traffic.histories(_SETUP_EVENTS), concurrency=1)
            # The busiest last, so that a small cache is left holding them.
            await session.each(
                "Recommend", (pb.RecommendRequest(user_id=u) for u in reversed(traffic.user_ids))
            )
            gc.freeze()  # A full collection would stall the schedule.
            yield session
        finally:
            gc.unfreeze()
            try:
                await session.each("DeleteUser", (pb.DeleteUserRequest(user_id=u) for u in traffic.user_ids))
            except InputError as error:
                log.warning("could not delete the users under %s: %s", traffic.prefix, error)


def run(work: Coroutine[Any, Any, Result]) -> Result:
    """Like `asyncio.run`, but SIGTERM cancels the work as Ctrl-C does, so that it cleans up."""

    async def main() -> Result:
        task = asyncio.create_task(work)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
