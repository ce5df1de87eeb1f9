"""A group of users' newest events, as batches for the model."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.clock import ticks
from ckv_models.sequence import KVTransform, SequenceModel
from ckv_offline.data.histories import Histories
from ckv_offline.data.lengths import group_by_length

_BATCH_EVENTS = 4096


@dataclass(frozen=True)
class Batch:
    """Each is [users, n], padded on the left."""

    items: Tensor
    numbers: Tensor  # What a model reads: the item, and the event's type.
    times: Tensor
    next_items: Tensor  # In a log of baskets, one of the next visit's.
    next_times: Tensor
    valid: Tensor
    predicts: Tensor  # Whether a prediction is made here. None is made in the middle of a visit.
    rows: Tensor  # Each event's number among the whole panel's.

    def outputs(self, model: SequenceModel, count: int, cache: KVTransform | None = None) -> Tensor:
        """The model's output after each of the last `count` positions."""
        count = min(count, self.items.shape[1])
        return model(self.numbers, self.times, self.next_times, valid=self.valid, outputs=count, cache=cache)


Panel = list[Batch]


def input_lengths(histories: Histories) -> NDArray[np.int64]:
    """Each user's events before the last visit that has something to predict."""
    last = histories.visit_starts[np.maximum(histories.visit_numbers(histories.ends) - 1, 0)]
    return np.where(histories.visit_counts > 0, last - histories.starts, 0)


def make_panel(histories: Histories, users: NDArray[np.int64], span: int) -> Panel:
    """The last `span` of each user's `input_lengths`, of which every user needs one."""
    lengths = input_lengths(histories)[users]
    ends, lengths = histories.starts[users] + lengths, np.minimum(lengths, span)
    wanted = np.arange(len(histories.items)) if histories.wanted is None else np.flatnonzero(histories.wanted)
    panel, before, rng = [], 0, np.random.default_rng(0)
    for group in group_by_length(lengths, _BATCH_EVENTS):
        offsets = np.arange(-lengths[group].max(), 0)
        positions = ends[group, None] + np.maximum(offsets, -lengths[group, None])
        visits = histories.visit_numbers(positions + 1)
        begins, stops = histories.visit_starts[visits], histories.visit_starts[visits + 1]
        targets = wanted[rng.integers(np.searchsorted(wanted, begins), np.searchsorted(wanted, stops))]
        valid = offsets >= -lengths[group, None]
        columns = (
            histories.items[positions].astype(np.int64),
            histories.numbers[positions].astype(np.int64),
            ticks(histories.times[positions]),
            histories.items[targets].astype(np.int64),
            ticks(histories.times[targets]),
            valid,
            valid & (begins == positions + 1),
            before + np.maximum(valid.cumsum() - 1, 0).reshape(valid.shape),
        )
        panel.append(Batch(*map(torch.from_numpy, columns)))
        before += int(valid.sum())
    return panel
