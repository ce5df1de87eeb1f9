"""The step for a click model, whose user is not one vector but a window of codes."""

import torch
from torch import Tensor

from ckv_kernels.layout import Spans
from ckv_models.cache_layout import CacheLayout, CacheRows
from ckv_server.engine.batch import Forward, ForwardBatch
from ckv_server.engine.paged_cache import PagedKVCache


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


def open_window(row: Tensor, layout: CacheLayout) -> CacheRows:
    """The user's last `window` events, or all of them if they have fewer."""
    events = int(row[:4].clone().view(torch.int32))
    records, end = layout.empty(events, row.device), 4
    for tensor in records.tensors:
        end += layout.window * tensor.nbytes // events
        tensor.flatten().view(torch.uint8).copy_(row[end - tensor.nbytes : end])
    return records
