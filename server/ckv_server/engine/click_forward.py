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
from ckv_models.transfers import upload
from ckv_server.engine.batch import Forward, ForwardBatch
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.torch_forward import TorchForward

_HEADER_BYTES = 8


class Windows(NamedTuple):
    """Some users' last `window` events, after any earlier ones that their held level needs."""

    records: CacheRows  # `events` rows for each user, oldest first. Those past their length repeat the last.
    events: int
    lengths: Tensor  # [users]
    held: Tensor  # [users]: how many of the newest events do not yet move the level.


class WindowRows:
    """A user's window as one row of bytes: their length and held events, and then each of the records."""

    def __init__(self, config: ModelConfig) -> None:
        self._holds, self._empty = bool(config.hold), CacheLayout(config).empty(1)
        self.events = config.window + MOST_HELD * self._holds

    def pack(self, records: CacheRows, slots: Tensor, header: Tensor) -> Tensor:
        parts = (header.contiguous(), *(tensor[slots].flatten(1) for tensor in records.tensors))
        return torch.cat([part.view(torch.uint8) for part in parts], dim=1)

    def bounds(self, rows: Tensor) -> list[tuple[int, bool]]:
        """The most events that each row may have, and whether it may hold any.

        They are exact on a CPU. To ask a GPU would be to wait for it.
        """
        if not rows.is_cpu:
            return [(self.events, self._holds)] * len(rows)
        header = rows.numpy()[:, :_HEADER_BYTES].copy().view(np.int32)
        return [(length, held > 0) for length, held in header.tolist()]

    def open(self, rows: Tensor, chosen: Tensor, events: int) -> Windows:
        """Of the `chosen` rows, none of which has more than `events`."""
        start = _HEADER_BYTES

        def take(like: Tensor) -> Tensor:
            nonlocal start
            if not like.nbytes:
                return rows.new_empty(len(chosen) * events, 0)
            part, start = rows[:, start : start + events * like.nbytes], start + self.events * like.nbytes
            taken = part.index_select(0, chosen).flatten().view(like.dtype)
            return taken.view(len(chosen) * events, *like.shape[1:])

        empty = self._empty
        keys, values = [*map(take, empty.keys)], [*map(take, empty.values)]
        records = CacheRows(keys, values, {name: take(like) for name, like in empty.columns.items()})
        lengths, held = rows[:, :_HEADER_BYTES].index_select(0, chosen).view(torch.int32).unbind(1)
        return Windows(records, events, lengths, held)


class ClickForward:
    def __init__(self, forward: Forward, kv_cache: PagedKVCache, config: ModelConfig) -> None:
        self._forward, self._kv_cache, self._config = forward, kv_cache, config
        self._rows = WindowRows(config)

    @torch.inference_mode()
    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Stores the tokens' codes, and returns each user's row of `WindowRows`.

        It is a copy, since the user's pages may go to another before their candidates are scored.
        """
        self._forward(batch)
        device, page_size, newest = self._kv_cache.device, self._kv_cache.page_size, batch.newest
        held = self._held(batch)
        before = np.minimum(held, batch.start[newest])
        columns = batch.length[newest] + before, held, batch.start[newest] - before, batch.pages[newest]
        table = upload(torch.from_numpy(np.column_stack(columns)), device)
        length, start, pages = table[:, :1], table[:, 2:3], table[:, 3:]
        positions = start + torch.arange(self._rows.events, device=device).minimum(length - 1)
        slots = pages.gather(1, positions // page_size).long() * page_size + positions % page_size
        return self._rows.pack(self._kv_cache.records, slots, table[:, :2])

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
