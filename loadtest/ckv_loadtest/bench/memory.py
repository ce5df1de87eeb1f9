"""What resident users really cost, read from the operating system, and what loading them costs."""

import gc
import secrets
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from ckv_loadtest.bench.harness import Options, collective, resident_bytes, time_side_by_side
from ckv_loadtest.bench.residents import synthetic_snapshot
from ckv_models.synthetic import random_bundle
from ckv_server.engine.core import Engine
from ckv_server.engine.footprint import footprint
from ckv_server.engine.options import EngineOptions
from ckv_store.events import HistoryVersion

_LOADED_TOGETHER = 8


def run(options: Options) -> dict[str, Any]:
    """Every user has a full window of synthetic codes, a 32-byte id, a head, and their own seen items."""
    config, device, users = collective(options.config), options.device, options.users or 100_000
    bundle = random_bundle(config)
    sizes = footprint(bundle.model)
    engine = Engine(
        bundle, EngineOptions(sizes.pool_bytes + (users + 16) * sizes.resident_bytes_per_user, device)
    )
    engine.warm_up()
    snapshot, numbers = (
        synthetic_snapshot(config, torch.Generator().manual_seed(0), config.window),
        count(1000),
    )

    def load(count: int) -> None:
        for _ in range(count):
            own = replace(snapshot, history_version=HistoryVersion(next(numbers), secrets.token_bytes(16)))
            engine.install(secrets.token_hex(16), own)

    gc.collect()
    before = resident_bytes()
    load(users)
    host, resident, accounted = resident_bytes() - before, len(engine.cache), engine.cache.nbytes
    on_device = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    per_user = (host + on_device + sizes.pool_bytes) / resident
    timings = time_side_by_side({"load_8_users": lambda: load(_LOADED_TOGETHER)}, 1, options.seconds, device)
    return {
        "users": resident,
        "bytes_per_user": per_user,
        "accounted_bytes_per_user": accounted / resident,
        "full_kv_bytes_per_user": sizes.full_kv_bytes_per_user,
        "share_of_full_cache": per_user / sizes.full_kv_bytes_per_user,
        "process_bytes": resident_bytes(),
        "process_share_of_full_cache": (resident_bytes() + on_device)
        / resident
        / sizes.full_kv_bytes_per_user,
        "device_bytes": on_device,
        "timings": timings,
    }
