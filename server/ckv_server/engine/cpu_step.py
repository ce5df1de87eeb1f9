"""One decode step made of Numba kernels alone: the fast path on a CPU.

It computes what `TorchStep` does, without torch's cost for each operator and from packed weights.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckv_kernels.cpu import codes, decode, vectors
from ckv_kernels.cpu.launch import lanes_dividing, spec_tuple
from ckv_kernels.cpu.linear import IDENTITY, RELU, SILU, Floats, Linear
from ckv_models.blocks import Block, SASRecBlock
from ckv_models.clock import bucket_edges
from ckv_models.pool import PRIVATE_LIMIT, Pool
from ckv_models.sequence import SequenceModel
from ckv_server.engine.arena import Arena
from ckv_server.engine.tokens import Tokens


def _linear(module: nn.Linear) -> Linear:
    return Linear(module.weight.numpy(), module.bias.numpy())


def _norm(module: nn.LayerNorm) -> tuple[Floats, Floats, float]:
    return module.weight.numpy(), module.bias.numpy(), module.eps


class _PoolWriter:
    def __init__(self, pool: Pool, arena: Tensor) -> None:
        self.codes, self.spec = arena.numpy(), spec_tuple(pool.spec)
        self._index_bytes = pool.spec.index_bytes
        self._stages = [(Linear(rows, -0.5 * np.square(rows).sum(1)), rows) for rows in pool.rows.numpy()]
        self._private = (
            (pool.encoder.numpy(), pool.step.numpy(), PRIVATE_LIMIT) if pool.spec.private else None
        )

    def write(self, slots: Any, residual: Floats) -> None:
        for stage, (router, rows) in enumerate(self._stages):
            column = stage * self._index_bytes
            decode.route(self.codes, slots, column, self._index_bytes, router(residual), rows, residual)
        if self._private:
            decode.quantise(self.codes, slots, residual, *self._private)


class _Codes:
    def __init__(self, keys: Pool, values: Pool, heads: int, key_arena: Tensor, value_arena: Tensor) -> None:
        self._keys, self._values, self._heads = (
            _PoolWriter(keys, key_arena),
            _PoolWriter(values, value_arena),
            heads,
        )
        self._table = Linear(keys.codebook(heads).by_head.numpy())
        self._mix = Linear(values.codebook(heads).by_head_transposed.numpy())
        self._value_entries = values.spec.entries

    def write(self, slots: Any, key: Floats, value: Floats) -> None:
        self._keys.write(slots, key)
        self._values.write(slots, value)

    def attend(self, query: Floats, *span_arguments: Any) -> Floats:
        keys, values, heads, rows = self._keys, self._values, self._heads, len(query)
        table = np.empty((heads, rows, self._table.outputs), np.float32)
        self._table.into(table, query.reshape(rows, heads, -1).swapaxes(0, 1))
        mass = np.empty((heads, rows, self._value_entries), np.float32)
        codes.weigh_entries(mass, table, keys.codes, values.codes, keys.spec, values.spec, *span_arguments)
        out = np.empty_like(query)
        self._mix.into(out.reshape(rows, heads, -1).swapaxes(0, 1), mass)
        return out


class _Vectors:
    def __init__(self, head_size: int, key_arena: Tensor, value_arena: Tensor) -> None:
        self._keys, self._values = key_arena.numpy().view(np.int16), value_arena.numpy().view(np.int16)
        self._lanes = lanes_dividing(head_size)

    def write(self, slots: Any, key: Floats, value: Floats) -> None:
        decode.store_half(self._keys, slots, key, self._lanes)
        decode.store_half(self._values, slots, value, self._lanes)

    def attend(self, query: Floats, *span_arguments: Any) -> Floats:
        out = np.empty_like(query)
        vectors.attend_vectors(out, query, self._keys, self._values, *span_arguments, self._lanes)
        return out


class _Layer:
    def __init__(self, block: Block, key_arena: Tensor, value_arena: Tensor) -> None:
        config = block.config
        self.cache: _Codes | _Vectors
        if isinstance(block.keys, Pool) and isinstance(block.values, Pool):
            self.cache = _Codes(block.keys, block.values, config.heads, key_arena, value_arena)
        else:
            self.cache = _Vectors(config.head_size, key_arena, value_arena)
        self.softmax, self.lag_bias = block.softmax, block.lag_bias().contiguous().numpy()
        self.time_bias = None if block.time_bias is None else block.time_bias.numpy()
        self._norm, self._second_norm = _norm(block.norm), _norm(block.second_norm)
        self._output = _linear(block.output)
        weights = block.projection.weight.numpy().reshape(-1, config.width, config.width)
        self._parts = len(weights)
        self._projection = Linear(weights, block.projection.bias.numpy().reshape(self._parts, -1))
        self._feed_forward = (
            (_linear(block.up), _linear(block.down)) if isinstance(block, SASRecBlock) else None
        )

    def project(self, hidden: Floats) -> Floats:
        """[query, key, value and HSTU's gate; rows; width], with the query not yet scaled."""
        out = np.empty((self._parts, *hidden.shape), np.float32)
        normed = decode.layer_norm(hidden, *self._norm)
        self._projection.into(out, normed[None], IDENTITY if self._feed_forward else SILU)
        return out

    def finish(self, hidden: Floats, attended: Floats, projected: Floats) -> None:
        if self._feed_forward:
            up, down = self._feed_forward
            self._output.add_to(hidden, attended)
            down.add_to(hidden, up(decode.layer_norm(hidden, *self._second_norm), RELU))
        else:
            self._output.add_to(hidden, projected[3] * decode.layer_norm(attended, *self._second_norm))


class CpuStep:
    def __init__(self, model: SequenceModel, arena: Arena) -> None:
        config, records = model.config, arena.records
        self._layers = [
            _Layer(*parts) for parts in zip(model.blocks, records.keys, records.values, strict=True)
        ]
        self._embedding, self._norm = model.item_vectors.numpy(), _norm(model.norm)
        self._embedding_scale, self._query_scale = (
            np.float32(config.width**0.5),
            np.float32(config.head_size**-0.5),
        )
        self._window, self._page_size, self._heads = config.window, arena.page_size, (0,) * config.heads
        self._times = None if records.times is None else records.times.numpy()
        self._edges = bucket_edges(config.time_buckets, torch.device("cpu")).numpy()

    def __call__(self, tokens: Tokens) -> Tensor:
        """Stores the tokens' codes, and returns each user's vector."""
        spans, now = (tokens.pages, tokens.start, tokens.length), tokens.times
        if self._times is not None:
            self._times[tokens.slots] = now
        hidden = self._embedding.take(tokens.items, axis=0) * self._embedding_scale
        for layer in self._layers:
            projected = layer.project(hidden)
            layer.cache.write(tokens.slots, projected[1], projected[2])
            if layer is self._layers[-1]:  # Nothing stores this layer's output, so only the queries go on.
                now, newest = tokens.request_times, tokens.newest
                if len(newest) < len(hidden):
                    hidden, projected = hidden[newest], projected.take(newest, axis=1)
                    spans = tokens.pages[newest], tokens.start[newest], tokens.length[newest]
            if layer.time_bias is None:
                bias = np.empty((len(hidden), 0), np.float32)
            else:
                bias = decode.gap_bias(
                    self._times, *spans, self._page_size, self._window, now, self._edges, layer.time_bias
                )
            scoring = layer.lag_bias, bias, layer.softmax, self._heads
            attended = layer.cache.attend(projected[0] * self._query_scale, *spans, self._page_size, *scoring)
            layer.finish(hidden, attended, projected)
        return torch.from_numpy(decode.layer_norm(hidden, *self._norm))
