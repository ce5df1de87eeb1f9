"""How a request's cost grows with ten times the history, the resident users, or the items."""

from dataclasses import replace
from functools import partial
from typing import Any

from ckv_loadtest.bench.harness import Options, collective, time_side_by_side
from ckv_loadtest.bench.residents import Residents


def run(options: Options) -> dict[str, Any]:
    """With ten times the history, the seen items are still those of the base shape."""
    config, batch = options.config, options.batch or 32
    users = max(options.users or 0, batch)
    cases = {
        "base": (config, users),
        "history": (replace(config, window=10 * config.window), users),
        "users": (config, 10 * users),
        "items": (replace(config, items=10 * config.items), users),
    }
    contenders = {
        f"{cache}_{name}": partial(
            Residents(chosen, count, config.window, device=options.device).request, batch
        )
        for name, (shape, count) in cases.items()
        for cache, chosen in (("collective", collective(shape)), ("full", shape))
    }
    timings = time_side_by_side(contenders, batch, options.seconds, options.device)
    growth = {
        f"{cache}_growth_with_{name}": timings[f"{cache}_{name}"]["median_us"]
        / timings[f"{cache}_base"]["median_us"]
        for cache in ("collective", "full")
        for name in list(cases)[1:]
    }
    return {"batch": batch, "users": users, **growth, "timings": timings}
