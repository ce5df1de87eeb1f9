"""A step's bookkeeping: it places each user's new events, and lays out those to encode.

A user is one array of int32, which is given by its address: a few counts, the newest events, and seen items.
"""

from typing import Any

import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from ckv_kernels.cpu.simd import brief, leaf

RECENT = 17  # Events whose times and numbers are kept.
HELD, RECENTS, SEEN_COUNT, SEEN_ROOM, TIMES = range(5)
NUMBERS = TIMES + 2 * RECENT
SEEN = NUMBERS + RECENT

ADDRESS, PAGES, EVENTS, REQUEST_TIME, FIELDS = range(5)
"""What `users` has for each: `PAGES` and `EVENTS` are how many of the flat arrays' entries are theirs."""


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


@leaf
def _see(words: Any, seen: Any, item: int) -> None:
    count = left = np.int64(words[SEEN_COUNT])
    place = np.int64(0)
    while left:
        half = left // 2
        place, left = (place + half + 1, left - half - 1) if seen[place + half] < item else (place, half)
    if place < count and seen[place] == item:
        return
    if count == len(seen):
        raise MemoryError("a user has no room for another seen item")
    for n in range(count - place):
        seen[np.uint64(count - n)] = seen[np.uint64(count - n - 1)]
    seen[place], words[SEEN_COUNT] = item, count + 1


@leaf
def _tick(microseconds: int) -> int:
    return min(max(microseconds // 1_000_000, 0), 2**32 - 1) - 2**31


@brief
def add_events(
    users: Any, pages: Any, events: Any, order: Any, window: int, page_size: int, items: int, unseen: int
) -> Any:
    """`events` are pairs of a time and a number, in the order of their arrival. `order` has each number's
    place among events at one time, or is empty. Those whose number ÷ `items` is `unseen` are not seen.

    Every event from the earliest new one on is encoded, and at least the newest, which is the query. Returns
    how many those are, [numbers, slots, each user's newest], [starts, lengths, ticks, requests' ticks], and
    their pages.
    """
    count, width = len(users) // FIELDS, 0
    most = len(events) // 2 + RECENT * count
    wide, narrow = np.empty((3, most), np.int64), np.empty((4, most), np.int32)
    times, numbers = np.empty(RECENT + len(events), np.int64), np.empty(RECENT + len(events), np.int64)
    rows = event = page = 0
    for user in range(count):
        fields = users[user * FIELDS :]
        words = carray(_pointer(fields[ADDRESS]), SEEN, np.int32)
        kept_times = carray(_pointer(fields[ADDRESS] + 4 * TIMES), RECENT, np.int64)
        seen = carray(_pointer(fields[ADDRESS] + 4 * SEEN), words[SEEN_ROOM], np.int32)
        known = int(words[RECENTS])
        for n in range(known):
            times[n], numbers[n] = kept_times[n], words[NUMBERS + n]
        first = known - (fields[EVENTS] == 0)
        for _ in range(fields[EVENTS]):
            time, number, place = events[event], events[event + 1], known
            if number < 0 or 0 < len(order) <= number:
                raise IndexError("no such item")
            while place and (
                times[place - 1] > time
                or (len(order) and times[place - 1] == time and order[numbers[place - 1]] > order[number])
            ):
                times[place], numbers[place], place = times[place - 1], numbers[place - 1], place - 1
            times[place], numbers[place] = time, number
            first, known, event = min(first, place), known + 1, event + 2
            if number // items != unseen:
                _see(words, seen, number % items)
        words[HELD] += fields[EVENTS]
        if words[HELD] > fields[PAGES] * page_size:
            raise MemoryError("a user has too few pages")
        for n in range(first, known):
            position = words[HELD] - known + n
            wide[0, rows] = numbers[n]
            wide[1, rows] = np.int64(pages[page + position // page_size]) * page_size + position % page_size
            narrow[0, rows], narrow[1, rows] = max(0, position + 1 - window), min(window, position + 1)
            narrow[2, rows], rows = _tick(times[n]), rows + 1
        wide[2, user], narrow[3, user] = rows - 1, _tick(max(fields[REQUEST_TIME], times[known - 1]))
        kept = words[RECENTS] = min(known, RECENT)
        for n in range(kept):
            kept_times[n], words[NUMBERS + n] = times[known - kept + n], numbers[known - kept + n]
        page, width = page + fields[PAGES], max(width, fields[PAGES])

    table, row, page = np.zeros((rows, width), np.int32), 0, 0
    for user in range(count):
        own = users[user * FIELDS + PAGES]
        while row <= wide[2, user]:
            for n in range(own):
                table[row, n] = pages[page + n]
            row += 1
        page += own
    return rows, wide, narrow, table
