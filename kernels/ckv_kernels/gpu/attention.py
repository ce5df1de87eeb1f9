"""The Triton kernels for attention. The notes in `codes` hold here too.

Loops with a run-time bound use `while`, which Triton 3.6's interpreter needs.
"""

import triton
import triton.language as tl

from ckv_kernels.gpu.codes import load_index, load_private

_SPANS = ["pages", "starts", "lengths", "max_pages", "event_bias"]
_LOWEST = tl.constexpr(-1e30)
_UNIT = tl.constexpr(2.0**14)  # The largest weight, in fp16. It keeps small ones clear of the denormals.


@triton.jit
def _slots(pages: tl.tensor, position: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    page = tl.load(pages + position // PAGE_SIZE, mask=mask, other=0).to(tl.int64)
    return page * PAGE_SIZE + position % PAGE_SIZE


@triton.jit
def _bias(
    lag_bias: tl.tensor,
    event_bias: tl.tensor,
    column: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    EVENT_BIAS: tl.constexpr,
) -> tl.tensor:
    column = tl.minimum(column, WINDOW - 1)
    bias = tl.load(lag_bias + column * HEADS + head)
    if EVENT_BIAS:
        bias += tl.load(event_bias + tl.program_id(0).to(tl.int64) * WINDOW + column)
    return bias


@triton.jit
def _activate(score: tl.tensor, mask: tl.tensor, peak: tl.tensor, SOFTMAX: tl.constexpr) -> tuple:
    """A block's weights, the factor that corrects earlier blocks' sums, and the highest score so far.

    Weights are relative to that score, so none is above 1 in size. For SiLU it must start at 1.
    """
    score = tl.where(mask, score, _LOWEST)
    new_peak = tl.maximum(peak, tl.max(score, 0))
    if SOFTMAX:
        weight, rescale = tl.exp(score - new_peak), tl.exp(peak - new_peak)
    else:
        weight, rescale = score / new_peak / (1.0 + tl.exp(tl.minimum(-score, 80.0))), peak / new_peak
    return tl.where(mask, weight, 0.0), rescale, new_peak


@triton.jit
def _scale(total: tl.tensor, peak: tl.tensor, WINDOW: tl.constexpr, SOFTMAX: tl.constexpr) -> tl.tensor:
    """From sums of `_activate`'s weights to the result."""
    return 1.0 / tl.maximum(tl.sum(total, 0), 1e-30) if SOFTMAX else peak / WINDOW


@triton.jit
def _in_halves(weight: tl.tensor) -> tl.tensor:
    """Each weight as a word of two fp16 numbers, whose sum has 22 of its 24 bits."""
    rounded = weight.to(tl.float16)
    rest = (weight - rounded.to(tl.float32)).to(tl.float16).to(tl.uint16, bitcast=True)
    return rounded.to(tl.uint16, bitcast=True).to(tl.uint32) | rest.to(tl.uint32) << 16


@triton.jit
def _placed(words: tl.tensor, place: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[events, heads] words as [events, 2**BITS × heads × 2] fp16: zeros, but for each event's place.

    Doubling once for each bit keeps an event's row in one thread's registers, as a broadcast would not.
    """
    for bit in tl.static_range(BITS):
        later = (place >> bit & 1) != 0
        pair = tl.join(tl.where(later, 0, words), tl.where(later, words, 0))
        words = tl.reshape(tl.permute(pair, (0, 2, 1)), (words.shape[0], 2 * words.shape[1]))
    halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return tl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(tl.float16, bitcast=True)


@triton.jit
def _matcher(rows: tl.tensor) -> tl.tensor:
    """[rows, 16]. Times a number's 15 bits and a 1, it gives 1 minus the bits that differ from the row's."""
    place = tl.arange(0, 16)[None, :]
    bits = rows[:, None] >> place & 1
    return tl.where(place == 15, 1 - tl.sum(bits, 1)[:, None], 2 * bits - 1).to(tl.float16)


@triton.jit
def _one_hot(matcher: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """[rows, events]. The tensor cores do the comparing, and leave it where the next product reads it."""
    bits = ((numbers | 1 << 15)[None, :] & 1 << tl.arange(0, 16)[:, None]) != 0
    matches = tl.dot(matcher, bits.to(tl.float16), out_dtype=tl.float16)
    return tl.maximum(matches, tl.zeros_like(matches))


@triton.jit
def _rescaled(sums: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The columns of `sums` are those of `_placed`, and `factor` has a number for each head."""
    each = tl.broadcast_to(factor[None, :, None], (sums.shape[1] // 2 // factor.shape[0], factor.shape[0], 2))
    return sums * tl.reshape(each, (1, sums.shape[1]))


@triton.jit(do_not_specialize=["key_codes", "value_codes", *_SPANS])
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
    GROUP: tl.constexpr,
    HIGH: tl.constexpr,
    LOW_BITS: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    EVENT_BIAS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """From `tables` [heads, queries, key entries], fills `out` [heads, queries, value entries].

    The weighted histogram needs no atomics, so its sums are repeatable. Split each index into low bits and
    high ones. The histogram is then (one-hot of the high) · (the weights, placed by the low), a product
    for the tensor cores, in which all heads share the first factor.

    A program has one query, `GROUP` heads, and the entries of each stage that `HIGH` high parts cover.
    """
    query = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * GROUP + tl.arange(0, GROUP)[None, :]
    if HEADS % GROUP:  # Spare places repeat the last head.
        head = tl.minimum(head, HEADS - 1)
    row = head.to(tl.int64) * tl.num_programs(0) + query
    table = tables + row * (K_STAGES * K_POOL + K_PRIVATE)
    start, length = tl.load(starts + query), tl.load(lengths + query)
    matcher, private = _matcher(tl.program_id(2) * HIGH + tl.arange(0, HIGH)), tl.arange(0, 16)[:, None]

    masses = (tl.zeros([HIGH, 2 * GROUP << LOW_BITS], tl.float32),) * V_STAGES
    private_mass = tl.zeros([16, 2 * GROUP], tl.float32)
    peak = tl.full([GROUP], _LOWEST if SOFTMAX else 1.0, tl.float32)
    total = tl.zeros([BLOCK, GROUP], tl.float32)
    first = 0
    while first < length:
        t = first + tl.arange(0, BLOCK)
        mask = t < length
        slot = _slots(pages + query * max_pages, start + t, mask, PAGE_SIZE)
        score = _bias(lag_bias, event_bias, (WINDOW - length + t)[:, None], head, HEADS, WINDOW, EVENT_BIAS)
        code = key_codes + slot * (K_STAGES * K_INDEX_BYTES + K_PRIVATE)
        for stage in tl.static_range(K_STAGES):
            score += tl.load(table + stage * K_POOL + load_index(code, stage, mask, K_INDEX_BYTES)[:, None])
        for value in tl.static_range(K_PRIVATE):
            slope = tl.load(table + K_STAGES * K_POOL + value)
            score += slope * load_private(code + K_STAGES * K_INDEX_BYTES + value, mask)[:, None]

        weight, rescale, peak = _activate(score, mask[:, None], peak, SOFTMAX)
        total, words = total * rescale[None, :] + weight, _in_halves(weight * _UNIT)
        code = value_codes + slot * (V_STAGES * V_INDEX_BYTES + V_PRIVATE)
        added = masses[:0]
        for stage in tl.static_range(V_STAGES):
            index = load_index(code, stage, mask, V_INDEX_BYTES)
            one_hot, placed = _one_hot(matcher, index >> LOW_BITS), _placed(words, index[:, None], LOW_BITS)
            added += (tl.dot(one_hot, placed, _rescaled(masses[stage], rescale)),)
        masses = added
        if V_PRIVATE:
            held = (private < V_PRIVATE) & mask[None, :]
            amounts = load_private(code[None, :] + V_STAGES * V_INDEX_BYTES + private, held).to(tl.float16)
            private_mass = tl.dot(amounts, _placed(words, 0, 0), _rescaled(private_mass, rescale))
        first += BLOCK

    scale = _scale(total, peak, WINDOW, SOFTMAX)[None, :] / _UNIT
    out += row * (V_STAGES * V_POOL + V_PRIVATE)
    entries = tl.program_id(2) * (HIGH << LOW_BITS) + tl.arange(0, HIGH << LOW_BITS)[:, None]
    for stage in tl.static_range(V_STAGES):
        mass = tl.sum(tl.reshape(masses[stage], (HIGH << LOW_BITS, GROUP, 2)), 2)
        tl.store(out + stage * V_POOL + entries, mass * scale, mask=entries < V_POOL)
    if V_PRIVATE:
        mass = tl.sum(tl.reshape(private_mass, (16, GROUP, 2)), 2)
        held = private + 16 * tl.program_id(2) < V_PRIVATE  # Only the first program stores them.
        tl.store(out + V_STAGES * V_POOL + private, mass * scale, mask=held)


@triton.jit(do_not_specialize=_SPANS)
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
    peak, total = tl.full([], _LOWEST if SOFTMAX else 1.0, tl.float32), tl.zeros([BLOCK], tl.float32)
    first = 0
    while first < length:
        t = first + tl.arange(0, BLOCK)
        mask = t < length
        slot = _slots(pages + query * max_pages, start + t, mask, PAGE_SIZE)
        offsets, held = (
            slot[:, None] * (HEADS * HEAD_SIZE) + columns[None, :],
            mask[:, None] & in_head[None, :],
        )
        score = _bias(lag_bias, event_bias, WINDOW - length + t, tl.program_id(1), HEADS, WINDOW, EVENT_BIAS)
        score += tl.sum(tl.load(keys + offsets, mask=held, other=0.0).to(tl.float32) * vector[None, :], 1)
        weight, rescale, peak = _activate(score, mask, peak, SOFTMAX)
        total = total * rescale + weight
        block = tl.load(values + offsets, mask=held, other=0.0).to(tl.float32)
        summed = summed * rescale + tl.sum(block * weight[:, None], 0)
        first += BLOCK

    scale = _scale(total, peak, WINDOW, SOFTMAX)
    tl.store(out + query * HEADS * HEAD_SIZE + columns, summed * scale, mask=in_head)
