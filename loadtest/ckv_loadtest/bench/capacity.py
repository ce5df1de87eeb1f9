"""Sustained requests a second when memory is short: both caches get the same `--cache-bytes`."""

import tempfile
from pathlib import Path
from typing import Any

from ckv_loadtest import session
from ckv_loadtest.bench.harness import K, Options
from ckv_loadtest.bench.servers import histories_for, on_core, saturate, start_server
from ckv_loadtest.local_server import ServerProcess
from ckv_loadtest.traffic import Traffic
from ckv_server.engine.footprint import footprint
from collectivekv._channel import Endpoint

_HELD_SHARE = 20


def run(options: Options) -> dict[str, Any]:
    """Users follow Zipf's law, and the full cache holds a twentieth of them. Both servers may save what
    they evict in the store, so a miss costs the full cache a read where it can, and not a rebuild."""
    callers, users = options.batch or 32, max(options.users or 100, 2 * _HELD_SHARE)
    twins = options.twins()
    cache_bytes = users // _HELD_SHARE * footprint(twins["full"].model).resident_bytes_per_user
    if options.trained:  # A small model's pools alone may be larger than that.
        cache_bytes += footprint(twins["collective"].model).pool_bytes
    result: dict[str, Any] = {"callers": callers, "users": users, "cache_bytes": cache_bytes}
    histories = histories_for(options, users)
    flags = "--cache-bytes", str(cache_bytes), "--device", str(options.device)
    for name, bundle in twins.items():
        with (
            tempfile.TemporaryDirectory() as directory,
            start_server(bundle, Path(directory), *flags) as server,
            on_core(-1),
        ):
            traffic = Traffic(histories, users, K, seed=0, skew=1.0)
            figures = session.run(_measure(server, traffic, callers, options.seconds))
        result |= {f"{name}_{key}": value for key, value in figures.items()}
    return result | {"speedup": result["collective_rate"] / result["full_rate"]}


async def _measure(server: ServerProcess, traffic: Traffic, callers: int, seconds: float) -> dict[str, Any]:
    def counts() -> list[float]:
        return [server.metric(f"ckv_cache_{kind}_total") for kind in ("hits", "misses")]

    async with session.prepared(Endpoint(server.target), traffic) as connection:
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
