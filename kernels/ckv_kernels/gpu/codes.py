"""The Triton kernels that read and write single codes.

Offsets into an arena are widened to int64 before any multiplication, since arenas pass 2³¹ bytes.
Triton compiles a kernel again for a new alignment of a pointer or an integer. So arguments that vary between
calls are listed in `do_not_specialize`, or a request would wait for the compiler.
"""

import triton
import triton.language as tl


@triton.jit
def load_index(code: tl.tensor, stage: tl.constexpr, mask: tl.tensor, INDEX_BYTES: tl.constexpr) -> tl.tensor:
    index = tl.load(code + stage * INDEX_BYTES, mask=mask, other=0).to(tl.int32)
    if INDEX_BYTES == 2:
        index = index | (tl.load(code + stage * INDEX_BYTES + 1, mask=mask, other=0).to(tl.int32) << 8)
    return index


@triton.jit
def load_private(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(address, mask=mask, other=0).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit(do_not_specialize=["codes", "slots", "count"])
def expand(
    out: tl.tensor,
    codes: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    STAGES: tl.constexpr,
    POOL: tl.constexpr,
    INDEX_BYTES: tl.constexpr,
    PRIVATE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fills a [BLOCK, COLUMNS] tile of `out`: gathered pool rows, plus private values times the basis."""
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask, in_width = n < count, (columns < WIDTH)[None, :]
    code = codes + tl.load(slots + n, mask=mask, other=0) * (STAGES * INDEX_BYTES + PRIVATE)
    vectors = tl.zeros([BLOCK, COLUMNS], tl.float32)
    for stage in tl.static_range(STAGES):
        entry = stage * POOL + load_index(code, stage, mask, INDEX_BYTES)
        vectors += tl.load(rows + entry[:, None] * WIDTH + columns[None, :], mask=in_width, other=0.0)
    for value in tl.static_range(PRIVATE):
        basis = tl.load(rows + (STAGES * POOL + value) * WIDTH + columns[None, :], mask=in_width, other=0.0)
        vectors += load_private(code + STAGES * INDEX_BYTES + value, mask)[:, None] * basis
    tl.store(out + n[:, None] * WIDTH + columns[None, :], vectors, mask=mask[:, None] & in_width)


@triton.jit(do_not_specialize=["codes", "slots"])
def write_codes(
    codes: tl.tensor,
    slots: tl.tensor,
    readings: tl.tensor,
    overlaps: tl.tensor,
    STAGES: tl.constexpr,
    POOL: tl.constexpr,
    INDEX_BYTES: tl.constexpr,
    PRIVATE: tl.constexpr,
    ENTRIES: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Routes, quantises and stores one vector, as `Reader` describes. `ENTRIES` is a power of two."""
    n = tl.program_id(0).to(tl.int64)
    entry, pooled = tl.arange(0, ENTRIES), STAGES * POOL
    held = entry < pooled + PRIVATE
    row = tl.load(readings + n * (pooled + PRIVATE) + entry, mask=held, other=0.0)
    code = codes + tl.load(slots + n) * (STAGES * INDEX_BYTES + PRIVATE)
    for stage in tl.static_range(STAGES):
        scores = tl.where(entry // POOL == stage, row, float("-inf"))
        # The clamp keeps an index in its pool even when the scores are NaN.
        best = tl.minimum(tl.maximum(tl.argmax(scores, 0), stage * POOL), (stage + 1) * POOL - 1)
        for byte in tl.static_range(INDEX_BYTES):
            tl.store(
                code + stage * INDEX_BYTES + byte, (((best - stage * POOL) >> 8 * byte) & 255).to(tl.uint8)
            )
        later = held & (entry >= (stage + 1) * POOL)
        row -= tl.load(overlaps + best * (pooled + PRIVATE - POOL) + entry - POOL, mask=later, other=0.0)
    amount = tl.floor(tl.minimum(tl.maximum(row, -LIMIT), LIMIT) + 0.5).to(tl.int32)
    tl.store(
        code + STAGES * INDEX_BYTES + entry - pooled,
        (amount & 255).to(tl.uint8),
        mask=held & (entry >= pooled),
    )
