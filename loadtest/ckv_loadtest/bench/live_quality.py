"""What live quality costs. Run it as `python -m ckv_loadtest.bench.live_quality`, which prints JSON.

The baseline is the scheduler alone, with no transport: the default shape, short resident histories, k = 100
and one event a request. It takes turns with and without live quality, which are compared by CPU time.
"""

import json
from contextlib import closing
from itertools import count, islice
from statistics import quantiles
from tempfile import TemporaryDirectory
from time import process_time

import torch

from ckv_loadtest.bench.harness import SHAPES, K, collective, machine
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

_USERS = 2048  # A multiple of four turns, so that each user always falls on the same side.
_REQUESTS_PER_TURN = 64
_SETTLING_SECONDS = 5  # For the sample to spend what it has saved up.
_SCRAPE_SECONDS = 2  # As often as a worker reports.


class _Switchable(Scheduler):
    def __init__(self, bundle: Bundle, store: Store) -> None:
        options, metrics = EngineOptions(), Metrics()
        super().__init__(prepare_model(bundle, options, store), store, CodeSaver(store, 0, metrics), metrics)
        self.seconds = 0.0
        self._on, self._numbers = True, count()
        # Its clock runs only in its own turns, so that it samples as it would if it were always on.
        self.quality = self.runner._quality = LiveQuality(store.mark, metrics, lambda: self.seconds)
        self.quality.capacity_bytes = divide(options.cache_bytes, bundle).sample
        self.quality.serve(self.models)

    @property
    def judged(self) -> int:
        return sum(self.quality.counts[self.model.version][:GROUPS])

    def ratio(self, batch: int) -> float:
        on, off, off_again, on_again = (self._turn(batch, on) for on in (True, False, False, True))
        return (off + off_again) / (on + on_again)

    def _turn(self, batch: int, on: bool) -> float:
        self._on, items = on, self.model.bundle.item_ids
        jobs = [
            RecommendJob(
                user_id=(user_id := f"user-{n % _USERS}"),
                events=[Event(user_id, items[n * 7919 % len(items)])],
                wanted=RecommendParams(K),
                time=0,
            )
            for n in islice(self._numbers, _REQUESTS_PER_TURN)
        ]
        began = process_time()
        for first in range(0, len(jobs), batch):
            if self.process(jobs[first : first + batch]):
                raise RuntimeError("a benchmark request was not answered")
        spent = process_time() - began
        self.seconds += on * spent
        return spent

    def _follow_quality(self, asking: list[RecommendJob], advances: dict[str, Advance]) -> None:
        if self._on:
            super()._follow_quality(asking, advances)


def overhead(batch: int, rounds: int) -> dict[str, float]:
    with TemporaryDirectory() as folder, closing(open_store(folder)) as store:
        scheduler = _Switchable(random_bundle(collective(SHAPES["default"])), store)
        while scheduler.seconds < _SETTLING_SECONDS:
            scheduler.ratio(batch)
        began, judged = scheduler.seconds, scheduler.judged
        low, middle, high = quantiles([scheduler.ratio(batch) for _ in range(rounds)])
        seconds, scraping = scheduler.seconds - began, process_time()
        scheduler.quality.coverage(scheduler.model.version)
        kept = 1 - (process_time() - scraping) / _SCRAPE_SECONDS
    return {
        "kept": kept * middle,
        "kept_p25": kept * low,
        "kept_p75": kept * high,
        "requests_per_cpu_second": 2 * rounds * _REQUESTS_PER_TURN / seconds,
        "judged_per_cpu_second": (scheduler.judged - judged) / seconds,
    }


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(1)
    batches = {64: overhead(64, 400), 1: overhead(1, 150)}
    print(json.dumps({"batches": batches, "machine": machine(torch.device("cpu"))}))
