"""One decode step, operator by operator. It serves every device, precision and pipeline."""

import numpy as np
import torch
from torch import Tensor

from ckv_kernels.layout import Scoring, Spans
from ckv_kernels.ops import Backend
from ckv_models.blocks import Block
from ckv_models.cache_layout import TIME
from ckv_models.clock import gap_buckets
from ckv_models.kv_formats import format_of
from ckv_models.sequence import SequenceModel
from ckv_models.transfers import upload
from ckv_server.engine.batch import ForwardBatch
from ckv_server.engine.paged_cache import PagedKVCache


class TorchForward:
    def __init__(
        self, model: SequenceModel, kv_cache: PagedKVCache, backend: Backend, *, faiss: bool, expand: bool
    ) -> None:
        self._model, self._kv_cache = model, kv_cache
        self._formats = [format_of(block, backend, faiss=faiss, expand=expand) for block in model.blocks]
        self._lag_biases = [block.lag_bias().contiguous() for block in model.blocks]

    @torch.inference_mode()
    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Stores the tokens' codes, and returns each user's vector."""
        on_device = {
            name: upload(torch.from_numpy(array), self._kv_cache.device)
            for name, array in vars(batch).items()
            if isinstance(array, np.ndarray)
        }
        return self.run(**on_device)

    def run(
        self,
        items: Tensor,
        slots: Tensor,
        pages: Tensor,
        start: Tensor,
        length: Tensor,
        newest: Tensor | None,  # None when every token is a query.
        times: Tensor | None = None,
        request_times: Tensor | None = None,
    ) -> Tensor:
        model, records = self._model, self._kv_cache.records
        spans = Spans(pages, start, length, self._kv_cache.page_size)
        if TIME in records.columns and times is not None:
            records.columns[TIME][slots] = times
        hidden = model.embed(items)
        for layer, (block, kv) in enumerate(zip(model.blocks, self._formats, strict=True)):
            query, key, value, gate = block.project(hidden)
            hidden = hidden if layer else model.with_types(hidden, items)
            keys, values = records.keys[layer], records.values[layer]
            kv.write(key, value, keys, values, slots)
            if block is model.blocks[-1]:  # Nothing stores this layer's output, so only the queries go on.
                if model.output_head.attends:  # Its queries are the candidates, which come later.
                    return hidden[:0]
                times = request_times
                if newest is not None and len(newest) < len(items):
                    hidden, query, gate, spans = (
                        hidden[newest],
                        query[newest],
                        gate[newest],
                        spans.take(newest),
                    )
            own = spans.newest(block.config.window) if model.config.windows else spans
            scoring = Scoring(block.softmax, self._lag_biases[layer], self._time_bias(block, own, times))
            attended = kv.attend(query.unflatten(1, (model.config.heads, -1)), keys, values, own, scoring)
            hidden = block.finish(hidden, attended.flatten(1), gate)
        return model.norm(hidden)

    def _time_bias(self, block: Block, spans: Spans, now: Tensor | None) -> Tensor | None:
        times = self._kv_cache.records.columns.get(TIME)
        if block.time_bias is None or times is None or now is None:
            return None
        slots, _ = spans.slots(block.config.window)
        return block.time_bias[gap_buckets(now[:, None], times[slots], block.config.time_buckets)]
