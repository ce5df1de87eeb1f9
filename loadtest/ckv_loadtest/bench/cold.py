"""A crowd of users with no codes, under a short deadline: with partial replies, and without."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ckv_loadtest import session
from ckv_loadtest.bench.harness import K, Options, collective
from ckv_loadtest.bench.servers import full_window_histories, on_core, start_server, store_histories
from ckv_loadtest.generator import offer
from ckv_loadtest.local_server import ServerProcess
from ckv_loadtest.traffic import Traffic
from ckv_models.synthetic import random_bundle
from collectivekv._channel import Endpoint
from collectivekv.v1 import recommender_pb2 as pb

_EVENTS = 2000
_DEADLINE_SECONDS = 0.1
_MOST_WARMING_SECONDS = 600


class _EachOnce(Traffic):
    """Every user asks once, at a random moment."""

    def requests(self) -> Iterator[pb.RecommendRequest]:
        for user_id, request in zip(self.user_ids, super().requests(), strict=False):
            request.user_id = user_id
            yield request

    def gaps(self, rate: float) -> Iterator[float]:
        moments = np.sort(self._rng.uniform(0, len(self.user_ids) / rate, len(self.user_ids)))
        yield from np.diff(moments, prepend=0).tolist()


def run(options: Options) -> dict[str, Any]:
    """`users` arrive over `seconds`. Each request stores an event and asks for the top 100."""
    users, events = options.users or 400, min(_EVENTS, options.config.window)
    traffic = _EachOnce(
        full_window_histories(replace(options.config, window=events), users), users, K, seed=0
    )
    bundle = random_bundle(collective(options.config))
    result: dict[str, Any] = {"users": users, "events": events, "deadline_ms": 1000 * _DEADLINE_SECONDS}
    cases = {"waiting_": ("--partial-events", "0", "--saved-codes-bytes", "0"), "": ()}
    with tempfile.TemporaryDirectory() as directory:
        store_histories(traffic, Path(directory))
        for name, flags in cases.items():
            with (
                start_server(bundle, Path(directory), "--device", str(options.device), *flags) as server,
                on_core(-1),
            ):
                figures = session.run(_measure(server, traffic, options.seconds))
                began, owed = time.perf_counter(), server.metric("ckv_partial_replies_total")
                while (
                    server.metric("ckv_warmed_users_total") < owed
                    and time.perf_counter() < began + _MOST_WARMING_SECONDS
                ):
                    time.sleep(0.5)
                figures["further_seconds_to_warm"] = time.perf_counter() - began
                figures["resident_users"] = server.metric("ckv_cache_users")
            result |= {name + key: value for key, value in figures.items()}
    return result


async def _measure(server: ServerProcess, traffic: Traffic, seconds: float) -> dict[str, Any]:
    users = len(traffic.user_ids)
    async with session.connected(Endpoint(server.target)) as connection:
        with closing(connection.transport(False, _DEADLINE_SECONDS)) as transport:
            tally = await offer(transport, traffic, users / seconds, seconds)
    summary = tally.summary()
    return {
        "answered_share": (tally.sent - tally.errors.total() - tally.popular) / users,
        "partial_share": tally.partial / users,
        "stored_share": server.metric("ckv_events_total", status="accepted") / users,
        "p50_ms": summary["p50_ms"],
        "p99_ms": summary["p99_ms"],
    }
