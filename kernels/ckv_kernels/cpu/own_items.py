"""What a user's past says about each distinct item in it: counts, recency, and what the item followed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckv_kernels.cpu.simd import at, cached, leaf

FEATURES = {
    # Of the item. Each has the value below which it hardly matters, and a logarithm would be noise.
    "count": 0.5,
    "count, by 10 events": 0.01,  # Each "by" is a half-life.
    "count, by 50 events": 0.01,
    "count, by 400 events": 0.01,
    "count, by 2 visits": 0.01,
    "count, by 10 visits": 0.01,
    "count, by a day": 0.01,
    "count, by a month": 0.01,
    "events since its last": 1.0,
    "visits since its last": 1.0,
    "seconds since its last": 60.0,
    "seconds since its first": 60.0,
    "followed the newest visit": 0.03,
    "followed it, by 400 events": 0.01,
    "followed the newest two": 0.03,
    "came second after either": 0.03,
    "preceded the newest visit": 0.03,
    "soon after the last few": 0.03,
    "soon before the last few": 0.03,
    "near the last few dozen": 0.1,
    "followed it, by one such time": 0.01,
    "followed it, by 50 events": 0.01,
    "matching run before it": 0.3,
    # Of the user, and so the same in every row.
    "events": 1.0,
    "visits": 1.0,
    "distinct items": 1.0,
    "earlier visits like the newest": 0.03,
    "earlier pairs like the newest two": 0.03,
    "repeats of late": 0.1,
    "seconds before the newest visit": 10.0,
    "size of the newest visit": 1.0,
}
"""A bundle's weights depend on these, their order and their floors."""

TYPE_FLOORS = (0.3, 0.01, 0.3, 0.3, 0.05)
"""For each event type: the item's count, that by 3 events, whether the item's last event had the type, and
whether the user's did, and the type's share of the user's last 20 or so."""

_COUNT, _OF_ITEM = len(FEATURES), 23
_kernel = cached(nogil=True, error_model="numpy")
_TINY = 1e-20  # Keeps what decays clear of denormals, which are slow.
_FEW, _DOZENS, _LONGEST_RUN = 6, 40, 12


@_kernel
def _slots(items: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Numbers the distinct items in order of appearance. Returns them, and each event's number."""
    mask = 1
    while mask < 2 * len(items):
        mask = 2 * mask + 1
    table, distinct, slots, count = np.full(mask + 1, -1), np.empty_like(items), np.empty_like(items), 0
    for event, item in enumerate(items):
        place = (item * 0x9E3779B1 >> 15) & mask
        while table[place] >= 0 and distinct[table[place]] != item:
            place = (place + 1) & mask
        if table[place] < 0:
            table[place], distinct[count] = count, item
            count += 1
        slots[event] = table[place]
    return distinct[:count], slots


@_kernel
def _likeness(slots: NDArray[np.int64], visit: NDArray[np.int64], distinct: int) -> NDArray[np.float64]:
    """How much each visit has of: the newest, the one before it, the last few, and the last few dozen.

    Visit v is row v + 2, between rows of zeros. No visit is compared with a stretch that it belongs to.
    """
    newest = visit[-1]
    marks, sizes = np.zeros((distinct, 4)), np.bincount(visit)
    for event in range(len(slots) - 1, -1, -1):
        lag = newest - visit[event]
        if lag >= _DOZENS:
            break
        mark = marks[slots[event]]
        if lag < 2:
            mark[lag] = sizes[visit[event]] ** -0.5
        mark[2] = max(mark[2], 0.7**lag * (lag < _FEW))
        mark[3] = max(mark[3], 0.95**lag)
    like = np.zeros((newest + 4, 4))
    for event in range(len(slots)):
        slot = slots[event]
        if marks[slot, 3]:
            lag, size, row = newest - visit[event], sizes[visit[event]], like[visit[event] + 2]
            row[0] += marks[slot, 0] / np.sqrt(size) * (lag > 0)
            row[1] += marks[slot, 1] / np.sqrt(size) * (lag > 1)
            row[2] += marks[slot, 2] / size * (lag >= _FEW)
            row[3] += marks[slot, 3] / size * (lag >= _DOZENS)
    return like


@leaf
def _describe(found: Any, slots: Any, visit: Any, like: Any, near: Any, clock: Any, in_visits: bool) -> float:
    """Fills in the items' own features, and returns the seconds before the newest visit."""
    (gaps, gap_seconds, day_factors, month_factors), events, visits = clock, len(slots), visit[-1] + 1
    by_10 = by_50 = by_400 = by_2_visits = by_10_visits = by_day = by_month = 1.0
    seconds = last_gap = 0.0
    by_match = 1.0
    for place in range(events - 1, -1, -1):
        event, after = np.uint64(place), np.uint64(place + 1)
        if place < events - 1 and visit[event] != visit[after]:
            gap = gap_seconds[gaps[event]]
            last_gap = gap if visit[event] == visits - 2 else last_gap
            seconds += gap
            by_match = max(by_match * (1 - 0.5 * at(like, 4 * (visit[event] + 2))), 1e-9)
            by_2_visits, by_10_visits = max(by_2_visits * 0.707, 1e-9), max(by_10_visits * 0.933, 1e-9)
            by_day = max(by_day * day_factors[gaps[event]], 1e-9)
            by_month = max(by_month * month_factors[gaps[event]], 1e-9)
        own, row = found[np.uint64(slots[event])], visit[event] + 2
        if not own[0]:
            own[8], own[9], own[10] = events - 1 - place, visits - 1 - visit[event], seconds
        own[0] += 1
        own[1] += by_10
        own[2] += by_50
        own[3] += by_400
        own[4] += by_2_visits
        own[5] += by_10_visits
        own[6] += by_day
        own[7] += by_month
        own[11] = seconds
        follows = at(like, 4 * (row - 1))
        own[12] += follows
        own[13] += follows * by_400
        own[14] += follows * at(like, 4 * (row - 2) + 1)
        own[15] += at(like, 4 * (row - 2)) + at(like, 4 * (row - 2) + 1)
        own[16] += at(like, 4 * (row + 1))
        own[17] += at(near, 4 * row)
        own[18] += at(near, 4 * row + 1)
        own[19] += at(near, 4 * row + 2) + at(near, 4 * row + 3)
        own[20] += follows * by_match
        own[21] += follows * by_50
        if follows and not in_visits:
            run = 1
            while run < min(place, _LONGEST_RUN) and slots[place - 1 - run] == slots[events - 1 - run]:
                run += 1
            own[22] = max(own[22], run)
        by_10, by_50, by_400 = max(by_10 * 0.933, 1e-9), max(by_50 * 0.986, 1e-9), max(by_400 * 0.9983, 1e-9)
    return last_gap


@_kernel
def own_items(
    items: NDArray[np.int64], gaps: NDArray[np.int64], gap_seconds: NDArray[np.float32], in_visits: bool
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The distinct items, and their `FEATURES`. `gaps` say which of `gap_seconds` follows each event."""
    events = len(items)
    distinct, slots = _slots(items)
    visit = np.zeros(events, np.int64)
    for event in range(1, events):
        visit[event] = visit[event - 1] + (not in_visits or gaps[event - 1] > 0)
    visits, like = visit[-1] + 1, _likeness(slots, visit, len(distinct))
    near = np.zeros((visits + 4, 4))  # After the last few, before them, and the same for the dozens.
    for row in range(2, visits + 2):
        back = visits + 3 - row
        near[row, 0] = like[row - 1, 2] + 0.7 * near[row - 1, 0] + _TINY
        near[back, 1] = like[back + 1, 2] + 0.7 * near[back + 1, 1] + _TINY
        near[row, 2] = like[row - 1, 3] + 0.9 * near[row - 1, 2] + _TINY
        near[back, 3] = like[back + 1, 3] + 0.9 * near[back + 1, 3] + _TINY

    found = np.zeros((len(distinct), _COUNT), np.float32)
    days = gap_seconds.astype(np.float64) / 86_400
    clock = gaps, gap_seconds, 0.5**days, 0.5 ** (days / 30)
    last_gap = _describe(found, slots, visit, like, near, clock, in_visits)

    repeats, known = 0.0, -1
    for slot in slots:
        repeats, known = 0.9 * repeats + (slot <= known) + _TINY, max(known, slot)
    alike = pairs = 0.0
    for row in range(1, len(like)):
        alike, pairs = alike + like[row, 0], pairs + like[row, 0] * like[row - 1, 1]
    newest = 1
    while newest < events and visit[events - 1 - newest] == visits - 1:
        newest += 1
    user = np.array([events, visits, len(distinct), alike, pairs, repeats, last_gap, newest])
    for row in range(len(found)):
        for i in range(len(user)):
            found[row, _OF_ITEM + i] = user[i]
    return distinct, found


@_kernel
def own_types(items: NDArray[np.int64], types: NDArray[np.int64], count: int) -> NDArray[np.float32]:
    """What `TYPE_FLOORS` describes, for the items that `own_items` returns."""
    distinct, slots = _slots(items)
    found = np.zeros((len(distinct), count, len(TYPE_FLOORS)), np.float32)
    met = np.zeros(len(distinct), np.bool_)
    shares, by_3, by_20 = np.zeros(count, np.float32), 1.0, 1.0
    for event in range(len(items) - 1, -1, -1):
        own = found[slots[event], types[event]]
        own[0] += 1
        own[1] += by_3
        own[2] += not met[slots[event]]
        met[slots[event]] = True
        shares[types[event]] += by_20
        by_3, by_20 = max(by_3 * 0.794, 1e-9), max(by_20 * 0.966, 1e-9)
    found[:, types[-1], 3] = 1
    found[:, :, 4] = shares / shares.sum()
    return found.reshape(len(distinct), -1)
