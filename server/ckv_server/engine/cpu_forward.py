"""The fast path on a CPU: lays a model out for the fused Numba step, the twin of `TorchForward`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckv_kernels.cpu import step
from ckv_kernels.cpu.launch import lanes_dividing, spec_tuple
from ckv_kernels.cpu.linear import Linear, pack
from ckv_kernels.cpu.record import record_list
from ckv_models.blocks import Block, SASRecBlock
from ckv_models.cache_layout import TIME
from ckv_models.clock import bucket_edges
from ckv_models.config import ModelConfig
from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_server.engine.batch import Forward, ForwardBatch
from ckv_server.engine.paged_cache import PagedKVCache

_ITEMS_AT_ONCE = 8192
_MOST_TABLED = 100_000  # Coding more items ahead would delay a start by more than it saves.
_UNUSED = pack(np.zeros((1, 1)))
_NO_TIMES = np.empty(0, np.int32)


def suits(config: ModelConfig) -> bool:
    return all(code.keys.suits_reader and code.values.suits_reader for code in config.codes or ())


class CpuForward:
    def __init__(self, model: SequenceModel, kv_cache: PagedKVCache, earlier: Forward | None = None) -> None:
        config, records = model.config, kv_cache.records
        kept = (
            earlier.layers[:-1] if isinstance(earlier, CpuForward) else []
        )  # A refresh trains only the last.
        # Of a shared code, the step writes the keys' first, and the values' over it.
        self.layers: list[step.Layer] = kept + [
            _layer(model, n, *records.layer(n)) for n in range(len(kept), config.layers)
        ]
        self._layers = record_list(self.layers)
        times = records.columns[TIME].numpy() if config.uses_time else _NO_TIMES
        edges = bucket_edges(config.time_buckets, torch.device("cpu")).numpy()
        embedding = model.item_vectors.numpy()
        types = (model.type_vectors * config.width**0.5).numpy() if config.types else embedding[:0]
        self._model = step.Model(embedding, types, _norm(model.norm), times, edges, kv_cache.page_size)
        self._timed = config.uses_time
        self._lengths = (0,) * config.heads, lanes_dividing(config.head_size)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Stores the tokens' codes, and returns each user's vector."""
        times = (batch.times, batch.request_times) if self._timed else (_NO_TIMES, _NO_TIMES)
        spans = batch.pages, batch.start, batch.length, batch.newest
        return torch.from_numpy(
            step.step(self._model, self._layers, batch.items, batch.slots, *spans, *times, *self._lengths)
        )


def _norm(module: nn.LayerNorm) -> step.Norm:
    return step.Norm(module.weight.numpy(), module.bias.numpy(), module.eps)


def _linear(module: nn.Linear) -> Linear:
    return pack(module.weight.numpy(), module.bias.numpy())


def _layer(model: SequenceModel, number: int, key_arena: Tensor, value_arena: Tensor) -> step.Layer:
    block, config = model.blocks[number], model.config
    weights = block.projection.weight.unflatten(0, (-1, config.width))
    biases = block.projection.bias.unflatten(0, (-1, config.width))
    # SASRec's keys and values are linear in the layer's input, so the router can read that directly,
    # and they are never computed.
    folded = isinstance(block, SASRecBlock) and config.codes is not None
    by_item = (
        _codes_by_item(model)
        if number == 0 and config.codes and config.items < _MOST_TABLED
        else (None, None)
    )
    keys, values = (
        _side(block, part, arena, (weights[part], biases[part]) if folded else None, by_item[part - 1])
        for part, arena in ((1, key_arena), (2, value_arena))
    )
    parts = 1 if folded else None
    up, down = (
        (_linear(block.up), _linear(block.down)) if isinstance(block, SASRecBlock) else (_UNUSED, _UNUSED)
    )
    return step.Layer(
        not block.softmax,
        _norm(block.norm),
        pack(weights[:parts].numpy(), biases[:parts].numpy()),
        keys,
        values,
        block.lag_bias().contiguous().numpy(),
        np.empty(0, np.float32) if block.time_bias is None else block.time_bias.numpy(),
        _linear(block.output),
        _norm(block.second_norm),
        up,
        down,
    )


def _side(
    block: Block,
    part: int,
    arena: Tensor,
    projection: tuple[Tensor, Tensor] | None,
    by_item: Tensor | None,
) -> step.Side:
    pool = block.keys if part == 1 else block.values
    no_codes: Any = np.empty((0, 0), np.uint8)
    no_overlaps = np.empty((0, 0), np.float32)
    if not isinstance(pool, Pool):
        return step.Side(
            arena.numpy().view(np.int16), no_codes, (0, 0, 0, 0), _UNUSED, no_overlaps, no_codes, _UNUSED
        )
    book, gathered = pool.codebook(block.config.heads), is_gathered(block)
    reader = pool.reader(projection) if by_item is None else None
    return step.Side(
        pool.rows[0].half().numpy().view(np.int16) if gathered else np.empty((0, 0), np.int16),
        arena.numpy(),
        spec_tuple(pool.spec),
        pack(reader.weights.numpy(), reader.offset.numpy()) if reader else _UNUSED,
        reader.overlaps.numpy() if reader else no_overlaps,
        no_codes if by_item is None else by_item.numpy(),
        _UNUSED if gathered else pack((book.by_head if part == 1 else book.by_head_transposed).numpy()),
    )


def is_gathered(block: Block) -> bool:
    pools = [pool for pool in (block.keys, block.values) if isinstance(pool, Pool)]
    return all(
        pool.spec.suits_gather(block.config.window) and torch.equal(pool.rows, pool.rows.half().float())
        for pool in pools
    )


def _codes_by_item(model: SequenceModel) -> tuple[Tensor, Tensor]:
    block, keys, values = model.blocks[0], [], []
    for items in torch.arange(model.config.items).split(_ITEMS_AT_ONCE):
        key, value = model.first_layer(items)
        keys.append(block.keys.encode(key))
        values.append(block.values.encode(value))
    return torch.cat(keys), torch.cat(values)
