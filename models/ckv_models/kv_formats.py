"""The two ways to keep a layer's keys and values, behind one interface."""

from typing import Protocol

import torch
from torch import Tensor

from ckv_kernels import ops
from ckv_kernels.layout import Scoring, Spans
from ckv_models.blocks import Block
from ckv_models.faiss_search import FlatIndex, faiss_serves
from ckv_models.pool import Pool, Router

Pair = tuple[Tensor, Tensor]


class KVFormat(Protocol):
    def encode(self, key: Tensor, value: Tensor) -> Pair:
        """[n, width] vectors as the records to store."""

    def write(self, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Encodes straight into an arena."""
        keys[slots], values[slots] = self.encode(key, value)

    def decode(self, key: Tensor, value: Tensor) -> Pair:
        """Records as [n, width] vectors."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
        """Attention on the records in an arena."""


class FullFormat(KVFormat):
    def __init__(self, block: Block, backend: ops.Backend) -> None:
        self._dtype, self._backend = block.norm.weight.dtype, backend

    def encode(self, key: Tensor, value: Tensor) -> Pair:
        return key.half(), value.half()

    def decode(self, key: Tensor, value: Tensor) -> Pair:
        return key.to(self._dtype), value.to(self._dtype)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
        return ops.attend_vectors(query, keys, values, spans, scoring, self._backend)


class CollectiveFormat(KVFormat):
    def __init__(
        self, keys: Pool, values: Pool, heads: int, backend: ops.Backend, faiss: bool, expand: bool
    ) -> None:
        self._keys, self._values, self._backend = keys, values, backend
        self._books = keys.codebook(heads), values.codebook(heads)
        self._routers = [
            _faiss_router(pool) if faiss and faiss_serves(pool.rows) else None for pool in (keys, values)
        ]
        self._attend = ops.attend_expanded if expand else ops.attend_codes
        fused = backend == "triton" and not faiss and keys.spec.suits_reader and values.spec.suits_reader
        self._readers = (keys.reader(), values.reader()) if fused else None

    def write(self, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        if self._readers is None:
            return super().write(key, value, keys, values, slots)
        from ckv_kernels.gpu.launch import write_codes

        write_codes(keys, slots, key, self._readers[0])
        write_codes(values, slots, value, self._readers[1])

    def encode(self, key: Tensor, value: Tensor) -> Pair:
        return self._keys.encode(key, self._routers[0]), self._values.encode(value, self._routers[1])

    def decode(self, key: Tensor, value: Tensor) -> Pair:
        slots = torch.arange(len(key), device=key.device)
        keys, values = self._books
        return ops.expand(key, slots, keys, self._backend), ops.expand(value, slots, values, self._backend)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
        return self._attend(query, keys, values, *self._books, spans, scoring, self._backend)


class SharedFormat(CollectiveFormat):
    """The keys' records have no columns, and the values' stand in for them."""

    def write(self, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        if self._readers is None:
            values[slots] = self.encode(key, value)[1]
            return
        from ckv_kernels.gpu.launch import write_codes

        write_codes(values, slots, value, self._readers[1])

    def encode(self, key: Tensor, value: Tensor) -> Pair:
        codes = self._values.encode(value, self._routers[1])
        return codes.new_empty(len(codes), 0), codes

    def decode(self, key: Tensor, value: Tensor) -> Pair:
        return super().decode(value, value)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
        return super().attend(query, values, values, spans, scoring)


def format_of(block: Block, backend: ops.Backend, *, faiss: bool, expand: bool = False) -> KVFormat:
    """With `faiss`, FAISS searches the pools where it can."""
    if isinstance(block.keys, Pool) and isinstance(block.values, Pool):
        kind = SharedFormat if block.shares_code else CollectiveFormat
        return kind(block.keys, block.values, block.config.heads, backend, faiss, expand)
    return FullFormat(block, backend)


def _faiss_router(pool: Pool) -> Router:
    indexes = [FlatIndex(rows, inner_product=False) for rows in pool.rows]

    def route(stage: int, vectors: Tensor) -> Tensor:
        return indexes[stage].nearest(vectors)

    return route
