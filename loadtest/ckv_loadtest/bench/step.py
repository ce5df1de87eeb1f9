"""A whole request in the engine: append an event, run every layer, and find the top 100 unseen items."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ckv_loadtest.bench import peers
from ckv_loadtest.bench.baselines import EagerFullCache, Recompute
from ckv_loadtest.bench.harness import Options, collective, speedup, time_side_by_side
from ckv_loadtest.bench.real_users import RealUsers
from ckv_loadtest.bench.residents import Residents

_USERS = 64
_CPU_RECOMPUTE_EVENTS = 2048  # In one call. More are no faster for each, and would take minutes.


def run(options: Options) -> dict[str, Any]:
    """`speedup` is over the same engine with a full fp16 cache, on its own tuned kernel."""
    config, device, batch = options.config, options.device, options.batch or 32
    users = max(options.users or _USERS, 2 * batch)
    engines: dict[str, Residents | RealUsers] = {}
    facts: dict[str, Any] = {}
    if options.trained:
        for name, bundle in options.twins().items():
            engines[name] = real = RealUsers(bundle, options.trained[1], users, device)
            facts[f"{name}_bytes_per_user"] = (
                real.engine.cache.nbytes - real.engine.cache.pool_bytes
            ) / users
        facts |= {
            "median_events": real.median_events,
            "pool_bytes": engines["collective"].engine.cache.pool_bytes,
        }
    else:
        engines["collective"] = Residents(collective(config), users, device=device)
        engines["full"] = Residents(config, users, device=device)
    contenders: dict[str, Callable[[], object]] = {
        name: partial(e.request, batch) for name, e in engines.items()
    }
    contenders |= {f"{name}_without_search": partial(e.encode, batch) for name, e in engines.items()}
    per = dict.fromkeys(contenders, batch)
    others = []
    if not (options.trained or config.history):
        few = min(batch, max(1, _CPU_RECOMPUTE_EVENTS // config.window) if device.type == "cpu" else 32)
        dtype = torch.float32 if device.type == "cpu" else torch.half  # The faster on each.
        contenders["eager_torch"], per["eager_torch"] = (
            EagerFullCache(config, users, batch, device, dtype),
            batch,
        )
        contenders["recompute"], per["recompute"] = Recompute(config, users, few, device, dtype), few
        others += ["eager_torch", "recompute"]
    with ExitStack() as stack:
        for name, request in peers.start(stack, options, batch, users).items():
            contenders[name], per[name] = request, batch
            others.append(name)
        if options.release_python:
            contenders["release"], per["release"] = peers.release(stack, options, batch, users)
            others.append("release")
        timings = time_side_by_side(contenders, per, options.seconds, device)
    ours, full = (timings[f"{name}_without_search"]["median_us"] for name in engines)
    return {
        "batch": batch,
        "users": users,
        **facts,
        "step_ms": timings["collective"]["median_us"] * batch / 1000,
        "speedup": speedup(timings, "full"),
        "speedup_without_search": full / ours,
        **{f"speedup_over_{name}": speedup(timings, name) for name in others},
        "timings": timings,
    }
