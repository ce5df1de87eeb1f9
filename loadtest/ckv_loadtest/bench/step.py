"""A whole request in the engine: append an event, run every layer, and find the top 100 unseen items."""

from functools import partial
from typing import Any

import torch

from ckv_loadtest.bench.harness import collective, speedup, time_side_by_side
from ckv_loadtest.bench.residents import Residents
from ckv_models.config import ModelConfig

_USERS = 64


def run(config: ModelConfig, batch: int, seconds: float, device: torch.device) -> dict[str, Any]:
    """`speedup` is over the same engine with a full fp16 cache, on its own tuned kernel."""
    users = max(_USERS, 2 * batch)
    engines = {"collective": Residents(collective(config), users, device=device)}
    engines["full"] = Residents(config, users, device=device)
    contenders: dict[str, Any] = {name: partial(engine.request, batch) for name, engine in engines.items()}
    contenders |= {
        f"{name}_without_search": partial(engine.encode, batch) for name, engine in engines.items()
    }
    timings = time_side_by_side(contenders, batch, seconds, device)
    ours, full = (timings[f"{name}_without_search"]["median_us"] for name in ("collective", "full"))
    return {"speedup": speedup(timings, "full"), "speedup_without_search": full / ours, "timings": timings}
