"""One replica's figures, from a real server that serves the bundle to synthetic users."""

import tempfile
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from ckv_loadtest import session
from ckv_loadtest.bench.harness import K
from ckv_loadtest.bench.servers import saturate
from ckv_loadtest.local_server import LocalServer, ServerProcess
from ckv_loadtest.sizing.plan import Demand, Figures
from ckv_loadtest.traffic import Traffic
from ckv_models.bundle import Bundle
from ckv_models.cache_layout import CacheLayout
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_server.control.budget import divide
from ckv_server.engine.footprint import footprint
from ckv_server.settings import ServerSettings
from collectivekv._channel import Endpoint
from collectivekv.v1 import recommender_pb2 as pb

_USERS = 32  # Each is a caller too.
_SESSIONS = 8


def measure(path: Path, demand: Demand, device: str, seconds: float, rate: float | None) -> Figures:
    """A `rate` that is given takes the place of the one that `seconds` of load would find."""
    bundle = Bundle.load(path)
    sizes = footprint(bundle.model)
    room = sizes.pool_bytes + 2 * _USERS * (sizes.resident_bytes_per_user + 4 * len(bundle.item_ids))
    with (
        tempfile.TemporaryDirectory() as store,
        LocalServer(
            path, Path(store), "--cache-bytes", str(room), "--device", device, "--log-level", "warning"
        ) as server,
    ):
        figures = session.run(_observe(server, bundle, demand.history, seconds, rate))
    return replace(figures, sample_bytes=divide(demand.cache_bytes, bundle).sample)


def _histories(item_ids: list[str], history: int) -> Histories:
    items = np.random.default_rng(0).integers(len(item_ids), size=_USERS * history, dtype=np.int32)
    starts, users = np.arange(_USERS) * history, [str(user) for user in range(_USERS)]
    return Histories(users, item_ids, items, np.zeros(len(items), np.int64), starts, starts + history)


async def _partial_seconds(
    server: ServerProcess, connection: session.Session, bundle: Bundle, history: int
) -> float:
    """The time to encode a session as long as a partial reply's events. Their read is not in it."""
    newest = ServerSettings.partial_events
    if min(history, CacheLayout(bundle.config).needed_events) <= newest:
        return 0.0
    events = [pb.Event(item_id=item_id) for item_id in islice(cycle(bundle.item_index), newest)]
    before = server.metric("ckv_stage_duration_seconds_sum", stage="rebuild")
    await connection.each("Recommend", [pb.RecommendRequest(events=events)] * _SESSIONS, concurrency=1)
    return (server.metric("ckv_stage_duration_seconds_sum", stage="rebuild") - before) / _SESSIONS


async def _observe(
    server: ServerProcess, bundle: Bundle, history: int, seconds: float, rate: float | None
) -> Figures:
    config, pools = bundle.config, int(server.metric("ckv_cache_bytes"))
    traffic = Traffic(_histories(bundle.item_ids, history), _USERS, K, seed=0)
    async with session.prepared(Endpoint(server.target), traffic) as connection:
        cache = server.metric("ckv_cache_bytes")
        # A short history is encoded in the batch's own step.
        encoding = sum(server.metric("ckv_stage_duration_seconds_sum", stage=s) for s in ("rebuild", "model"))
        figures = Figures(
            bytes_per_user=round((cache - pools) / server.metric("ckv_cache_users")),
            full_kv_bytes_per_user=min(history, config.window) * config.full_kv_bytes_per_event,
            pool_bytes=pools,
            process_bytes=int(server.metric("process_resident_memory_bytes")),
            replica_rate=rate or 0,
            rebuild_seconds=encoding / _USERS,
            partial_seconds=await _partial_seconds(server, connection, bundle, history),
        )
        if rate:
            return figures
        tally = await saturate(connection.transport(False, 600), traffic, _USERS, seconds)
        if tally.errors:
            raise InputError(f"requests failed during the measurement: {dict(tally.errors)}")
        return replace(figures, replica_rate=tally.sent / tally.elapsed)
