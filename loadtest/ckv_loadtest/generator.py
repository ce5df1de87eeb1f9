"""Open-loop load: requests leave on schedule, whether or not earlier ones have been answered.

Latency runs from the scheduled send, so a stall anywhere, this process included, shows in full.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass

from ckv_loadtest import session
from ckv_loadtest.tally import Tally
from ckv_loadtest.traffic import Traffic
from ckv_loadtest.transports import Transport
from collectivekv._channel import Endpoint
from collectivekv.v1 import recommender_pb2 as pb

log = logging.getLogger(__name__)

_MAX_IN_FLIGHT = 20_000
_MAX_TRIALS = 12
_PRECISION = 1.1  # The search ends when a passing and a failing rate are this close.


@dataclass(frozen=True)
class Load:
    rate: float
    duration: float
    timeout: float = 5.0
    stream: bool = False
    max_p99_ms: float | None = None  # If given, `rate` is where the search for the highest rate starts.
    connections: int = 1


async def offer(transport: Transport, traffic: Traffic, rate: float, duration: float) -> Tally:
    """Sends Poisson traffic for `duration` seconds, then waits for the last replies."""
    tally, running = Tally(rate, duration), set[asyncio.Task]()

    async def call(request: pb.RecommendRequest, due: float) -> None:
        tally.record_send(time.perf_counter() - due)
        answer = await transport.ask(request)
        if isinstance(answer, str):
            tally.errors[answer] += 1
        else:
            tally.record_reply(due - began, time.perf_counter() - due)
            tally.popular += answer.source == pb.SOURCE_POPULAR
            tally.partial += answer.partial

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


async def search_rate(
    trial: Callable[[float], Awaitable[Tally]], rate: float, max_p99_ms: float
) -> list[Tally]:
    """Doubles or halves the rate until it has one that passes and one that fails, then bisects."""
    trials: list[Tally] = []
    passed = failed = None
    while len(trials) < _MAX_TRIALS and not (passed and failed and failed <= passed * _PRECISION):
        trials.append(await trial(rate))
        if trials[-1].meets(max_p99_ms):
            passed = rate
        else:
            failed = rate
        rate = (passed * failed) ** 0.5 if passed and failed else rate * 2 if passed else rate / 2
    return trials


def run_load(endpoint: Endpoint, traffic: Traffic, load: Load) -> list[Tally]:
    """One tally, or one for each trial of a search."""

    async def run() -> list[Tally]:
        async with session.prepared(endpoint, traffic, load.connections) as server:

            async def trial(rate: float) -> Tally:
                log.info("sending %.4g requests a second for %g s", rate, load.duration)
                with closing(server.transport(load.stream, load.timeout)) as transport:
                    return await offer(transport, traffic, rate, load.duration)

            if load.max_p99_ms is None:
                return [await trial(load.rate)]
            return await search_rate(trial, load.rate, load.max_p99_ms)

    return session.run(run())
