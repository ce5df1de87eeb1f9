"""The kernels' entry points. They check shapes, then hand over to the chosen backend."""

import importlib
from functools import cache
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from ckv_kernels import reference
from ckv_kernels.layout import Codebook, Scoring, Spans

Backend = Literal["torch", "numba", "triton"]

_MODULES = {"torch": "reference", "numba": "cpu.launch", "triton": "gpu.launch"}
_EXPANDED_VALUES = 1 << 22  # Bounds the scratch memory of `attend_expanded`.


def fastest_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if dtype != torch.float32:
        return "torch"
    return "triton" if device.type == "cuda" else "numba"


def expand(codes: Tensor, slots: Tensor, book: Codebook, backend: Backend) -> Tensor:
    """The vectors that `codes[slots]` stand for, as [*slots.shape, width].

    vector = concat(private, Σ pool[stage, index]) · [basis; I]
    """
    _check_cache(codes, book.spec.nbytes, torch.uint8)
    return _module(backend).expand(codes, slots.flatten().long(), book).view(*slots.shape, book.rows.shape[1])


def attend_codes(
    query: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    keys: Codebook,
    values: Codebook,
    spans: Spans,
    scoring: Scoring,
    backend: Backend,
) -> Tensor:
    """Attention of scaled [queries, heads, head_size] on paged codes, without expanding them.

    table    = query · keysᵀ                              one number for each codebook row
    score[t] = Σ table[key index] + private · table[basis rows] + bias[t]
    mass     = the weights, summed onto the value rows that each event's code names
    output   = mass · values
    """
    _check_cache(key_codes, keys.spec.nbytes, torch.uint8)
    _check_cache(value_codes, values.spec.nbytes, torch.uint8)
    _check_queries(query, spans, scoring)
    if backend == "numba":  # It has products of its own, on weights packed once.
        return _module(backend).attend_codes(query, key_codes, value_codes, keys, values, spans, scoring)
    table = torch.bmm(query.transpose(0, 1), keys.by_head_transposed)
    mass = _module(backend).weigh_entries(
        table, key_codes, value_codes, keys.spec, values.spec, spans, scoring
    )
    return torch.bmm(mass, values.by_head).transpose(0, 1)


def attend_candidates(
    query: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    keys: Codebook,
    values: Codebook,
    span: Spans,
    scoring: Scoring,
    backend: Backend,
) -> Tensor:
    """`attend_codes` for many queries that share one span, as a user's candidate items do."""
    _check_cache(key_codes, keys.spec.nbytes, torch.uint8)
    _check_cache(value_codes, values.spec.nbytes, torch.uint8)
    _check_queries(query[:1], span, scoring)
    caches = key_codes, value_codes, keys, values
    if backend == "numba":
        return _module(backend).attend_candidates(query, *caches, span, scoring)
    same = torch.zeros(len(query), dtype=torch.long, device=query.device)
    return attend_codes(query, *caches, span.take(same), scoring.take(same), backend)


def attend_expanded(
    query: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    keys: Codebook,
    values: Codebook,
    spans: Spans,
    scoring: Scoring,
    backend: Backend,
) -> Tensor:
    """The same result as `attend_codes` by the paper's route: expand K and V, then attend."""
    _check_queries(query, spans, scoring)
    step = max(1, _EXPANDED_VALUES // (scoring.window * keys.rows.shape[1]))
    outputs = []
    for first in range(0, len(query), step):
        part = slice(first, first + step)
        slots, valid = spans.take(part).slots(scoring.window)
        expanded = expand(key_codes, slots, keys, backend), expand(value_codes, slots, values, backend)
        outputs.append(reference.attend_gathered(query[part], *expanded, valid, scoring.take(part)))
    return torch.cat(outputs)


def attend_vectors(
    query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring, backend: Backend
) -> Tensor:
    """Attention of scaled [queries, heads, head_size] on a paged full cache of [slots, width] fp16."""
    for vectors in (keys, values):
        _check_cache(vectors, query.shape[1] * query.shape[2], torch.float16)
    _check_queries(query, spans, scoring)
    return _module(backend).attend_vectors(query, keys, values, spans, scoring)


@cache
def _module(backend: Backend) -> ModuleType:
    return importlib.import_module(f"ckv_kernels.{_MODULES[backend]}")


def _check_cache(records: Tensor, columns: int, dtype: torch.dtype) -> None:
    # Making a whole arena contiguous behind the caller's back would copy gigabytes.
    if records.shape[1:] != (columns,) or records.dtype != dtype or not records.is_contiguous():
        raise ValueError(
            f"expected contiguous [slots, {columns}] {dtype}, got {records.shape} {records.dtype}"
        )


def _check_queries(query: Tensor, spans: Spans, scoring: Scoring) -> None:
    queries, heads, _ = query.shape
    for index in (spans.pages, spans.start, spans.length):
        if index.shape[0] != queries or index.dtype != torch.int32 or not index.is_contiguous():
            raise ValueError("spans must be contiguous int32, with one row for each query")
    if scoring.lag_bias.shape[1] != heads or not scoring.lag_bias.is_contiguous():
        raise ValueError("lag_bias must be contiguous [window, heads]")
    bias = scoring.event_bias
    if bias is not None and (bias.shape != (queries, scoring.window) or not bias.is_contiguous()):
        raise ValueError("event_bias must be contiguous [queries, window]")
