"""Padded batches of history pieces, grouped by length so that little is padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.clock import ticks
from ckv_offline.data.histories import Histories
from ckv_offline.data.lengths import counting_up, group_by_length

_SIDES: tuple[Literal["left"], Literal["right"]] = ("left", "right")


@dataclass(frozen=True)
class TrainingBatch:
    """[batch, n] pieces, padded on the right. The last event of each visit predicts the next visit's."""

    items: Tensor  # Events' numbers.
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


class Pieces:
    """Every prediction in a log, by the event that it is made from: the last one before the target's visit.

    Only the first `inputs` items are read. Later ones are predicted, and no more.
    """

    def __init__(self, histories: Histories, device: torch.device, inputs: int | None = None) -> None:
        self.log, placed = histories.first_items(inputs or len(histories.item_ids))
        self._device, starts = device, self.log.starts
        targets, users = histories.positions(), np.repeat(np.arange(len(starts)), histories.lengths)
        if histories.wanted is not None:
            targets, users = targets[histories.wanted[targets]], users[histories.wanted[targets]]
        sources = placed(histories.visit_start(targets)) - 1
        has_past = sources >= starts[users]
        targets, users, sources = targets[has_past], users[has_past], sources[has_past]
        self.lengths = np.zeros_like(starts)  # Of each history, up to its last source.
        np.maximum.at(self.lengths, users, sources + 1 - starts[users])
        order = np.argsort(sources, kind="stable")
        self._sources, self._targets = sources[order], histories.items[targets[order]]
        self._asked = np.append(self.log.times[1:], self.log.times[-1:])
        self._asked[sources[::-1]] = histories.times[targets[::-1]]

    def at(self, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> TrainingBatch:
        steps, log = np.arange(lengths.max()), self.log
        positions = np.minimum(starts[:, None] + np.minimum(steps, lengths[:, None]), len(log.items) - 1)
        real = steps < lengths[:, None]
        first, stop = (np.searchsorted(self._sources, positions[real], side) for side in _SIDES)
        targets = self._targets[np.repeat(first, stop - first) + counting_up(stop - first)]
        arrays = (
            log.numbers[positions].astype(np.int64),
            ticks(log.times[positions]),
            ticks(np.where(real, self._asked[positions], log.times[positions])),
            real,
            targets.astype(np.int64),
            np.repeat(np.flatnonzero(real), stop - first),
        )
        return TrainingBatch(*(torch.from_numpy(array).to(self._device) for array in arrays))

    def predictions(self, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self._sources, starts + lengths) - np.searchsorted(self._sources, starts)


class Epoch:
    """One pass over every prediction, in pieces of at most `window` events.

    Long histories are cut at other places each epoch, so an event is seen with varying context.
    """

    def __init__(
        self,
        histories: Histories,
        window: int,
        tokens: int,
        rng: np.random.Generator,
        device: torch.device,
        inputs: int | None = None,
    ) -> None:
        self._pieces = Pieces(histories, device, inputs)
        pairs = self._pieces.lengths
        shift = np.where(pairs > window, rng.integers(window, size=len(pairs)), 0)
        pieces = -(-(pairs + shift) // window)
        user = np.repeat(np.arange(len(pairs)), pieces)
        cut = counting_up(pieces) * window - shift[user]
        first, last = np.maximum(cut, 0), np.minimum(cut + window, pairs[user])
        order = rng.permutation(len(user))
        self._starts, self._lengths = (self._pieces.log.starts[user] + first)[order], (last - first)[order]
        if histories.wanted is not None:
            useful = self._pieces.predictions(self._starts, self._lengths) > 0
            self._starts, self._lengths = self._starts[useful], self._lengths[useful]
        groups = group_by_length(self._lengths, tokens)
        self._groups = [groups[index] for index in rng.permutation(len(groups))]

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[TrainingBatch]:
        for group in self._groups:
            yield self._pieces.at(self._starts[group], self._lengths[group])
