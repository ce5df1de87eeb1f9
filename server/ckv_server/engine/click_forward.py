"""The step for a click model, whose user is not one vector but a window of codes."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels import ops
from ckv_kernels.layout import Scoring, Spans
from ckv_models.cache_layout import CacheLayout, CacheRows
from ckv_models.click_hold import MOST_HELD, held_events
from ckv_models.click_model import ClickModel
from ckv_models.config import ModelConfig
from ckv_models.kv_formats import FullFormat
from ckv_server.engine.batch import Forward, ForwardBatch
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.torch_forward import TorchForward

_HEADER_BYTES = 8


class Window(NamedTuple):
    """A user's last `window` events, or all of them if they have fewer."""

    now: CacheRows
    settled: (
        CacheRows | None
    )  # The same before the request's period, if the model holds a level and they differ.


class ClickForward:
    def __init__(self, forward: Forward, kv_cache: PagedKVCache, config: ModelConfig) -> None:
        self._forward, self._kv_cache, self._config = forward, kv_cache, config

    @torch.inference_mode()
    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Stores the tokens' codes, and returns a row of bytes for each user, which `open_window` reads.

        It is a copy, since the user's pages may go to another before their candidates are scored.
        """
        self._forward(batch)
        records, device = self._kv_cache.records, self._kv_cache.device
        held = self._held(batch)
        before = np.minimum(held, batch.start[batch.newest])
        counts = np.stack((batch.length[batch.newest] + before, held), axis=1)
        pages, start, header = (
            torch.from_numpy(array).to(device)
            for array in (batch.pages[batch.newest], batch.start[batch.newest] - before, counts)
        )
        slots, _ = Spans(pages, start, header[:, 0], self._kv_cache.page_size).slots(
            _row_events(self._config)
        )
        parts = (header, *(tensor[slots].flatten(1) for tensor in records.tensors))
        return torch.cat([part.view(torch.uint8) for part in parts], dim=1)

    def _held(self, batch: ForwardBatch) -> NDArray[np.int32]:
        """For each user, how many of the newest events do not yet move their level."""
        if not (hold := self._config.hold):
            return np.zeros(len(batch.newest), np.int32)
        counts = [
            (len(times) - bisect_right(times, hold.settled_until(max(asked, times[-1]))), state.held)
            for state, asked in zip(*batch.users, strict=True)
            for times in [state.recent_times.tolist()]
        ]
        new, events = np.array(counts).T
        return held_events(new, events, self._config.window).astype(np.int32)


class ByIdForward(TorchForward):
    """For a model whose first layer has no code."""

    def __init__(
        self, model: ClickModel, kv_cache: PagedKVCache, backend: ops.Backend, options: EngineOptions
    ) -> None:
        faiss, expand = options.search == "faiss", options.attention == "expand"
        super().__init__(model, kv_cache, backend, faiss=faiss, expand=expand)
        self._formats[0] = _ByIdFormat(model, kv_cache.records.columns["number"], backend)


class _ByIdFormat(FullFormat):
    """Computes the keys and values of the items that a step attends to, and stores none."""

    def __init__(self, model: ClickModel, column: Tensor, backend: ops.Backend) -> None:
        super().__init__(model.blocks[0], backend)
        self._model, self._column = model, column

    def write(self, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """The engine has stored the events' numbers."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
        slots, _ = spans.slots(scoring.window)
        items, places = (numbers_in(self._column[slots]) % self._model.config.items).unique(
            return_inverse=True
        )
        in_order = Spans(places.int(), scoring.window - spans.length, spans.length, page_size=1)
        return super().attend(query, *self.encode(*self._model.first_layer(items)), in_order, scoring)


def numbers_in(column: Tensor) -> Tensor:
    return column.long() % 256 ** column.element_size()


def open_window(row: Tensor, layout: CacheLayout, config: ModelConfig) -> Window:
    events, held = row[:_HEADER_BYTES].clone().view(torch.int32).tolist()
    records, end = layout.empty(events, row.device), _HEADER_BYTES
    for tensor in records.tensors:
        end += _row_events(config) * tensor.nbytes // events
        tensor.flatten().view(torch.uint8).copy_(row[end - tensor.nbytes : end])
    if not held:
        return Window(records, None)
    return Window(records.map(lambda x: x[-config.window :]), records.map(lambda x: x[:-held]))


def _row_events(config: ModelConfig) -> int:
    return config.window + MOST_HELD * bool(config.hold)
