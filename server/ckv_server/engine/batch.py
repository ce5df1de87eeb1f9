"""The events that one step encodes, as flat arrays."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels.cpu.users import FIELDS, REQUEST_TIME, add_events
from ckv_models.cache_layout import CacheLayout
from ckv_models.click_outcomes import Outcome
from ckv_models.config import ModelConfig
from ckv_server.engine.state import Order, UserState

_PAGES = attrgetter("pages")


@dataclass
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
    users: tuple[Sequence[UserState], Sequence[int]] = (), ()  # Their states, and their requests' times.


Forward = Callable[[ForwardBatch], Tensor]
"""Stores the batch's codes and times, and returns a row for each user, which the engine's search reads."""


class Gatherer:
    """Adds events to users' states, which must have room for them."""

    def __init__(self, config: ModelConfig, page_size: int, order: Order) -> None:
        layout = CacheLayout(config)
        unseen = int(Outcome.PASSED_OVER) if config.non_clicks else -1
        self._fixed = np.array(order or (), np.int64), layout.window, page_size, config.items, unseen
        self._timed = bool(layout.columns)

    def __call__(self, states: list[UserState], users: list[int], events: list[int]) -> ForwardBatch:
        """`users` and `events` are as `add_events` takes them."""
        pages = np.frombuffer(b"".join(map(_PAGES, states)), np.int32)
        fields = np.frombuffer(array("q", users), np.int64)
        rows, wide, narrow, table = add_events(
            fields, pages, np.frombuffer(array("q", events), np.int64), *self._fixed
        )
        times, asked = (narrow[2, :rows], narrow[3, : len(states)]) if self._timed else (None, None)
        spans = table, narrow[0, :rows], narrow[1, :rows]
        newest = wide[2, : len(states)]
        return ForwardBatch(
            wide[0, :rows],
            wide[1, :rows],
            *spans,
            newest,
            times,
            asked,
            (states, users[REQUEST_TIME::FIELDS]),
        )
