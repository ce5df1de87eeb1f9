"""Launches the Triton kernels."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from ckv_kernels.gpu import attention
from ckv_kernels.gpu import codes as code_kernels
from ckv_kernels.layout import PRIVATE_LIMIT, Codebook, CodeSpec, Reader, Scoring, Spans

_EXPAND_BLOCK = 32
_EXPAND_COLUMNS = 128
_HIGH = 64  # The rows of a product on Hopper's tensor cores.
_COLUMNS = 64  # Of all the stages' products together.
_MOST_HEADS = 4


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
    kernel: Any, grid: tuple[int, ...], *tensors: Tensor, spans: Spans, scoring: Scoring, **constants: Any
) -> Tensor:
    window, heads = scoring.lag_bias.shape
    event_bias = scoring.lag_bias if scoring.event_bias is None else scoring.event_bias
    return launch(
        kernel,
        grid,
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
        code_kernels.expand,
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
    heads, queries, _ = table.shape
    group, stages = min(_MOST_HEADS, triton.next_power_of_2(heads)), value_spec.stages
    # A program's sums must fit its registers. Pools too large for that are split among programs.
    wanted = triton.next_power_of_2(value_spec.pool_size) // _HIGH
    low = max(4, min(wanted, _COLUMNS // (2 * group * triton.next_power_of_2(max(1, stages)))))
    slices = triton.cdiv(value_spec.pool_size, _HIGH * low) if stages else 1
    light = low == 4 and key_spec.nbytes + value_spec.nbytes <= 4 and not value_spec.private
    return _launch_attention(
        attention.weigh_entries,
        (queries, triton.cdiv(heads, group), slices),
        table.new_empty(heads, queries, value_spec.entries),
        *(table.contiguous(), key_codes, value_codes),
        spans=spans,
        scoring=scoring,
        **_spec_constants(key_spec, "K_"),
        **_spec_constants(value_spec, "V_"),
        GROUP=group,
        HIGH=_HIGH,
        LOW_BITS=low.bit_length() - 1,
        BLOCK=256 if light and scoring.window > 256 else 128,
    )


def attend_vectors(query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    columns = triton.next_power_of_2(query.shape[2])
    return _launch_attention(
        attention.attend_vectors,
        query.shape[:2],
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
        code_kernels.write_codes,
        (len(slots),),
        codes,
        *(slots.contiguous(), readings, overlaps),
        **_spec_constants(reader.spec),
        ENTRIES=triton.next_power_of_2(reader.spec.entries),
        LIMIT=float(PRIVATE_LIMIT),
    )
