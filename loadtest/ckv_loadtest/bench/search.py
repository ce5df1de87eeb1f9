"""The top 100 of a very large catalogue: the calibrated approximate index, and exact search."""

import tempfile
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckv_loadtest.bench.harness import K, Options, collective, time_side_by_side
from ckv_models.approximate import SearchPlan, train_index
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from ckv_offline.tasks.next_item.search_plan import calibrate, lists_for
from ckv_server.engine.filters import Filter
from ckv_server.engine.retrieval import ItemSearch

_CALIBRATION, _MEASURED = 256, 128
_SEEN_OF_THE_BEST, _SEEN_AT_RANDOM = 20, 500


def synthetic_catalogue(items: int, width: int, queries: int) -> tuple[Tensor, Tensor]:
    """Overlapping topics under a decaying spectrum, with uneven norms. Each query mixes three items.

    Recall depends on such structure, and a real model's may differ: that is why bundles are calibrated.
    """
    generator = torch.Generator().manual_seed(0)
    spectrum = torch.arange(1, width + 1) ** -0.25
    topics = torch.randn(max(8, items // 500), width, generator=generator)
    vectors = torch.randn(items, width, generator=generator)
    for part in vectors.split(1 << 16):
        part += topics[torch.randint(len(topics), (len(part),), generator=generator)]
        part *= spectrum * (0.1 * torch.randn(len(part), 1, generator=generator)).exp() * width**-0.5
        part.copy_(part.half())
    return vectors, vectors[torch.randint(items, (queries, 3), generator=generator)].sum(1)


def run(options: Options) -> dict[str, Any]:
    """Recall is measured on other queries than calibration used, after removing seen items."""
    config, batch, rng = options.config, options.batch or 32, np.random.default_rng(0)
    vectors, queries = synthetic_catalogue(config.items, config.width, _CALIBRATION + max(_MEASURED, batch))
    untrained, data, trained = (
        time.perf_counter(),
        train_index(vectors, lists_for(config.items)),
        time.perf_counter(),
    )
    if (plan := calibrate(vectors, queries[:_CALIBRATION], data)) is None:
        raise InputError("no approximate index reaches the target recall on this catalogue")
    queries, popularity = queries[_CALIBRATION:], torch.ones(config.items)
    began = time.perf_counter()  # As a server makes it from its bundle.
    searches = {"approximate": ItemSearch(vectors, popularity, plan)}
    build_seconds = time.perf_counter() - began
    searches["exact"] = ItemSearch(vectors, popularity, faiss=True)
    filters = []
    for best in searches["exact"].search(queries, [Filter(K)] * len(queries)):
        seen = rng.choice(best.items, _SEEN_OF_THE_BEST), rng.integers(config.items, size=_SEEN_AT_RANDOM)
        filters.append(Filter(K, np.union1d(*seen).astype(np.int32)))
    found, truth = (search.search(queries, filters) for search in searches.values())

    def requests(search: ItemSearch, size: int) -> Any:
        turns = cycle(slice(first, first + size) for first in range(0, len(queries) - size + 1, size))
        return lambda: search.search(queries[part := next(turns)], filters[part])

    per = {f"{name}_batch_{size}": size for name in searches for size in (1, batch)}
    contenders = {name: requests(searches[name.partition("_")[0]], size) for name, size in per.items()}
    timings = time_side_by_side(contenders, per, options.seconds, torch.device("cpu"))
    exact, ours = (
        {n: timings[f"{name}_batch_{n}"]["median_us"] for n in (1, batch)}
        for name in ("exact", "approximate")
    )
    return {
        "batch": batch,
        "recall": float(
            np.mean([np.isin(t.items, f.items).mean() for f, t in zip(found, truth, strict=True)])
        ),
        "speedup": exact[batch] / ours[batch],
        "speedup_at_batch_1": exact[1] / ours[1],
        "wrong_replies": sum(
            len(f.items) != K or bool(np.isin(f.items, wanted.seen).any())
            for f, wanted in zip(found, filters, strict=True)
        ),
        "build_seconds": build_seconds,
        "training_seconds": trained - untrained,
        "ready_seconds": _ready_seconds(options, vectors, plan),
        "plan": plan.record(),
        "timings": timings,
    }


def _ready_seconds(options: Options, vectors: Tensor, plan: SearchPlan) -> float:
    """Of a new process of `ckv serve`, whose kernels have been compiled before."""
    from ckv_loadtest.local_server import LocalServer

    bundle = replace(random_bundle(collective(options.config)), search=plan)
    bundle.model.item_vectors.copy_(vectors)
    with tempfile.TemporaryDirectory() as folder:
        bundle.save(model := Path(folder, "model"))
        del bundle
        for store in ("first", "second"):
            began = time.perf_counter()
            with LocalServer(model, Path(folder, store), "--device", "cpu", "--log-level", "error"):
                seconds = time.perf_counter() - began
    return seconds
