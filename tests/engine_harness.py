"""Drives an engine as the server does, with histories kept in plain lists."""

import copy
from dataclasses import replace

import numpy as np
import torch

from ckv_kernels.layout import CodeSpec
from ckv_models.clock import ticks
from ckv_models.config import LayerCode, ModelConfig, choose_codes
from ckv_models.synthetic import random_bundle
from ckv_models.trail import trail
from ckv_server.engine.core import Engine, Update
from ckv_server.engine.filters import Filter
from ckv_server.engine.options import EngineOptions

ITEMS = 60
MIXED = (
    LayerCode(CodeSpec(2, 300, 2), CodeSpec(1, 5, 3)),
    LayerCode(CodeSpec(0, 256, 4), CodeSpec(3, 16, 0)),
    LayerCode(CodeSpec(1, 256, 0), CodeSpec(1, 256, 1)),
)
WIDE = (LayerCode(CodeSpec(1, 700, 0), CodeSpec(1, 300, 0)),) * 2 + MIXED[2:]
SHARED = (
    LayerCode(CodeSpec(1, 300, 0), CodeSpec(1, 300, 0), shared=True),
    LayerCode(CodeSpec(2, 16, 1), CodeSpec(2, 16, 1), shared=True),
    LayerCode(CodeSpec(1, 16, 1), CodeSpec(1, 256, 2), router="linear"),
)
NAMED = {"full": None, "mixed": MIXED, "wide": WIDE, "shared": SHARED}


def bundle_of(kind, code, window=6, width=24, **fields):
    config = ModelConfig(ITEMS, kind, width, 3, 2, window, time_buckets=30 if kind == "hstu" else 1, **fields)
    codes = NAMED[code] if code in NAMED else choose_codes(config, code)
    return random_bundle(replace(config, codes=codes))


def history_batch(device, users, **fields):
    """A history head's search, with queries and filters. With `own_new_items`, every other user has two."""
    bundle, rng = bundle_of("sasrec", "full", head="history", history=40, **fields), np.random.default_rng(0)
    config, filters = bundle.config, []
    for user in range(users):
        new = bool(config.own_new_items and user % 2 == 0)
        unknown = np.array([ITEMS + 9, ITEMS + 1] * new, np.int32)
        items = np.append(rng.integers(ITEMS, size=1 + 13 * (user % 3)), ITEMS + np.arange(len(unknown)))
        numbers = items * config.type_count + rng.integers(config.type_count, size=len(items))
        events = trail(numbers, rng.integers(10**10, size=len(items)).cumsum())
        filters.append(Filter(20, excluded=np.array([user], np.int32), trail=events, unknown=unknown))
    queries = torch.from_numpy(rng.standard_normal((users, config.width), np.float32))
    return Engine(bundle, EngineOptions(1 << 22, device)).search, queries.to(device), filters


class Harness:
    def __init__(self, bundle, **options):
        self.bundle, self.options = bundle, EngineOptions(**{"cache_bytes": 1 << 22} | options)
        self.arrivals = {}
        self.rebuilds = 0
        self.restart()

    def restart(self):
        self.engine = Engine(self.bundle, self.options)

    def history(self, user):
        return sorted(self.arrivals[user], key=lambda step: step[0])

    def request(self, new_events, now):
        """Takes each user's new (time, item) events, and returns each one's vector and seen items."""
        updates = []
        for user, steps in new_events.items():
            before = len(self.arrivals.setdefault(user, []))
            self.arrivals[user] += steps
            updates.append(Update(user, before or None, steps, before + len(steps) or None, now))
        answers = self._advance(updates)
        missed = [update for update in updates if update.user_id not in answers]
        self.rebuilds += len(missed)
        return answers | self._advance([self._rebuilt(update) for update in missed])

    def _rebuilt(self, update):
        history = self.history(update.user_id)
        snapshot = self.engine.encoder(update.history_version, history, [item for _, item in history])
        return replace(update, start=snapshot, tokens=())

    def _advance(self, updates):
        vectors, results = self.engine.advance(updates)
        return {
            update.user_id: (None if result.row is None else vectors[result.row], result.seen.tolist())
            for update, result in zip(updates, results, strict=True)
            if result is not None
        }

    def stored_codes(self, user):
        records = self.engine.snapshot(self.engine.cache.peek(user)).records
        return list(zip(records.keys, records.values, strict=True))


@torch.no_grad()
def recompute(model, history, now, cache=None):
    """The model's own forward pass over every event: its last output, and each layer's codes."""
    codes = []

    def keep_codes(layer, key, value):
        block = model.blocks[layer]
        own = block.keys.encode(key[0])
        codes.append((own[:, :0] if block.shares_code else own, block.values.encode(value[0])))
        return (cache or model.as_cached)(layer, key, value)

    items = torch.tensor([[item for _, item in history]])
    times = torch.from_numpy(ticks([[time for time, _ in history]]))
    asked = torch.from_numpy(ticks([[max(now, history[-1][0])]])).expand_as(times)
    return model(items, times, asked, cache=keep_codes)[0, -1], codes


def in_float64(bundle):
    return copy.deepcopy(bundle.model).double()
