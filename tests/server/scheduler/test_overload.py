"""A spike, a bot and a flood. LONG_TRIALS=1 uses the reference shape, and with -s prints what it measured.

No assertion depends on a speed.
"""

import asyncio
import gc
import os
import random
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace

import grpc
import numpy as np
import pytest
import uvloop

from ckv_loadtest.bench.servers import on_core
from ckv_models.config import ModelConfig, choose_codes
from ckv_models.synthetic import random_bundle
from ckv_store.base import open_store
from ckv_store.events import Event as Stored
from collectivekv import Event, RecommendRequest
from collectivekv.v1 import recommender_pb2 as pb
from light_caller import STATUSES, LightCaller
from service_harness import LONG, Server, events_of, eventually, small_bundle
from trial_figures import record

USERS, EVENTS = (48, 2048) if LONG else (30, 40)
OVERLOADS = {  # The requests in a call, its deadline in ms, and any --max-pending-calls.
    "batched": (32, 5000, None),
    "batched-hurried": (32, 500, None),
    "unary": (1, 5000, None),
    "unary-hurried": (1, 500, None),
    "unary-hurried-bounded": (1, 500, 128),
}
SERVICE = "/collectivekv.v1.RecommenderService/"


@pytest.fixture(scope="module")
def bundle():
    config = ModelConfig(10_000, "sasrec", 256, 4, 4, 2048)
    return random_bundle(replace(config, codes=choose_codes(config, "default"))) if LONG else small_bundle()


@pytest.fixture
def start(bundle, tmp_path):
    """A server whose users are warm."""

    def started(*flags):
        rng, users = random.Random(0), [f"user-{n}" for n in range(USERS)]
        bundle.save(tmp_path / "bundle")
        with closing(open_store(tmp_path / "store")) as store:
            store.append(
                [
                    Stored(user, item, 1)
                    for user in users
                    for item in rng.choices(bundle.item_ids[:1000], k=EVENTS)
                ]
            )
        server = Server(tmp_path / "bundle", tmp_path / "store", *flags)
        client = server.client()
        for user in users:
            client.recommend(user)
        return server

    return started


class Load:
    """Requests for k = 100 that each carry a new event. It sends ready-made bytes, to be cheap."""

    def __init__(self, caller, per_call):
        self._rng, self._caller, self._per_call = random.Random(0), caller, per_call
        messages = [
            pb.RecommendRequest(
                user_id=f"user-{n % USERS}", k=100, events=[pb.Event(item_id=f"item-{n % 199}")]
            )
            for n in range(4096)
        ]
        if per_call > 1:
            messages = [
                pb.BatchRecommendRequest(requests=self._rng.sample(messages, per_call)) for _ in range(256)
            ]
        self._messages = [message.SerializeToString() for message in messages]
        self.results = []  # (when it was due, seconds until its answer, status)
        self.lag = 0.0  # The most seconds by which a call was sent late.

    def one(self, due):
        def done(status, reply):
            codes = [status] * self._per_call
            if self._per_call > 1 and status == "OK":
                replies = pb.BatchRecommendResponse.FromString(reply).responses
                codes = [STATUSES[reply.error.code] for reply in replies]
            latency = time.perf_counter() - due
            self.results += [(due, latency, code) for code in codes]
            answered.set_result(None)

        answered = asyncio.Future()
        self._caller.call(self._rng.choice(self._messages), done)
        self.lag = max(self.lag, time.perf_counter() - due)
        return answered

    async def closed_loop(self, callers, seconds):
        """The answers a second when `callers` requests are always waiting."""
        began = time.perf_counter()

        async def call():
            while (now := time.perf_counter()) < began + seconds:
                await self.one(now)

        await asyncio.gather(*(call() for _ in range(callers // self._per_call)))
        return self.between(began, began + seconds)["goodput"]

    async def open_loop(self, *phases):
        """Poisson arrivals at each (rate, seconds) in turn. Returns when each phase began."""
        due, starts, running = time.perf_counter(), [], set()
        for rate, seconds in phases:
            starts.append(due)
            while (due := due + self._rng.expovariate(rate / self._per_call)) < starts[-1] + seconds:
                if (ahead := due - time.perf_counter()) > 0.001:
                    await asyncio.sleep(ahead)
                running.add(call := self.one(due))
                call.add_done_callback(running.discard)
        await asyncio.gather(*running)
        return starts

    def between(self, start, end):
        sent = [result for result in self.results if start <= result[0] < end]
        seconds = [latency for _, latency, code in sent if code == "OK"] or [np.nan]
        answered = sum(code == "OK" and start <= due + latency < end for due, latency, code in self.results)
        p50, p99 = np.round(1000 * np.percentile(seconds, [50, 99]), 1).tolist()
        return {
            "goodput": round(answered / (end - start)),
            "p50_ms": p50,
            "p99_ms": p99,
            **Counter(code for *_, code in sent),
        }


def apart(server):
    """A core for each side. Otherwise the callers take CPU from the server in proportion to their rate."""
    for thread in os.listdir(f"/proc/{server.process.pid}/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
    return on_core(-1)


def under_load(server, trial, per_call=1, deadline=120):
    async def run():
        method = SERVICE + ("BatchRecommend" if per_call > 1 else "Recommend")
        with closing(await LightCaller.connect(server.target, method, deadline)) as caller:
            await trial(load := Load(caller, per_call))
            return load

    gc.disable()  # A collection would count as the server's latency.
    try:
        return uvloop.run(run())
    finally:
        gc.enable()


def statuses(load):
    return Counter(code for *_, code in load.results)


def assert_each_was_stored_or_refused(server, codes):
    assert codes.keys() == {"OK", "RESOURCE_EXHAUSTED"}, codes
    assert server.metric("ckv_events_total") == codes["OK"]
    assert server.metric("ckv_requests_total", code="RESOURCE_EXHAUSTED") == codes["RESOURCE_EXHAUSTED"]


async def burst(load):
    await asyncio.gather(*(load.one(time.perf_counter()) for _ in range(400)))


@pytest.mark.parametrize("per_call", [1, 32], ids=["unary", "batched"])
def test_a_spike_is_shed_and_what_was_refused_is_not_stored(start, per_call):
    with start("--max-queue", 8, "--max-batch", 1) as server:
        codes = statuses(under_load(server, lambda load: load.open_loop((50_000, 0.008)), per_call))
        assert server.client().recommend("user-0").source == "model"
        assert_each_was_stored_or_refused(server, codes)


@pytest.mark.parametrize(
    ("flags", "expected"), [((), {"OK"}), (("--max-pending-calls", 4), {"OK", "CANCELLED"})]
)
def test_a_burst_waits_inside_grpc_up_to_a_limit(start, flags, expected):
    with start("--max-wait-ms", 600_000, *flags) as server:
        codes = statuses(under_load(server, burst))
        assert codes.keys() == expected, codes
        assert server.metric("ckv_events_total") == codes["OK"]


@pytest.mark.skipif(not LONG, reason="it only measures")
@pytest.mark.parametrize(("per_call", "deadline_ms", "pending"), OVERLOADS.values(), ids=OVERLOADS)
def test_a_minute_at_three_times_the_peak(start, request, per_call, deadline_ms, pending):
    figures = {"per_call": per_call, "deadline_ms": deadline_ms, "max_pending_calls": pending}

    async def minute(load):
        async def peak_rate():
            return max([await load.closed_loop(callers, 3) for callers in (64, pending or 256)])

        peak, memory = await peak_rate(), []
        running = asyncio.create_task(load.open_loop((peak / 2, 5), (3 * peak, 60), (peak / 2, 10)))
        while not running.done():
            await asyncio.wait([running], timeout=10)
            memory.append(await asyncio.to_thread(server.metric, "process_resident_memory_bytes"))
        before, during, after = running.result()
        figures.update(
            peaks=[peak, await peak_rate()],  # A shared machine's speed drifts.
            before=load.between(before, during),
            during=load.between(during, after),
            after={second: load.between(after + second, after + second + 2) for second in range(0, 10, 2)},
            memory_bytes=memory,
            lag_seconds=round(load.lag, 3),
        )

    with start(*("--max-pending-calls", pending) if pending else ()) as server:
        with apart(server):
            codes = statuses(under_load(server, minute, per_call, deadline_ms / 1000))
        assert server.client().recommend("user-0").source == "model"
        assert codes.keys() <= {"OK", "RESOURCE_EXHAUSTED", "CANCELLED", "DEADLINE_EXCEEDED"}, codes
        assert codes["OK"] <= server.metric("ckv_events_total") <= codes.total() - codes["RESOURCE_EXHAUSTED"]
        if (per_call, deadline_ms, pending) == OVERLOADS["batched"]:  # No call is late or waits in gRPC.
            assert_each_was_stored_or_refused(server, codes)
    record(f"overload-{request.node.callspec.id}", **figures)


@pytest.mark.parametrize("caller", ["stream", "calls"])
def test_a_flood_of_long_sessions_fails_no_warm_request(start, caller):
    seconds, rate, flooded, figures = 20 if LONG else 1, 50, Counter(), {}
    session = pb.RecommendRequest(events=[pb.Event(item_id=f"item-{n % 199}") for n in range(1000)])
    message = session.SerializeToString()

    async def stream(channel):
        call = channel.stream_stream(SERVICE + "StreamRecommend")()
        for _ in range(256):
            await call.write(message)
        while True:
            flooded[STATUSES[pb.RecommendResponse.FromString(await call.read()).error.code]] += 1
            await call.write(message)

    async def calls(channel):
        async def repeat():
            while True:
                flooded[code := (await method(message).code()).name] += 1
                await asyncio.sleep(0 if code == "OK" else 1)

        method = channel.unary_unary(SERVICE + "Recommend")
        await asyncio.gather(*(repeat() for _ in range(256)))

    async def trial(load):
        [before] = await load.open_loop((rate, seconds))
        own = [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(server.target, own) as channel:
            flooding = asyncio.create_task((stream if caller == "stream" else calls)(channel))
            await asyncio.to_thread(eventually, lambda: flooded["OK"] or flooding.done())
            [during] = await load.open_loop((rate, seconds))
            assert not flooding.done()
            flooding.cancel()
        figures.update(
            calm=load.between(before, before + seconds), crowded=load.between(during, during + seconds)
        )

    with start() as server:
        assert statuses(under_load(server, trial)).keys() == {"OK"}
    assert caller == "calls" or flooded.keys() == {"OK"}  # A stream is slowed, and not refused.
    record(f"flood-{caller}", **figures, flood=flooded)


def test_a_bot_fails_nobody_elses_request(start, bundle, tmp_path):
    events, seconds = (500_000, 10) if LONG else (21_000, 0.5)
    with closing(open_store(tmp_path / "store")) as store:
        for first in range(0, events, 1000):
            store.append(
                [Stored("bot", f"item-{n % 150 if n else 150}", n + 10) for n in range(first, first + 1000)]
            )

    others = {}

    def until(end, act):
        while act() and time.perf_counter() < end:
            pass

    async def trial(load):
        client = server.client()
        assert (
            "item-150" not in client.recommend("bot", allow=["item-150", "item-151"]).item_ids
        )  # Seen long ago.
        acts = {
            "idle": lambda: False,
            "sending events": lambda: client.batch_recommend(
                [RecommendRequest("bot", events=events_of([1]))] * 200
            ),
            "forcing rebuilds": lambda: client.recommend("bot", events=[Event(item_id="item-1", time=0)]),
            "being deleted": lambda: client.delete_user("bot") and False,
        }
        for name, act in acts.items():
            acting = asyncio.to_thread(until, time.perf_counter() + seconds, act)
            _, [began] = await asyncio.gather(acting, load.open_loop((200, seconds)))
            others[name] = load.between(began, began + seconds)
        assert client.get_history("bot").events == []

    with start() as server:
        assert statuses(under_load(server, trial)).keys() == {"OK"}
    record("bot", events=events, others=others)
