"""What business rules add to a step: the engine's step, and the search through the catalogue's filters."""

import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ckv_loadtest.bench.harness import K, Options, collective, time_side_by_side
from ckv_loadtest.bench.residents import Residents
from ckv_server.serving.model import ServedModel
from ckv_server.serving.params import RecommendParams
from ckv_store.base import open_store
from ckv_store.events import ItemUpdate

# Each kind of tag: how many values it has, and its limit. Every item has one of each.
_KINDS = {"brand:": (400, 2), "seller:": (1000, 1), "shelf:": (50, 5), "colour:": (20, 10), "size:": (8, 20)}
_BOOSTS = ("brand:1", 0.3), ("shelf:1", 0.1), ("shelf:2", -0.2), ("colour:1", 0.05), ("size:1", -0.05)


def run(options: Options) -> dict[str, Any]:
    """Five limits and five boosts. `changed_share` is of the plain replies' items, to show that they bite."""
    batch, config, rng = options.batch or 32, collective(options.config), np.random.default_rng(0)
    residents = Residents(config, max(options.users or 64, 2 * batch), device=options.device)
    with tempfile.TemporaryDirectory() as folder, closing(open_store(Path(folder, "store"))) as store:
        store.update_items(
            [
                ItemUpdate(item_id, tuple(f"{kind}{rng.integers(n)}" for kind, (n, _) in _KINDS.items()))
                for item_id in residents.engine.bundle.item_ids
            ]
        )
        replies = ServedModel(residents.engine, store).replies
    limits = tuple((kind, limit) for kind, (_, limit) in _KINDS.items())
    cases = {"plain": RecommendParams(K), "ten_rules": RecommendParams(K, max_per_tag=limits, boosts=_BOOSTS)}

    def step(*wanted: RecommendParams) -> list[Any]:
        updates, fixed = residents.updates(batch)
        vectors, users = residents.engine.advance(updates)
        found = []
        for each in wanted:
            pairs = zip(users, fixed, strict=True)
            filters = [replies.filter(each, user, True)._replace(seen=f.seen) for user, f in pairs if user]
            found.append(replies.best(vectors, filters, [(each, ())] * batch))
        return found

    kept = [np.isin(a.items, b.items).mean() for a, b in zip(*step(*cases.values()), strict=True)]
    contenders = {name: partial(step, wanted) for name, wanted in cases.items()}
    timings = time_side_by_side(contenders, batch, options.seconds, options.device)
    slowdown = timings["ten_rules"]["median_us"] / timings["plain"]["median_us"]
    return {
        "batch": batch,
        "slowdown": slowdown,
        "changed_share": 1 - float(np.mean(kept)),
        "timings": timings,
    }
