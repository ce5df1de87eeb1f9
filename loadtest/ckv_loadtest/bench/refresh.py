"""Latency while a server swaps to a refresh of its model, beside latency while it does not."""

import asyncio
import secrets
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckv_loadtest import session
from ckv_loadtest.bench.harness import K, Options, collective
from ckv_loadtest.bench.servers import full_window_histories, saturate
from ckv_loadtest.generator import offer
from ckv_loadtest.local_server import LocalServer, ServerProcess
from ckv_loadtest.traffic import Traffic
from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from collectivekv import AsyncClient
from collectivekv._channel import Endpoint

_ROUNDS = 6
_LOAD = 0.3  # Of the peak rate, which needs full batches.
_NEW_ITEMS = 0.05


def run(options: Options) -> dict[str, Any]:
    """Spells of `seconds` take turns. A swap begins with every other one, which lasts until it has ended.

    The server is not pinned: it prepares the new model beside its serving, on any core that has room.
    """
    users, bundle, token = options.users or 64, random_bundle(collective(options.config)), secrets.token_hex()
    traffic = Traffic(full_window_histories(options.config, users), users, K, seed=0)
    with tempfile.TemporaryDirectory() as directory:
        for number in range(_ROUNDS):  # Each is new to the store, as a day's refresh is.
            _refreshed(bundle, 1 + number).save(Path(directory, f"refresh-{number}"))
        flags = "--device", str(options.device), "--admin-token", token
        bundle.save(model := Path(directory, "model"))
        with LocalServer(model, Path(directory, "store"), "--log-level", "warning", *flags) as server:
            return session.run(_measure(server, token, traffic, options.seconds))


def _refreshed(bundle: Bundle, seed: int) -> Bundle:
    """It has more items, and other weights wherever a refresh may."""
    outputs = round(bundle.config.items * (1 + _NEW_ITEMS))
    refresh = random_bundle(replace(bundle.config, outputs=outputs), seed)
    trained = refresh.model.output_parameters()
    kept = {name: tensor for name, tensor in bundle.model.state_dict().items() if name not in trained}
    refresh.model.load_state_dict(kept, strict=False)
    return refresh


async def _measure(server: ServerProcess, token: str, traffic: Traffic, seconds: float) -> dict[str, Any]:
    async def swap(path: str) -> float:
        began = time.perf_counter()
        await admin.load_model(path)
        return time.perf_counter() - began

    async def spell(swapping: asyncio.Task[float] | None = None) -> float:
        """Its p99. If a swap outlasts it, the worst of as many as that takes."""
        with closing(connection.transport(False, 60)) as transport:
            tally = await offer(transport, traffic, rate, seconds)
        if tally.errors:
            raise InputError(f"requests failed during the benchmark: {dict(tally.errors)}")
        [p99] = tally.milliseconds_at([99.0])
        return max(p99, await spell(swapping)) if swapping and not swapping.done() else p99

    async with (
        session.prepared(Endpoint(server.target), traffic) as connection,
        AsyncClient(server.target, token=token) as admin,
    ):
        peak = await saturate(connection.transport(False, 60), traffic, 32, seconds / 2)
        rate, before = _LOAD * peak.sent / peak.elapsed, server.metric("ckv_cache_rebuilds_total")
        steady, swapping, durations = [], [], []
        for number in range(_ROUNDS):
            steady.append(await spell())
            swapping.append(await spell(task := asyncio.create_task(swap(f"refresh-{number}"))))
            durations.append(await task)
        rebuilds = server.metric("ckv_cache_rebuilds_total") - before
    return {
        "users": len(traffic.user_ids),
        "rate": rate,
        "swap_seconds": statistics.median(durations),
        "rebuilds": rebuilds,
        "steady_p99_ms": statistics.median(steady),
        "swapping_p99_ms": statistics.median(swapping),
        "p99_over_steady": statistics.median(swapping) / statistics.median(steady),
        "rounds": {"steady_p99_ms": steady, "swapping_p99_ms": swapping},
    }
