"""Encodes a whole history at once: the slow path, for a user whose codes are not resident."""

from array import array
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckv_kernels.ops import Backend
from ckv_models.cache_layout import SPARE_EVENTS, CacheLayout, CacheRows
from ckv_models.clock import ticks
from ckv_models.kv_formats import Pair, format_of
from ckv_models.sequence import SequenceModel
from ckv_server.engine.batch import Forward
from ckv_server.engine.pasts import Arrival, Past, Pasts, Token, known_only
from ckv_server.engine.state import Order, Snapshot

Pause = Callable[[], object]
"""Called between the steps of an encoding. It may wait, to let other work go first, or raise."""

Prefill = Callable[[Tensor, Tensor, Pause], CacheRows]
"""Given a history's items and ticks, rows that end with the keys and values for a cache to keep."""


class History(NamedTuple):
    """The arguments of `HistoryEncoder`."""

    history_version: Hashable
    tokens: Sequence[Arrival]
    seen: Collection[int | str]  # Known items' numbers, and the others' ids.


def no_pause() -> None:
    pass


class HistoryEncoder:
    """Touches neither the arena nor the cache, so it may run on a thread of its own."""

    def __init__(
        self,
        model: SequenceModel,
        backend: Backend,
        order: Order = None,
        forward: Forward | None = None,
        pasts: Pasts | None = None,
    ) -> None:
        """It uses the weights of `forward`, if that has laid them out for a CPU.

        Without `pasts` its snapshots have no trail.
        """
        self._order, self._pasts = order, pasts or Pasts(model.config.without_head(), ())
        self._model, self._layout = model, CacheLayout(model.config)
        self._prefill = _choose_prefill(model, backend, forward)
        self.reach = max(self._layout.needed_events, self._layout.history)

    @torch.inference_mode()
    def __call__(
        self,
        history_version: Hashable,
        events: Sequence[Arrival],
        seen: Collection[int | str],
        pause: Pause = no_pause,
        newest: int = 0,
    ) -> Snapshot:
        """`events` are in time order. They include the last `reach` known ones, in whole visits, or else all.

        With `newest`, only that many get codes, so the result may serve a partial reply and nothing else.
        """
        tokens = known_only(events)
        if order := self._order:
            tokens = sorted(tokens, key=lambda token: (token[0], order[token[1]]))
        tokens = tokens[-self._layout.needed_events :][-newest:]
        records = self._records(tokens, pause) if tokens else self._layout.empty(0)
        return Snapshot(
            history_version, records, list(tokens[-SPARE_EVENTS - 1 :]), *self.beside_codes(events, seen)
        )

    def beside_codes(self, events: Sequence[Arrival], seen: Collection[int | str]) -> tuple[array, Past]:
        """A snapshot's `seen` and `past`."""
        known = array("i", sorted({item for item in seen if not isinstance(item, str)}))
        return known, self._pasts.whole(events, (item for item in seen if isinstance(item, str)))

    def work(self, events: int) -> int:
        """How many of a history's events get codes."""
        return min(events, self._layout.needed_events)

    def reads_only_after(self, events: Sequence[Arrival], time: int) -> bool:
        """Whether a history that ends with `events` owes no code or trail to those up to `time`."""
        tokens = known_only(events)
        return len(tokens) >= self.reach > SPARE_EVENTS and tokens[-self.reach][0] > time

    def _records(self, tokens: Sequence[Token], pause: Pause) -> CacheRows:
        kept, columns = self._layout.kept_events, np.array(tokens, dtype=np.int64).T.copy()
        times, items = (torch.from_numpy(x).to(self._model.device) for x in (ticks(columns[0]), columns[1]))
        rows = self._prefill(items, times, pause).map(lambda tensor: tensor[-kept:])
        beside = self._layout.column_values(self._model, items[-kept:], times[-kept:])
        return CacheRows(rows.keys, rows.values, {name: column.cpu() for name, column in beside.items()})


class _TorchPrefill:
    """Runs the model itself, on any device. On a CPU, FAISS searches the pools."""

    def __init__(self, model: SequenceModel, backend: Backend) -> None:
        self._model, self._layout = model, CacheLayout(model.config)
        self._formats = [
            format_of(block, backend, faiss=model.device.type == "cpu") for block in model.blocks
        ]

    def __call__(self, items: Tensor, times: Tensor, pause: Pause) -> CacheRows:
        kept = self._layout.kept_events
        rows = self._layout.empty(min(kept, len(items)))

        def cache(layer: int, key: Tensor, value: Tensor) -> Pair:
            pause()
            key, value = self._formats[layer].encode(key[0], value[0])
            # A layer with a shorter window computes fewer rows, and never reads the earlier ones.
            rows.keys[layer], rows.values[layer] = (
                torch.nn.functional.pad(each[-kept:].cpu(), (0, 0, max(0, len(rows) - len(each)), 0))
                for each in (key, value)
            )
            key, value = self._formats[layer].decode(key, value)
            return key[None], value[None]

        self._model.fill_cache(items[None], times[None], cache, SPARE_EVENTS)
        return rows


def _choose_prefill(model: SequenceModel, backend: Backend, forward: Forward | None) -> Prefill:
    if backend == "numba" and model.config.codes:
        from ckv_server.engine.cpu_prefill import CpuForward, CpuPrefill

        if isinstance(forward, CpuForward):
            return CpuPrefill(model, forward)
    return _TorchPrefill(model, backend)
