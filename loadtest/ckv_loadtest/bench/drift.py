"""Checks the drift alert on a real log, with and without planted shifts, and times the monitor.

Run it as `python -m ckv_loadtest.bench.drift BUNDLE EVENTS [LIVE_EVENTS]`, or with no arguments for the
timing. EVENTS is the training log, and the traffic comes from LIVE_EVENTS or else from it.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_loadtest.bench.harness import SHAPES, collective, time_side_by_side
from ckv_loadtest.bench.residents import Residents
from ckv_models.bundle import Bundle
from ckv_models.devices import keep_freed_memory
from ckv_models.drift import DriftReference
from ckv_offline.files.event_file import read_histories
from ckv_offline.files.options import ReadOptions
from ckv_offline.histories import Histories
from ckv_offline.insights.drift_reference import with_drift_reference
from ckv_offline.ranking import user_vectors
from ckv_server.drift import MOST_USERS, DriftMonitor

_ALERT, _ALERT_USERS = 1.5, 200  # As in deploy/alerts.yml.
_USERS, _SHIFTED_EVENTS, _DRAWS = 400, 32, 200
_SCRAPE_SECONDS = 15


def distance(bundle: Bundle, user_ids: list[str], vectors: Tensor) -> float:
    """What the dashboard would show after these requests."""
    monitor = DriftMonitor(bundle)
    monitor.observe(user_ids, vectors)
    users, squared = monitor.measure() or (0, 0.0)
    return max(0.0, users * squared / max(users, _ALERT_USERS)) ** 0.5


def traffic(bundle: Bundle, live: Histories, rng: np.random.Generator) -> Iterator[tuple[str, Tensor]]:
    """One vector for each user, under each condition."""
    active = np.flatnonzero(live.lengths)
    users = rng.permutation(active)[:_USERS]
    starts, ends = live.starts[users], live.ends[users]
    recent = np.maximum(starts, ends - _SHIFTED_EVENTS)

    def vectors(first: NDArray, last: NDArray, items: NDArray = live.items, wait: int = 0) -> Tensor:
        changed = replace(live, items=items.astype(np.int32))
        return user_vectors(bundle.model, changed, first, last, live.times[last - 1] + wait * 10**6)

    yield "whole histories", (whole := vectors(starts, ends))
    for events in (1, 3):
        yield f"first {events} events", vectors(starts, np.minimum(starts + events, ends))
        yield f"last {events} events", vectors(np.maximum(starts, ends - events), ends)
    latest = active[np.argsort(-live.times[live.ends[active] - 1])[:_ALERT_USERS]]
    yield "most recently active users", vectors(live.starts[latest], live.ends[latest])
    if bundle.config.uses_time:
        yield "back after a year", vectors(recent, ends, wait=365 * 86_400)

    yield (
        "planted: item ids mixed up",
        vectors(recent, ends, rng.permutation(bundle.config.items)[live.items]),
    )
    promoted = live.items.copy()
    promoted[ends - 1] = rng.choice(rng.choice(live.items, 10), len(ends))
    yield "planted: last event among 10 items", vectors(recent, ends, promoted)
    embedding, popularity = bundle.model.item_vectors, bundle.popularity.double().numpy()
    nearness = torch.cosine_similarity(embedding, embedding[rng.choice(live.items)])
    niche = nearness.topk(max(1, len(embedding) // 10)).indices.numpy()
    drawn = rng.choice(niche, len(live.items), p=popularity[niche] / popularity[niche].sum())
    yield "planted: a tenth of the catalogue", (narrowed := vectors(recent, ends, drawn))
    yield "planted: likewise, half of the users", torch.cat((whole[::2], narrowed[1::2]))


def calibrate(bundle_path: Path, events: Path, live_events: Path | None = None) -> None:
    bundle, rng = Bundle.load(bundle_path).for_next_item("the drift check"), np.random.default_rng(1)
    histories = read_histories(events, ReadOptions(rules=bundle.rules))
    live = read_histories(live_events, ReadOptions(rules=bundle.rules)) if live_events else histories
    bundle = bundle if bundle.drift else with_drift_reference(bundle, histories)
    print(f"{'traffic':40}distance  share of {_DRAWS} samples that alert, with 30, 100 and 200 users")
    for name, vectors in traffic(bundle, live.known_to(bundle.item_index), rng):
        ids, shares = [str(row) for row in range(len(vectors))], []
        for size in (30, 100, 200):
            draws = (vectors[rng.permutation(len(vectors))[:size]] for _ in range(_DRAWS))
            shares.append(np.mean([distance(bundle, ids[: len(some)], some) > _ALERT for some in draws]))
        print(f"{name:40}{distance(bundle, ids, vectors):8.2f}", *(f"{share:5.0%}" for share in shares))


def overhead(users: int, batch: int, seconds: float = 1.0) -> float:
    """Throughput with the monitor and its scrapes, over that without. The engine alone is the baseline."""
    residents = Residents(collective(SHAPES["default"]), 64)
    width = residents.engine.config.width
    reference = DriftReference(torch.zeros(width), torch.eye(width)[:, :54])
    monitor = DriftMonitor(replace(residents.engine.bundle, drift=reference))
    names, turns = [str(user) for user in range(users)], count()
    monitor.observe(names, torch.randn(users, width))

    def request(watched: bool) -> None:
        vectors, filters = residents.encode(batch)
        residents.engine.search.search(vectors, filters)
        if watched:
            monitor.observe((names[next(turns) % users] for _ in filters), vectors)

    calls = {"with": lambda: request(True), "without": lambda: request(False)}
    ratios = []
    for _ in range(15):  # Short turns, since the difference is smaller than a machine's slow spells.
        timings = time_side_by_side(calls, batch, seconds / 15, torch.device("cpu"))
        ratios.append(timings["without"]["median_us"] / timings["with"]["median_us"])
    scrape = time_side_by_side({"scrape": monitor.measure}, 1, seconds / 15, torch.device("cpu"))["scrape"]
    return float(np.median(ratios)) * (1 - scrape["median_us"] / 1e6 / _SCRAPE_SECONDS)


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(1)
    if sys.argv[1:]:
        calibrate(*map(Path, sys.argv[1:]))
    else:
        for users in (MOST_USERS // 2, 100 * MOST_USERS):
            for batch in (1, 32):
                print(f"{users:,} users, batches of {batch}: {overhead(users, batch):.3f} of the throughput")
