"""A whole history's codes on a CPU. It attends on the codes, as the fused step does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckv_kernels.cpu import prefill
from ckv_kernels.cpu.factors import LIFT
from ckv_kernels.cpu.launch import lanes_dividing, spec_tuple
from ckv_kernels.cpu.linear import PANEL
from ckv_kernels.cpu.step import Layer
from ckv_models.blocks import Block
from ckv_models.cache_layout import SPARE_EVENTS, CacheLayout, CacheRows
from ckv_models.clock import bucket_edges
from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_server.engine.cpu_forward import CpuForward, is_gathered

_RUN_EVENTS = 256  # Their activations stay in the CPU's cache.


class CpuPrefill:
    """It shares the forward pass's weights but not its arena, so any number of threads may call it."""

    def __init__(self, model: SequenceModel, forward: CpuForward) -> None:
        self._model, self._layout, self._layers = model, CacheLayout(model.config), forward.layers
        self._attentions = [_Attention(*pair) for pair in zip(model.blocks[:-1], self._layers, strict=False)]

    def __call__(self, events: Tensor, times: Tensor, pause: Callable[[], object]) -> CacheRows:
        """Fills each layer's rows as far back as a later event can need them, and no column."""
        model, config, count = self._model, self._model.config, len(events)
        rows, embedded = self._layout.empty(count).map(Tensor.zero_), model.embed(events)
        inputs, hidden = embedded.numpy(), model.with_types(embedded, events).numpy()
        items, ticks = events.numpy() % config.items, times.numpy()
        for number, layer in enumerate(self._layers):
            stored, asked = (
                max(0, count - SPARE_EVENTS - config.reach_above(each)) for each in (number - 1, number)
            )
            asked = asked if number < len(self._attentions) else count
            written = rows.keys[number].numpy(), rows.values[number].numpy()
            read = tuple(side.numpy() for side in rows.layer(number))
            for start, stop, asks in ((stored, asked, False), (asked, count, True)):
                for first in range(start, stop, _RUN_EVENTS):
                    pause()
                    run = slice(first, min(first + _RUN_EVENTS, stop))
                    parts = prefill.project(layer, inputs[run], items[run], first, *written, asks)
                    if asks:
                        attended = np.empty_like(hidden[run])
                        self._attentions[number](attended, parts, first, read, ticks)
                        prefill.finish(layer, hidden[run], attended, parts)
            inputs = hidden
        return rows


class _Attention:
    def __init__(self, block: Block, layer: Layer) -> None:
        keys, values, config = block.keys, block.values, block.config
        assert isinstance(keys, Pool) and isinstance(values, Pool)
        self._layer, self._softmax, self._gathered = layer, block.softmax, is_gathered(block)
        self._lengths = (0,) * config.heads, lanes_dividing(config.head_size)
        bias = np.empty(0, np.float32) if block.time_bias is None else block.time_bias.numpy()
        self._gaps = bucket_edges(config.time_buckets, torch.device("cpu")).numpy(), bias
        if not self._gathered:
            self._keys = _side(keys, keys.codebook(config.heads).by_head)
            self._values = _side(values, values.codebook(config.heads).by_head_transposed)
            by_lag = block.lag_bias().flip(0).T.contiguous()
            lifted = (by_lag - by_lag.amax(1, keepdim=True)).clamp(min=-40).exp() * float(LIFT)
            pad = partial(torch.nn.functional.pad, pad=(PANEL, PANEL))
            self._lags = torch.stack((pad(by_lag, value=float(prefill.MASKED)), pad(lifted))).numpy()

    def __call__(self, out: Any, queries: Any, first: int, codes: Any, times: Any) -> None:
        clock = times, *self._gaps
        if self._gathered:
            prefill.attend_gathered(out, queries, first, self._layer, codes, clock, *self._lengths)
        else:
            keys, values = (codes[0], *self._keys), (codes[1], *self._values)
            prefill.attend(out, queries, first, keys, values, self._lags, clock, self._softmax)


def _side(pool: Pool, book: Tensor) -> tuple[Any, ...]:
    return spec_tuple(pool.spec), book.numpy(), (0,) * (pool.spec.stages + pool.spec.private)
