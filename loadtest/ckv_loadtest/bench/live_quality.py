"""What live quality costs. Run it as `python -m ckv_loadtest.bench.live_quality`.

The baseline is the scheduler alone, with no transport: the default shape, short resident histories, k = 100
and one event a request. Two schedulers take turns at the same requests, and are compared by CPU time.
"""

from contextlib import ExitStack, closing
from itertools import count, islice
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory
from time import process_time

import torch

from ckv_loadtest.bench.harness import SHAPES, K, collective
from ckv_models.bundle import Bundle
from ckv_models.devices import keep_freed_memory
from ckv_models.synthetic import random_bundle
from ckv_server.control.budget import divide
from ckv_server.control.starting import prepare_model
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.live_quality import GROUPS, LiveQuality
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import Store, open_store
from ckv_store.events import Advance, Event

_USERS = 2048
_REQUESTS_PER_TURN = 64
_SCRAPE_SECONDS = 2  # As often as a worker reports.


class _Unwatched(Scheduler):
    def _follow_quality(self, asking: list[RecommendJob], advances: dict[str, Advance]) -> None:
        pass


class _Side:
    def __init__(self, kind: type[Scheduler], bundle: Bundle, store: Store) -> None:
        options, metrics = EngineOptions(), Metrics()
        self.seconds, self._scraped, self._numbers, self._items = 0.0, 0.0, count(), bundle.item_ids
        self._scheduler = kind(
            prepare_model(bundle, options, store), store, CodeSaver(store, 0, metrics), metrics
        )
        # Its clock runs only in its own turns, so that it samples as it would if it had the core to itself.
        self.quality = self._scheduler.quality = LiveQuality(store.mark, metrics, lambda: self.seconds)
        self.quality.capacity_bytes = divide(options.cache_bytes, bundle).sample
        self._scheduler.runner._quality = self.quality
        self.quality.serve(self._scheduler.models)

    def turn(self, batch: int) -> float:
        jobs = [
            RecommendJob(
                user_id=(user_id := f"user-{n % _USERS}"),
                events=[Event(user_id, self._items[n * 7919 % len(self._items)])],
                wanted=RecommendParams(K),
                time=0,
            )
            for n in islice(self._numbers, _REQUESTS_PER_TURN)
        ]
        began = process_time()
        for first in range(0, len(jobs), batch):
            if self._scheduler.process(jobs[first : first + batch]):
                raise RuntimeError("a benchmark request was not answered")
        if self.seconds - self._scraped > _SCRAPE_SECONDS:
            self._scraped = self.seconds
            self.quality.coverage(self._scheduler.model.version)
        self.seconds += (spent := process_time() - began)
        return spent


def overhead(batch: int, turns: int) -> None:
    bundle = random_bundle(collective(SHAPES["default"]))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        on, off = (
            _Side(kind, bundle, stack.enter_context(closing(open_store(folder / kind.__name__))))
            for kind in (Scheduler, _Unwatched)
        )
        while on.seconds < 3.1:  # Until the sample has found its pace.
            on.turn(batch), off.turn(batch)
        began, ratios = on.seconds, []
        judged = -sum(on.quality.counts[bundle.version][:GROUPS])
        for _ in range(turns // 2):
            first, second = on.turn(batch), off.turn(batch)
            ratios.append((second + off.turn(batch)) / (first + on.turn(batch)))
        judged += sum(on.quality.counts[bundle.version][:GROUPS])
    low, middle, high = quantiles(ratios)
    print(
        f"batch {batch}: {middle:.3f} of the throughput (quartiles {low:.3f} to {high:.3f}), at "
        f"{turns * _REQUESTS_PER_TURN / (on.seconds - began):,.0f} requests and "
        f"{judged / (on.seconds - began):,.0f} judged replies a CPU second"
    )


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(1)
    overhead(64, 600)
    overhead(1, 100)
