"""Padded batches of history pieces, grouped by length so that little is padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.clock import ticks
from ckv_offline.data.histories import Histories
from ckv_offline.data.lengths import group_by_length


@dataclass(frozen=True)
class TrainingBatch:
    """[batch, n] pieces, padded on the right. Each event's target is the event after it."""

    items: Tensor
    times: Tensor
    target_times: Tensor
    real: Tensor  # [batch, n] bool: not padding.
    targets: Tensor  # [real events]

    def rows(self, part: slice) -> "TrainingBatch":
        first, last = (int(self.real[:row].sum()) for row in (part.start, part.stop))
        return TrainingBatch(
            self.items[part],
            self.times[part],
            self.target_times[part],
            self.real[part],
            self.targets[first:last],
        )


class Epoch:
    """One pass over every (event, next event) pair, in pieces of at most `window` events.

    Long histories are cut at other places each epoch, so an event is seen with varying context.
    """

    def __init__(
        self, histories: Histories, window: int, tokens: int, rng: np.random.Generator, device: torch.device
    ) -> None:
        self._histories, self._device = histories, device
        pairs = np.maximum(histories.lengths - 1, 0)
        shift = np.where(pairs > window, rng.integers(window, size=len(pairs)), 0)
        pieces = -(-(pairs + shift) // window)
        user = np.repeat(np.arange(len(pairs)), pieces)
        cut = (np.arange(len(user)) - np.repeat(np.cumsum(pieces) - pieces, pieces)) * window - shift[user]
        first, last = np.maximum(cut, 0), np.minimum(cut + window, pairs[user])
        order = rng.permutation(len(user))
        self._starts, self._lengths = (histories.starts[user] + first)[order], (last - first)[order]
        groups = group_by_length(self._lengths, tokens)
        self._groups = [groups[index] for index in rng.permutation(len(groups))]

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[TrainingBatch]:
        for group in self._groups:
            yield pieces_at(self._histories, self._starts[group], self._lengths[group], self._device)


def pieces_at(
    histories: Histories, starts: NDArray[np.int64], lengths: NDArray[np.int64], device: torch.device
) -> TrainingBatch:
    steps = np.arange(lengths.max() + 1)
    positions = starts[:, None] + np.minimum(steps, lengths[:, None])
    items = torch.from_numpy(histories.items[positions]).long().to(device)
    times = torch.from_numpy(ticks(histories.times[positions])).to(device)
    real = torch.from_numpy(steps[:-1] < lengths[:, None]).to(device)
    return TrainingBatch(items[:, :-1], times[:, :-1], times[:, 1:], real, items[:, 1:][real])
