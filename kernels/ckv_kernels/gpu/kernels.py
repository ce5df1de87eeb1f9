"""The Triton kernels. Attention runs one program for each query and head.

Offsets into an arena are widened to int64 before any multiplication, since arenas pass 2³¹ bytes.
Loops with a run-time bound use `while`, which Triton 3.6's interpreter needs.
"""

import triton
import triton.language as tl


@triton.jit
def _index(code: tl.tensor, stage: tl.constexpr, mask: tl.tensor, INDEX_BYTES: tl.constexpr) -> tl.tensor:
    index = tl.load(code + stage * INDEX_BYTES, mask=mask, other=0).to(tl.int32)
    if INDEX_BYTES == 2:
        index = index | (tl.load(code + stage * INDEX_BYTES + 1, mask=mask, other=0).to(tl.int32) << 8)
    return index


@triton.jit
def _private(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(address, mask=mask, other=0).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _slots(pages: tl.tensor, position: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    page = tl.load(pages + position // PAGE_SIZE, mask=mask, other=0).to(tl.int64)
    return page * PAGE_SIZE + position % PAGE_SIZE


@triton.jit
def _bias(
    lag_bias: tl.tensor,
    event_bias: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    EVENT_BIAS: tl.constexpr,
) -> tl.tensor:
    bias = tl.load(lag_bias + column * HEADS + tl.program_id(1), mask=mask, other=0.0)
    if EVENT_BIAS:
        bias += tl.load(event_bias + tl.program_id(0).to(tl.int64) * WINDOW + column, mask=mask, other=0.0)
    return bias


@triton.jit
def _activate(
    score: tl.tensor, mask: tl.tensor, peak: tl.tensor, total: tl.tensor, SOFTMAX: tl.constexpr
) -> tuple:
    """A block's weights, the factor that corrects earlier blocks' sums, and the running peak and total."""
    if SOFTMAX:
        score = tl.where(mask, score, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 0))
        weight = tl.exp(score - new_peak)
        rescale = tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(weight, 0)
        peak = new_peak
    else:
        weight = tl.where(mask, score / (1.0 + tl.exp(tl.minimum(-score, 80.0))), 0.0)
        rescale = tl.full([], 1.0, tl.float32)
    return weight, rescale, peak, total


@triton.jit
def weigh_entries(
    out: tl.tensor,
    tables: tl.tensor,
    key_codes: tl.tensor,
    value_codes: tl.tensor,
    pages: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    lag_bias: tl.tensor,
    event_bias: tl.tensor,
    max_pages: tl.tensor,
    K_STAGES: tl.constexpr,
    K_POOL: tl.constexpr,
    K_INDEX_BYTES: tl.constexpr,
    K_PRIVATE: tl.constexpr,
    V_STAGES: tl.constexpr,
    V_POOL: tl.constexpr,
    V_INDEX_BYTES: tl.constexpr,
    V_PRIVATE: tl.constexpr,
    HIGH: tl.constexpr,
    LOW: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    EVENT_BIAS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """From `tables` [heads, queries, key entries], fills `out` [heads, queries, value entries].

    The weighted histogram needs no atomics, so its sums are repeatable. Write each entry as
    high × LOW + low: the histogram is then (weights masked by `high`) · (one-hot of `low`), a small
    matrix product for the tensor cores.
    """
    query = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + query
    table = tables + row * (K_STAGES * K_POOL + K_PRIVATE)
    start, length = tl.load(starts + query), tl.load(lengths + query)
    high, low, private = tl.arange(0, HIGH), tl.arange(0, LOW), tl.arange(0, 16)

    mass, private_mass = tl.zeros([HIGH, LOW], tl.float32), tl.zeros([16], tl.float32)
    peak, total = tl.full([], float("-inf"), tl.float32), tl.full([], 0.0, tl.float32)
    first = 0
    while first < length:
        t = first + tl.arange(0, BLOCK)
        mask = t < length
        slot = _slots(pages + query * max_pages, start + t, mask, PAGE_SIZE)
        score = _bias(lag_bias, event_bias, WINDOW - length + t, mask, HEADS, WINDOW, EVENT_BIAS)
        code = key_codes + slot * (K_STAGES * K_INDEX_BYTES + K_PRIVATE)
        for stage in tl.static_range(K_STAGES):
            score += tl.load(table + stage * K_POOL + _index(code, stage, mask, K_INDEX_BYTES))
        for value in tl.static_range(K_PRIVATE):
            slope = tl.load(table + K_STAGES * K_POOL + value)
            score += slope * _private(code + K_STAGES * K_INDEX_BYTES + value, mask)

        weight, rescale, peak, total = _activate(score, mask, peak, total, SOFTMAX)
        mass, private_mass = mass * rescale, private_mass * rescale
        code = value_codes + slot * (V_STAGES * V_INDEX_BYTES + V_PRIVATE)
        for stage in tl.static_range(V_STAGES):
            entry = stage * V_POOL + _index(code, stage, mask, V_INDEX_BYTES)
            weighted = tl.where(high[:, None] == (entry // LOW)[None, :], weight[None, :], 0.0)
            one_hot = ((entry % LOW)[:, None] == low[None, :]).to(tl.float32)
            mass = tl.dot(weighted, one_hot, mass, input_precision="tf32x3")
        for value in tl.static_range(V_PRIVATE):
            amount = _private(code + V_STAGES * V_INDEX_BYTES + value, mask)
            private_mass += tl.where(private == value, tl.sum(weight * amount, 0), 0.0)
        first += BLOCK

    scale = 1.0 / tl.maximum(total, 1e-30) if SOFTMAX else 1.0 / WINDOW
    out += row * (V_STAGES * V_POOL + V_PRIVATE)
    entries = high[:, None] * LOW + low[None, :]
    tl.store(out + entries, mass * scale, mask=entries < V_STAGES * V_POOL)
    tl.store(out + V_STAGES * V_POOL + private, private_mass * scale, mask=private < V_PRIVATE)


@triton.jit
def attend_vectors(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    lag_bias: tl.tensor,
    event_bias: tl.tensor,
    max_pages: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    EVENT_BIAS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Paged attention on a full fp16 cache. `COLUMNS` is the head size rounded up to a power of two."""
    query = tl.program_id(0).to(tl.int64)
    in_head = tl.arange(0, COLUMNS) < HEAD_SIZE
    columns = tl.program_id(1) * HEAD_SIZE + tl.arange(0, COLUMNS)
    vector = tl.load(queries + query * HEADS * HEAD_SIZE + columns, mask=in_head, other=0.0)
    start, length = tl.load(starts + query), tl.load(lengths + query)

    summed = tl.zeros([COLUMNS], tl.float32)
    peak, total = tl.full([], float("-inf"), tl.float32), tl.full([], 0.0, tl.float32)
    first = 0
    while first < length:
        t = first + tl.arange(0, BLOCK)
        mask = t < length
        slot = _slots(pages + query * max_pages, start + t, mask, PAGE_SIZE)
        offsets, held = (
            slot[:, None] * (HEADS * HEAD_SIZE) + columns[None, :],
            mask[:, None] & in_head[None, :],
        )
        score = _bias(lag_bias, event_bias, WINDOW - length + t, mask, HEADS, WINDOW, EVENT_BIAS)
        score += tl.sum(tl.load(keys + offsets, mask=held, other=0.0).to(tl.float32) * vector[None, :], 1)
        weight, rescale, peak, total = _activate(score, mask, peak, total, SOFTMAX)
        block = tl.load(values + offsets, mask=held, other=0.0).to(tl.float32)
        summed = summed * rescale + tl.sum(block * weight[:, None], 0)
        first += BLOCK

    scale = 1.0 / tl.maximum(total, 1e-30) if SOFTMAX else 1.0 / WINDOW
    tl.store(out + query * HEADS * HEAD_SIZE + columns, summed * scale, mask=in_head)


@triton.jit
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
        entry = stage * POOL + _index(code, stage, mask, INDEX_BYTES)
        vectors += tl.load(rows + entry[:, None] * WIDTH + columns[None, :], mask=in_width, other=0.0)
    for value in tl.static_range(PRIVATE):
        basis = tl.load(rows + (STAGES * POOL + value) * WIDTH + columns[None, :], mask=in_width, other=0.0)
        vectors += _private(code + STAGES * INDEX_BYTES + value, mask)[:, None] * basis
    tl.store(out + n[:, None] * WIDTH + columns[None, :], vectors, mask=mask[:, None] & in_width)


@triton.jit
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
