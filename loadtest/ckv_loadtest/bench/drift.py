"""Checks the drift alert on a real log, with and without planted shifts, and times the monitor.

Run it as `python -m ckv_loadtest.bench.drift BUNDLE EVENTS [LIVE_EVENTS]`, or with no arguments for the
timing. EVENTS is the training log, and the traffic comes from LIVE_EVENTS or else from it. Add
`--json` for JSON.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_loadtest.bench.harness import SHAPES, K, collective, machine, time_side_by_side
from ckv_models.bundle import Bundle
from ckv_models.devices import keep_freed_memory
from ckv_models.drift import DriftReference
from ckv_models.synthetic import random_bundle
from ckv_offline.data.histories import Histories
from ckv_offline.files.event_file import read_histories
from ckv_offline.files.options import ReadOptions
from ckv_offline.tasks.next_item.drift_reference import with_drift_reference
from ckv_offline.tasks.next_item.ranking import user_vectors
from ckv_server.control.starting import prepare_model
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.drift import MOST_USERS, DriftMonitor
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import Store, open_store
from ckv_store.events import Event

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


def calibrate(bundle_path: Path, events: Path, live_events: Path | None = None) -> dict[str, Any]:
    """For each kind of traffic, its distance and the share of samples of each size that alert."""
    bundle, rng = Bundle.load(bundle_path).for_next_item("the drift check"), np.random.default_rng(1)
    histories = read_histories(events, ReadOptions(rules=bundle.rules))
    live = read_histories(live_events, ReadOptions(rules=bundle.rules)) if live_events else histories
    bundle = bundle if bundle.drift else with_drift_reference(bundle, histories)
    found = {}
    for name, vectors in traffic(bundle, live.read_by(bundle), rng):
        ids, shares = [str(row) for row in range(len(vectors))], {}
        for size in (30, 100, 200):
            draws = (vectors[rng.permutation(len(vectors))[:size]] for _ in range(_DRAWS))
            shares[size] = fmean(distance(bundle, ids[: len(some)], some) > _ALERT for some in draws)
        found[name] = {"distance": distance(bundle, ids, vectors), "alerts": shares}
    return found


class _Unwatched(DriftMonitor):
    def observe(self, user_ids: Iterable[str | None], vectors: Tensor) -> None:
        pass


def overhead(store: Store, seconds: float = 0.7) -> dict[str, float]:
    """Throughput with the monitor and its scrapes, over that without.

    The baseline is the server's cheapest work: no gRPC, nothing to store, and short resident histories.
    """
    config, metrics, cpu = collective(SHAPES["default"]), Metrics(), torch.device("cpu")
    reference = DriftReference(torch.zeros(config.width), torch.eye(config.width)[:, :54])
    bundle, names = replace(random_bundle(config), drift=reference), [*map(str, range(MOST_USERS // 2))]
    store.append([Event(name, f"item-{item}") for name in names for item in range(8)])
    model = prepare_model(bundle, EngineOptions(), store)
    scheduler, turns = Scheduler(model, store, CodeSaver(store, 0, metrics), metrics), cycle(names)

    def request(monitor: DriftMonitor, batch: int) -> None:
        jobs = [
            RecommendJob(user_id=name, wanted=RecommendParams(K), time=0) for name in islice(turns, batch)
        ]
        scheduler.runner.drift = monitor
        if scheduler.process(jobs) or len(jobs[-1].item_ids) != K:
            raise RuntimeError("a benchmark request was not answered")

    kept = {}
    for others in (0, MOST_USERS):
        monitor = DriftMonitor(bundle)
        monitor.observe((f"other-{user}" for user in range(others)), torch.randn(others, config.width))
        request(monitor, len(names))
        scrape = time_side_by_side({"": monitor.measure}, 1, 0.05, cpu)[""]["median_us"] / 1e6
        for batch in (1, 32):
            calls = {
                "on": partial(request, monitor, batch),
                "off": partial(request, _Unwatched(bundle), batch),
            }
            # Short turns, since the difference is smaller than a machine's slow spells.
            runs = [time_side_by_side(calls, batch, seconds / 15, cpu) for _ in range(15)]
            ratio = np.median([run["off"]["median_us"] / run["on"]["median_us"] for run in runs])
            case = f"{'full' if others else 'half-full'} sample, batch {batch}"
            kept[case] = float(ratio) * (1 - scrape / _SCRAPE_SECONDS)
    return kept


def main(arguments: list[str]) -> None:
    figures: dict[str, Any]
    if paths := [Path(argument) for argument in arguments if argument != "--json"]:
        figures = {"traffic": calibrate(*paths)}
        lines = [f"{'traffic':40}distance  share of {_DRAWS} samples that alert, with 30, 100 and 200 users"]
        for name, found in figures["traffic"].items():
            shares = " ".join(f"{share:5.0%}" for share in found["alerts"].values())
            lines.append(f"{name:40}{found['distance']:8.2f} {shares}")
    else:
        with TemporaryDirectory() as directory, closing(open_store(directory)) as opened:
            figures = {"kept": overhead(opened)}
        lines = [f"{case}: {kept:.3f} of the throughput" for case, kept in figures["kept"].items()]
    figures["machine"] = machine(torch.device("cpu"))
    print(json.dumps(figures) if "--json" in arguments else "\n".join(lines))


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(1)
    main(sys.argv[1:])
