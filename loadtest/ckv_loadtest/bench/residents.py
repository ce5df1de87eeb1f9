"""An engine filled with synthetic users whose windows are full."""

from array import array
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from ckv_kernels.problems import random_codes
from ckv_loadtest.bench.harness import K
from ckv_models.cache_layout import SPARE_EVENTS, TIME, CacheLayout
from ckv_models.config import ModelConfig
from ckv_models.synthetic import random_bundle
from ckv_server.engine.core import Engine, Update
from ckv_server.engine.filters import Filter, Ranking
from ckv_server.engine.footprint import footprint
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.pasts import Pasts
from ckv_server.engine.state import Snapshot

_MINUTE = 60_000_000
_VERSION = 0
_DRAWS = 100_003  # A prime, so that no user gets the same items round again.
_DISTINCT = 4  # Users are copies of this many, each in memory of its own.


def synthetic_snapshot(config: ModelConfig, generator: torch.Generator, seen: int) -> Snapshot:
    """Random codes or vectors, and random seen items: attention costs the same whatever they hold."""
    events = config.window - 1 + SPARE_EVENTS
    records = CacheLayout(config).empty(events)
    for layer, (keys, values) in enumerate(zip(records.keys, records.values, strict=True)):
        if config.codes:
            keys.copy_(random_codes(config.codes[layer].keys, events, generator))
            values.copy_(random_codes(config.codes[layer].values, events, generator))
        else:
            keys.copy_(torch.randn(keys.shape, generator=generator))
            values.copy_(keys.flip(0))
    if TIME in records.columns:
        records.columns[TIME].copy_(torch.arange(events) * 60 - 2**31)
    items = torch.randint(config.items, (max(seen, SPARE_EVENTS + 1),), generator=generator).tolist()
    recent = list(
        zip(range((events - SPARE_EVENTS - 1) * _MINUTE, events * _MINUTE, _MINUTE), items, strict=False)
    )
    listened = torch.tensor(items)[
        torch.randint(len(items) // 2, (config.history or 0,), generator=generator)
    ]
    tokens = [
        *zip(
            range((events - len(listened)) * _MINUTE, events * _MINUTE, _MINUTE),
            listened.tolist(),
            strict=True,
        )
    ]
    past = Pasts(config, ()).whole(tokens, ())
    return Snapshot(_VERSION, records, recent, array("i", sorted(set(items))), past)


class Residents:
    """Each request is for the next user in turn, adds a new event, and returns the top 100 unseen items."""

    def __init__(self, config: ModelConfig, users: int, seen: int | None = None, **options: Any) -> None:
        bundle, generator = random_bundle(config), torch.Generator().manual_seed(0)
        sizes = footprint(bundle.model)
        room = sizes.pool_bytes + (users + 2) * (sizes.resident_bytes_per_user * 11 // 10 + 4 * config.items)
        self.engine = Engine(bundle, EngineOptions(room, **options))
        self._turns = cycle(enumerate(map(str, range(users))))
        self._items = cycle(np.random.default_rng(0).integers(config.items, size=_DRAWS).tolist())
        self._now = (config.window + SPARE_EVENTS) * _MINUTE
        # Requests filter what each user had seen at the start, so that a long run does not use up the items.
        self._filters = []
        snapshots = [synthetic_snapshot(config, generator, seen or config.window) for _ in range(_DISTINCT)]
        for user, snapshot in zip(range(users), cycle(snapshots)):
            self.engine.install(str(user), snapshot)
            self._filters.append(Filter(K, np.array(snapshot.seen, np.int32)))

    def updates(self, batch: int) -> tuple[list[Update], list[Filter]]:
        now = self._now = self._now + _MINUTE
        users = [*islice(self._turns, batch)]
        updates = [Update(name, _VERSION, [(now, next(self._items))], _VERSION, now) for _, name in users]
        return updates, [self._filters[user] for user, _ in users]

    def encode(self, batch: int) -> tuple[torch.Tensor, list[Filter]]:
        updates, filters = self.updates(batch)
        vectors, states = self.engine.advance(updates)
        if None in states:
            raise RuntimeError("a benchmark user was not resident")
        if self.engine.config.history:  # Such a model recommends seen items.
            filters = [Filter(K, trail=state.trail) for state in states if state]
        return vectors, filters

    def request(self, batch: int) -> list[Ranking]:
        return self.engine.search.search(*self.encode(batch))
