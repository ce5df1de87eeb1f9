"""Hands torch tensors to the Numba kernels, as views of the same memory."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckv_kernels.cpu import codes, vectors
from ckv_kernels.layout import Codebook, CodeSpec, Scoring, Spans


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


def weigh_entries(
    table: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    key_spec: CodeSpec,
    value_spec: CodeSpec,
    spans: Spans,
    scoring: Scoring,
) -> Tensor:
    out = np.empty((*table.shape[:2], value_spec.entries), np.float32)
    codes.weigh_entries(
        out.reshape(-1, value_spec.entries),
        table.contiguous().numpy().reshape(-1, key_spec.entries),
        key_codes.numpy(),
        value_codes.numpy(),
        spec_tuple(key_spec),
        spec_tuple(value_spec),
        *_query_arguments(spans, scoring),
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
