"""Requests a second from two workers against one, when the model is what limits them."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ckv_loadtest.bench.harness import K, Options, collective
from ckv_loadtest.local_server import LocalServer
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from ckv_store.base import open_store
from ckv_store.events import Event
from collectivekv._channel import Endpoint, open_channel
from collectivekv.v1 import recommender_pb2 as pb
from collectivekv.v1.recommender_pb2_grpc import RecommenderServiceStub

_ROUNDS = 5
_CONNECTIONS = 4

Ask = Callable[[], int]


def run(options: Options) -> dict[str, Any]:
    """Each connection repeats a batch call for `batch` resident users. It stores nothing, so no worker waits
    for the disk, and callers cost little. Nothing is pinned: one worker's threads may use every core too."""
    config, users = collective(options.config), [f"user-{n}" for n in range(options.batch or 16)]
    request = pb.BatchRecommendRequest(requests=[pb.RecommendRequest(user_id=user, k=K) for user in users])
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        random_bundle(config).save(directory / "model")
        with closing(open_store(directory / "store")) as store:
            items = np.random.default_rng(0).integers(config.items, size=(len(users), config.window))
            store.append([Event(u, f"item-{i}") for u, row in zip(users, items, strict=True) for i in row])
        callers: dict[int, list[Ask]] = {1: [], 2: []}
        for workers, asks in callers.items():
            flags = "--workers", str(workers), "--device", str(options.device), "--log-level", "warning"
            server = stack.enter_context(LocalServer(directory / "model", directory / "store", *flags))
            for _ in range(_CONNECTIONS):
                channel, _ = open_channel(Endpoint(server.target))
                asks.append(partial(_ask, RecommenderServiceStub(stack.enter_context(channel)), request))
                asks[-1]()  # Makes the users resident in that connection's worker.
        seconds = options.seconds / _ROUNDS
        rounds = [(_rate(callers[1], seconds), _rate(callers[2], seconds)) for _ in range(_ROUNDS)]
    ratios = [two / one for one, two in rounds]
    return {
        "cores": os.cpu_count(),
        "batch": len(users),
        "one_worker_rate": statistics.median(one for one, _ in rounds),
        "two_workers_rate": statistics.median(two for _, two in rounds),
        "speedup": statistics.median(ratios),
        "lowest_speedup": min(ratios),
        "highest_speedup": max(ratios),
    }


def _ask(stub: Any, request: pb.BatchRecommendRequest) -> int:
    replies = stub.BatchRecommend(request, timeout=600).responses
    if failed := [reply for reply in replies if reply.source != pb.SOURCE_MODEL]:
        raise InputError(f"requests failed during the benchmark: {failed[0].error.message}")
    return len(replies)


def _rate(asks: list[Ask], seconds: float) -> float:
    def repeat(ask: Ask) -> int:
        answered = ask()
        while time.perf_counter() < began + seconds:
            answered += ask()
        return answered

    began = time.perf_counter()
    with ThreadPoolExecutor(len(asks)) as pool:
        return sum(pool.map(repeat, asks)) / (time.perf_counter() - began)
