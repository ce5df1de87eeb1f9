"""Open-loop load: requests leave on schedule, whether or not earlier ones have been answered.

Latency runs from the scheduled send, so a stall anywhere, this process included, shows in full.
"""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from ckv_loadtest.tally import Tally
from ckv_loadtest.traffic import Traffic
from ckv_models.errors import InputError
from collectivekv.v1 import recommender_pb2 as pb
from collectivekv.v1.recommender_pb2_grpc import RecommenderServiceStub

log = logging.getLogger(__name__)

_MAX_IN_FLIGHT = 20_000
_SETUP_TIMEOUT = 120.0
_SETUP_EVENTS = 500


async def offer(stub: Any, traffic: Traffic, rate: float, duration: float, timeout: float) -> Tally:
    """Sends Poisson traffic for `duration` seconds, then waits for the last replies."""
    tally, running = Tally(rate, duration), set[asyncio.Task]()

    async def call(request: pb.RecommendRequest, due: float) -> None:
        tally.record_send(time.perf_counter() - due)
        try:
            reply = await stub.Recommend(request, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            tally.errors[error.code().name] += 1
        else:
            tally.record_reply(time.perf_counter() - due)
            tally.popular += reply.source == pb.SOURCE_POPULAR

    began, cpu = time.perf_counter(), time.process_time()
    due, end = began, began + duration
    try:
        for gap, request in zip(traffic.gaps(rate), traffic.requests(), strict=False):
            if (due := due + gap) >= end:
                break
            await asyncio.sleep(due - time.perf_counter())
            if time.perf_counter() > end + 1:  # Too far behind ever to catch up.
                tally.unsent += max(1, round((end - due) * rate))
                break
            if len(running) >= _MAX_IN_FLIGHT:
                tally.unsent += 1
                continue
            task = asyncio.create_task(call(request, due))
            running.add(task)
            task.add_done_callback(running.discard)
        await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()
    tally.elapsed = max(duration, time.perf_counter() - began)
    tally.cpu_share = (time.process_time() - cpu) / tally.elapsed
    return tally


@asynccontextmanager
async def prepared(target: str, traffic: Traffic) -> AsyncIterator[Any]:
    """A stub for a server that holds the traffic's users, warm. They are deleted however the test ends."""
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with grpc.aio.insecure_channel(target) as channel:
        stub = RecommenderServiceStub(channel)
        await _each(target, stub.Recommend, [pb.RecommendRequest()])
        try:
            log.info("giving %d load-test users their histories", len(traffic.user_ids))
            await _each(target, stub.Ingest, traffic.histories(_SETUP_EVENTS), concurrency=1)
            await _each(
                target, stub.Recommend, (pb.RecommendRequest(user_id=user) for user in traffic.user_ids)
            )
            gc.freeze()
            yield stub
        finally:
            gc.unfreeze()
            try:
                await _each(
                    target, stub.DeleteUser, (pb.DeleteUserRequest(user_id=u) for u in traffic.user_ids)
                )
            except InputError as error:
                log.warning("could not delete the users under %s: %s", traffic.prefix, error)


async def _each(
    target: str, method: Callable[..., Awaitable[Any]], requests: Iterable[Any], concurrency: int = 8
) -> None:
    remaining = iter(requests)

    async def work() -> None:
        for request in remaining:
            for pause in (0.1, 0.5, 2.0, 5.0, None):
                try:
                    await method(request, timeout=_SETUP_TIMEOUT)
                    break
                except grpc.aio.AioRpcError as error:
                    if pause is None or error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                        raise InputError(
                            f"the server at {target}: {error.code().name}: {error.details()}"
                        ) from None
                    await asyncio.sleep(pause)

    await asyncio.gather(*(work() for _ in range(concurrency)))


def run_load(target: str, traffic: Traffic, rate: float, duration: float, timeout: float) -> dict[str, Any]:
    async def run() -> dict[str, Any]:
        async with prepared(target, traffic) as stub:
            log.info("sending %g requests a second for %g s", rate, duration)
            return (await offer(stub, traffic, rate, duration, timeout)).summary()

    try:
        return asyncio.run(run())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
