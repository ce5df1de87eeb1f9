"""Hands torch tensors to the Numba kernels, as views of the same memory."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ckv_kernels.cpu import candidates, codes, vectors
from ckv_kernels.cpu.linear import IDENTITY, Linear, multiply_into, pack
from ckv_kernels.layout import Codebook, CodeSpec, Scoring, Spans

_PACKED: WeakKeyDictionary[Codebook, dict[bool, Linear]] = WeakKeyDictionary()


def lanes_dividing(size: int) -> tuple[int, ...]:
    return (0,) * math.gcd(size, 64)


def spec_tuple(spec: CodeSpec) -> tuple[int, int, int, int]:
    return spec.stages, spec.pool_size, spec.index_bytes, spec.private


def _query_arguments(spans: Spans, scoring: Scoring) -> tuple[Any, ...]:
    bias, queries = scoring.event_bias, spans.start.shape[0]
    return (
        (spans.pages.numpy(), spans.start.numpy(), spans.length.numpy(), np.arange(queries), spans.page_size),
        scoring.lag_bias.numpy(),
        np.empty((queries, 0), np.float32) if bias is None else bias.numpy(),
        scoring.softmax,
        (0,) * scoring.lag_bias.shape[1],
    )


def expand(arena: Tensor, slots: Tensor, book: Codebook) -> Tensor:
    rows = book.rows.numpy()
    out = np.empty((len(slots), rows.shape[1]), np.float32)
    slots = slots.contiguous()
    codes.expand(
        out, arena.numpy(), slots.numpy(), rows, spec_tuple(book.spec), lanes_dividing(rows.shape[1])
    )
    return torch.from_numpy(out)


def attend_codes(
    query: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    keys: Codebook,
    values: Codebook,
    spans: Spans,
    scoring: Scoring,
) -> Tensor:
    """The same three calls that the fused step makes."""
    queries, heads, size = query.shape
    table, mass = (np.empty((heads * queries, book.spec.entries), np.float32) for book in (keys, values))
    out = np.empty((queries, heads * size), np.float32)
    rows = query.contiguous().numpy().reshape(out.shape)
    multiply_into(table, rows, queries, _packed(keys, transposed=False), IDENTITY)
    specs = spec_tuple(keys.spec), spec_tuple(values.spec)
    codes.weigh_entries(
        mass, table, key_codes.numpy(), value_codes.numpy(), *specs, *_query_arguments(spans, scoring)
    )
    multiply_into(out, mass, queries, _packed(values, transposed=True), IDENTITY)
    return torch.from_numpy(out.reshape(queries, heads, size))


def _packed(book: Codebook, *, transposed: bool) -> Linear:
    layouts = _PACKED.setdefault(book, {})
    if transposed not in layouts:
        layouts[transposed] = pack((book.by_head_transposed if transposed else book.by_head).numpy())
    return layouts[transposed]


def attend_candidates(
    query: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    keys: Codebook,
    values: Codebook,
    span: Spans,
    scoring: Scoring,
) -> Tensor:
    def side(arena: Tensor, spec: CodeSpec, book: Tensor) -> tuple[Any, ...]:
        return arena.numpy(), spec_tuple(spec), book.numpy(), (0,) * (spec.stages + spec.private)

    (pages, start, length, _, page_size), lag_bias, event_bias, softmax, _ = _query_arguments(span, scoring)
    out = np.empty(query.shape, np.float32)
    candidates.attend(
        out,
        query.contiguous().numpy(),
        side(key_codes, keys.spec, keys.by_head),
        side(value_codes, values.spec, values.by_head_transposed),
        (pages[0], int(start[0]), int(length[0]), page_size),
        lag_bias,
        event_bias[0],
        softmax,
    )
    return torch.from_numpy(out)


def attend_vectors(query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    out = np.empty((query.shape[0], keys.shape[1]), np.float32)
    vectors.attend_vectors(
        out,
        query.flatten(1).contiguous().numpy(),
        keys.numpy().view(np.int16),
        values.numpy().view(np.int16),
        *(np.empty((0, 0), np.uint8),) * 2,
        *_query_arguments(spans, scoring),
        lanes_dividing(query.shape[2]),
    )
    return torch.from_numpy(out).view(query.shape)
