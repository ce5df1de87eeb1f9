"""Launches the Triton kernels."""

import math
from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from ckv_kernels.gpu import kernels
from ckv_kernels.layout import PRIVATE_LIMIT, Codebook, CodeSpec, Reader, Scoring, Spans

_EXPAND_BLOCK = 32
_EXPAND_COLUMNS = 128


def launch(kernel: Any, grid: tuple[int, ...], out: Tensor, *arguments: Any, **constants: Any) -> Tensor:
    """Every launch passes through here, which is where the tests compile for a GPU they do not have."""
    if out.numel():
        with torch.cuda.device(out.device) if out.is_cuda else nullcontext():
            kernel[grid](out, *arguments, **constants)
    return out


def _spec_constants(spec: CodeSpec, prefix: str = "") -> dict[str, int]:
    values = {
        "STAGES": spec.stages,
        "POOL": spec.pool_size,
        "INDEX_BYTES": spec.index_bytes,
        "PRIVATE": spec.private,
    }
    return {prefix + name: value for name, value in values.items()}


def _launch_attention(
    kernel: Any, *tensors: Tensor, spans: Spans, scoring: Scoring, **constants: Any
) -> Tensor:
    window, heads = scoring.lag_bias.shape
    event_bias = scoring.lag_bias if scoring.event_bias is None else scoring.event_bias
    return launch(
        kernel,
        (len(spans.start), heads),
        tensors[0],
        *tensors[1:],
        *(spans.pages, spans.start, spans.length, scoring.lag_bias, event_bias, spans.pages.shape[1]),
        HEADS=heads,
        WINDOW=window,
        PAGE_SIZE=spans.page_size,
        SOFTMAX=scoring.softmax,
        EVENT_BIAS=scoring.event_bias is not None,
        **constants,
    )


def expand(codes: Tensor, slots: Tensor, book: Codebook) -> Tensor:
    count, width = len(slots), book.rows.shape[1]
    return launch(
        kernels.expand,
        (triton.cdiv(count, _EXPAND_BLOCK), triton.cdiv(width, _EXPAND_COLUMNS)),
        book.rows.new_empty(count, width),
        *(codes, slots.contiguous(), book.rows, count),
        **_spec_constants(book.spec),
        WIDTH=width,
        BLOCK=_EXPAND_BLOCK,
        COLUMNS=_EXPAND_COLUMNS,
    )


def weigh_entries(
    table: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    key_spec: CodeSpec,
    value_spec: CodeSpec,
    spans: Spans,
    scoring: Scoring,
) -> Tensor:
    # The squarest split of the histogram compares least, and tl.dot needs sides of 16 or more.
    bins = triton.next_power_of_2(max(256, value_spec.stages * value_spec.pool_size))
    low = triton.next_power_of_2(math.isqrt(bins))
    return _launch_attention(
        kernels.weigh_entries,
        table.new_empty(*table.shape[:2], value_spec.entries),
        *(table.contiguous(), key_codes, value_codes),
        spans=spans,
        scoring=scoring,
        **_spec_constants(key_spec, "K_"),
        **_spec_constants(value_spec, "V_"),
        HIGH=bins // low,
        LOW=low,
        BLOCK=4096 // low,
    )


def attend_vectors(query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    columns = triton.next_power_of_2(query.shape[2])
    return _launch_attention(
        kernels.attend_vectors,
        query.new_empty(query.shape),
        *(query.contiguous(), keys, values),
        spans=spans,
        scoring=scoring,
        HEAD_SIZE=query.shape[2],
        COLUMNS=columns,
        BLOCK=min(128, max(1, 8192 // columns)),
    )


def write_codes(codes: Tensor, slots: Tensor, vectors: Tensor, reader: Reader) -> None:
    """Stores the codes of [n, width] vectors at `codes[slots]`, in two launches."""
    readings = torch.addmm(reader.offset, vectors, reader.weights.T)
    overlaps = reader.overlaps if reader.overlaps.numel() else readings  # Never read, but must be a pointer.
    launch(
        kernels.write_codes,
        (len(slots),),
        codes,
        *(slots.contiguous(), readings, overlaps),
        **_spec_constants(reader.spec),
        ENTRIES=triton.next_power_of_2(reader.spec.entries),
        LIMIT=float(PRIVATE_LIMIT),
    )
