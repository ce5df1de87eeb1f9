"""Padded batches of history pieces, grouped by length so that little is padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.clock import ticks
from ckv_offline.data.histories import Histories
from ckv_offline.data.lengths import counting_up, group_by_length


@dataclass(frozen=True)
class TrainingBatch:
    """[batch, n] pieces, padded on the right. The last event of each visit predicts the next visit's."""

    items: Tensor
    times: Tensor
    target_times: Tensor
    real: Tensor  # [batch, n] bool: not padding.
    targets: Tensor  # [predictions]
    sources: Tensor  # [predictions]: the event that each is made from, among all batch × n.

    def rows(self, part: slice) -> "TrainingBatch":
        first, last = part.start * self.items.shape[1], part.stop * self.items.shape[1]
        own = (self.sources >= first) & (self.sources < last)
        items, times, asked, real = (x[part] for x in (self.items, self.times, self.target_times, self.real))
        return TrainingBatch(items, times, asked, real, self.targets[own], self.sources[own] - first)


class Epoch:
    """One pass over every (visit, next visit) pair, in pieces of at most `window` events.

    Long histories are cut at other places each epoch, so an event is seen with varying context.
    """

    def __init__(
        self, histories: Histories, window: int, tokens: int, rng: np.random.Generator, device: torch.device
    ) -> None:
        self._histories, self._device = histories, device
        last_visits = histories.visit_starts[np.maximum(histories.visit_numbers(histories.ends) - 1, 0)]
        pairs = np.maximum(last_visits - histories.starts, 0)
        shift = np.where(pairs > window, rng.integers(window, size=len(pairs)), 0)
        pieces = -(-(pairs + shift) // window)
        user = np.repeat(np.arange(len(pairs)), pieces)
        cut = counting_up(pieces) * window - shift[user]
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
    real = steps[:-1] < lengths[:, None]
    sources, following = np.flatnonzero(real), positions[:, 1:][real]
    if histories.visits:
        visits = histories.visit_numbers(following)
        begins = histories.visit_starts[visits]
        sizes = np.where(
            begins == following, histories.visit_starts.take(visits + 1, mode="clip") - begins, 0
        )
        sources, following = np.repeat(sources, sizes), np.repeat(following, sizes) + counting_up(sizes)
    arrays = real, histories.items[following].astype(np.int64), sources
    held, targets, origins = (torch.from_numpy(array).to(device) for array in arrays)
    return TrainingBatch(items[:, :-1], times[:, :-1], times[:, 1:], held, targets, origins)
