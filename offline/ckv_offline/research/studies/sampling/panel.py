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
    times: Tensor
    next_items: Tensor
    next_times: Tensor
    valid: Tensor
    rows: Tensor  # Each event's number among the whole panel's.

    def outputs(self, model: SequenceModel, count: int, cache: KVTransform | None = None) -> Tensor:
        """The model's output after each of the last `count` positions."""
        count = min(count, self.items.shape[1])
        return model(self.items, self.times, self.next_times, valid=self.valid, outputs=count, cache=cache)


Panel = list[Batch]


def make_panel(histories: Histories, users: NDArray[np.int64], span: int) -> Panel:
    """Each user's last `span` events that have a next event. Every user needs two events."""
    ends = histories.ends[users] - 1
    lengths = np.minimum(ends - histories.starts[users], span)
    panel, before = [], 0
    for group in group_by_length(lengths, _BATCH_EVENTS):
        offsets = np.arange(-lengths[group].max(), 1)
        positions = ends[group, None] + np.maximum(offsets, -lengths[group, None])
        items = torch.from_numpy(histories.items[positions]).long()
        times = torch.from_numpy(ticks(histories.times[positions]))
        valid = torch.from_numpy(offsets[:-1] >= -lengths[group, None])
        rows = before + (valid.flatten().cumsum(0) - 1).clamp(min=0).view(valid.shape)
        panel.append(Batch(items[:, :-1], times[:, :-1], items[:, 1:], times[:, 1:], valid, rows))
        before += int(valid.sum())
    return panel
