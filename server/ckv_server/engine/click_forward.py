"""The step for a click model, whose user is not one vector but a window of codes."""

import torch
from torch import Tensor

from ckv_kernels import ops
from ckv_kernels.layout import Scoring, Spans
from ckv_models.cache_layout import CacheLayout, CacheRows
from ckv_models.click_model import ClickModel
from ckv_models.kv_formats import FullFormat
from ckv_server.engine.batch import Forward, ForwardBatch
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.torch_forward import TorchForward


class ClickForward:
    def __init__(self, forward: Forward, kv_cache: PagedKVCache) -> None:
        self._forward, self._kv_cache = forward, kv_cache

    @torch.inference_mode()
    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Stores the tokens' codes, and returns a row of bytes for each user, which `open_window` reads.

        It is a copy, since the user's pages may go to another before their candidates are scored.
        """
        self._forward(batch)
        records, device = self._kv_cache.records, self._kv_cache.device
        pages, start, length = (
            torch.from_numpy(array[batch.newest]).to(device)
            for array in (batch.pages, batch.start, batch.length)
        )
        slots, _ = Spans(pages, start, length, self._kv_cache.page_size).slots(self._kv_cache.layout.window)
        parts = (length[:, None], *(tensor[slots].flatten(1) for tensor in records.tensors))
        return torch.cat([part.view(torch.uint8) for part in parts], dim=1)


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


def open_window(row: Tensor, layout: CacheLayout) -> CacheRows:
    """The user's last `window` events, or all of them if they have fewer."""
    events = int(row[:4].clone().view(torch.int32))
    records, end = layout.empty(events, row.device), 4
    for tensor in records.tensors:
        end += layout.window * tensor.nbytes // events
        tensor.flatten().view(torch.uint8).copy_(row[end - tensor.nbytes : end])
    return records
