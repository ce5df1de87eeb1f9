"""The events that one step encodes, as flat arrays."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.cache_layout import CacheLayout
from ckv_models.clock import ticks
from ckv_server.engine.state import UserState


@dataclass(frozen=True)
class ForwardBatch:
    """Each event has its own span, so a user's several events need no loop and no mask."""

    items: NDArray[np.int64]
    slots: NDArray[np.int64]  # Where each event's codes go.
    pages: NDArray[np.int32]  # With `start` and `length`, the fields of `Spans`.
    start: NDArray[np.int32]
    length: NDArray[np.int32]
    newest: NDArray[np.int64]  # For each user, the row of their last event, which is the query.
    times: NDArray[np.int32] | None  # Ticks, if the cache has any column.
    request_times: NDArray[np.int32] | None  # For each user.
    users: Sequence[tuple[UserState, int, int]] = ()  # As `gather_batch` was given them.


Forward = Callable[[ForwardBatch], Tensor]
"""Stores the batch's codes and times, and returns a row for each user, which the engine's search reads."""


def gather_batch(
    users: Sequence[tuple[UserState, int, int]], layout: CacheLayout, page_size: int
) -> ForwardBatch:
    """Takes each user's state, how many of their newest events to encode, and their request's time."""
    window = layout.window
    width = max(len(state.pages) for state, _, _ in users)
    padding = array("i", bytes(4 * width))
    pages, start, length = array("i"), array("i"), array("i")
    items, slots, newest, times, asked = array("q"), array("q"), array("q"), array("q"), array("q")
    for state, count, request_time in users:
        row = state.pages + padding[len(state.pages) :]
        for back in range(count, 0, -1):
            position = state.held - back
            items.append(state.recent_items[-back])
            slots.append(row[position // page_size] * page_size + position % page_size)
            pages += row
            start.append(max(0, position + 1 - window))
            length.append(min(window, position + 1))
        newest.append(len(items) - 1)
        times += state.recent_times[-count:]
        asked.append(max(request_time, times[-1]))
    return ForwardBatch(
        np.frombuffer(items, np.int64),
        np.frombuffer(slots, np.int64),
        np.frombuffer(pages, np.int32).reshape(-1, width),
        np.frombuffer(start, np.int32),
        np.frombuffer(length, np.int32),
        np.frombuffer(newest, np.int64),
        ticks(times) if layout.columns else None,
        ticks(asked) if layout.columns else None,
        users,
    )
