"""An engine filled with a log's users, for timing a trained model."""

from itertools import count

import numpy as np
import torch

from ckv_loadtest.bench.harness import K
from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_server.engine.core import Engine, Update
from ckv_server.engine.filters import NO_ITEMS, Filter, Ranking
from ckv_server.engine.footprint import footprint
from ckv_server.engine.options import EngineOptions

_MINUTE = 60_000_000
_VERSION = 0


class RealUsers:
    """Each request is for the next user in turn, and adds one of their own events again, a minute later."""

    def __init__(self, bundle: Bundle, log: Histories, users: int, device: torch.device) -> None:
        sizes, log = footprint(bundle.model), log.read_by(bundle)
        if not len(active := np.flatnonzero(log.lengths)):
            raise InputError("the model knows none of the log's items")
        room = sizes.pool_bytes + (users + 2) * (2 * sizes.resident_bytes_per_user + 4 * bundle.config.items)
        self.engine, self._turns = Engine(bundle, EngineOptions(room, device)), count()
        self._now, self._filters_seen = int(log.times.max()), not bundle.rules.include_seen
        self._items: list[list[int]] = []
        for user in np.resize(np.random.default_rng(0).permutation(active), users):
            times, items = (
                column[log.starts[user] : log.ends[user]].tolist() for column in (log.times, log.items)
            )
            snapshot = self.engine.encoder(_VERSION, [*zip(times, items, strict=True)], items)
            self.engine.install(str(len(self._items)), snapshot)
            self._items.append(items)
        self.median_events = float(np.median([len(items) for items in self._items]))

    def encode(self, batch: int) -> tuple[torch.Tensor, list[Filter]]:
        self._now += _MINUTE
        updates = []
        for _ in range(batch):
            turn, user = divmod(next(self._turns), len(self._items))
            item = self._items[user][turn % len(self._items[user])]
            updates.append(Update(str(user), _VERSION, [(self._now, item)], _VERSION, self._now))
        vectors, found = self.engine.advance(updates)
        if len(vectors) != batch:
            raise RuntimeError("a benchmark user was not resident")
        return vectors, [
            Filter(K, u.seen if self._filters_seen else NO_ITEMS, trail=u.trail) for u in found if u
        ]

    def request(self, batch: int) -> list[Ranking]:
        return self.engine.search.search(*self.encode(batch))
