"""Sustained requests a second when memory is short: both caches get the same `--cache-bytes`."""

import tempfile
from pathlib import Path
from typing import Any

from ckv_loadtest import session
from ckv_loadtest.bench.harness import K, Options
from ckv_loadtest.bench.servers import histories_for, on_core, saturate, start_server, store_warm_users
from ckv_loadtest.local_server import ServerProcess
from ckv_loadtest.traffic import Traffic
from ckv_server.engine.footprint import footprint
from ckv_server.settings import ServerSettings
from collectivekv._channel import Endpoint
from collectivekv.v1 import recommender_pb2 as pb

_HELD_SHARE = 20


def run(options: Options) -> dict[str, Any]:
    """Users follow Zipf's law, and the full cache holds a twentieth of them. Both servers may save what
    they evict in the store, so a miss costs the full cache a read where it can, and not a rebuild."""
    callers, users = (
        options.batch or 32,
        max(options.users or (100 if options.trained else 2000), 2 * _HELD_SHARE),
    )
    twins = options.twins()
    cache_bytes = users // _HELD_SHARE * footprint(twins["full"].model).resident_bytes_per_user
    if options.trained:  # A small model's pools alone may be larger than that.
        cache_bytes += footprint(twins["collective"].model).pool_bytes
    result: dict[str, Any] = {"callers": callers, "users": users, "cache_bytes": cache_bytes}
    histories = histories_for(options, users)
    flags = "--cache-bytes", str(cache_bytes), "--device", str(options.device)
    for name, bundle in twins.items():
        traffic = Traffic(histories, users, K, seed=0, skew=1.0)
        with tempfile.TemporaryDirectory() as folder:
            warm = None
            if not options.trained:  # Encoding thousands of users would take a quarter of an hour.
                saved = store_warm_users(
                    bundle, traffic.user_ids, Path(folder), ServerSettings.saved_codes_bytes
                )
                warm = traffic.user_ids[
                    : min(saved, cache_bytes // footprint(bundle.model).resident_bytes_per_user)
                ]
            with start_server(bundle, Path(folder), *flags) as server, on_core(-1):
                figures = session.run(_measure(server, traffic, warm, callers, options.seconds))
        result |= {f"{name}_{key}": value for key, value in figures.items()}
    return result | {"speedup": result["collective_rate"] / result["full_rate"]}


async def _measure(
    server: ServerProcess, traffic: Traffic, warm: list[str] | None, callers: int, seconds: float
) -> dict[str, Any]:
    def counts() -> list[float]:
        return [server.metric(f"ckv_cache_{kind}_total") for kind in ("hits", "misses")]

    endpoint = Endpoint(server.target)
    async with (
        session.prepared(endpoint, traffic) if warm is None else session.connected(endpoint) as connection
    ):
        await connection.each(
            "Recommend", (pb.RecommendRequest(user_id=user) for user in reversed(warm or ()))
        )
        before = counts()
        summary = (await saturate(connection.transport(True, 600), traffic, callers, seconds)).summary()
        hits, misses = (now - then for now, then in zip(counts(), before, strict=True))
        return {
            "rate": summary["achieved_rate"],
            "p99_ms": summary["p99_ms"],
            "errors": summary["errors"],
            "hit_ratio": hits / (hits + misses),
            "resident_users": server.metric("ckv_cache_users"),
        }
