"""Batches in which all the impressions of a stretch of time are queries on one copy of its history."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.click_model import ClickModel
from ckv_models.click_outcomes import Outcome
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.lengths import group_by_length
from ckv_offline.tasks.click.context import context_rows

_PIECE_EVENTS = 128  # Impressions and events together, for each layer: a deeper history costs more to repeat.
_MOST_PIECE_EVENTS = 1024
_EVENTS_PER_IMPRESSION = 4  # Of history, for about the same work.


@dataclass(frozen=True)
class ClickBatch:
    """Each row is a piece, padded on the right."""

    history: Tensor  # [batch, n]
    candidates: Tensor  # [batch, m]
    known: Tensor  # [batch, m]: the events of `history` that precede each candidate.
    clicked: Tensor  # [batch, m]
    real: Tensor  # [batch, m]: not padding.
    places: Tensor  # [batch, m]: in the impressions.
    context: Tensor  # [batch, m, columns]
    weight: float  # Its impressions over the mean batch's, so that every impression counts the same.

    def rows(self, part: slice) -> "ClickBatch":
        return replace(self, **{name: x[part] for name, x in vars(self).items() if name != "weight"})


class Pieces:
    """One pass over impressions whose items the model knows.

    With `rng`, as for training, they are cut at other places each time, shuffled, thinned to about `most`,
    and have one window before them. Without, each has its whole receptive field, as when it is served.
    """

    def __init__(
        self,
        log: Impressions,
        model: ClickModel,
        size: int,
        rng: np.random.Generator | None = None,
        most: int | None = None,
    ) -> None:
        log, config = as_read_by(model, log), model.config
        self._log, self._device, self._context = log, model.device, context_rows(model, log)
        self._numbers = log.events.items.astype(np.int64)
        if config.non_clicks:
            self._numbers += config.items * log.outcomes.astype(np.int64)
        firsts = _piece_starts(
            log, config.layers * min(max(_PIECE_EVENTS, config.window // 2), _MOST_PIECE_EVENTS), rng
        )
        counts = np.diff(firsts, append=len(log))
        if rng:
            order = rng.permutation(len(firsts))
            order = order[np.cumsum(counts[order]) - counts[order] < (most or len(log))]
            firsts, counts = firsts[order], counts[order]
        context = config.window if rng else config.receptive_field
        self._firsts, self._counts = firsts, counts
        self._starts = log.ends[firsts] - np.minimum(log.history_lengths[firsts], context)
        self._lengths = log.ends[firsts + counts - 1] - self._starts
        self._groups = list(self._alike(size))
        if rng:
            self._groups = [self._groups[index] for index in rng.permutation(len(self._groups))]

    def _alike(self, size: int) -> Iterator[NDArray[np.intp]]:
        """Groups with little padding either way."""
        bands = np.ceil(2 * np.log2(self._counts))
        for band in np.unique(bands):
            members = np.flatnonzero(bands == band)
            work = self._counts[members].max() + self._lengths[members] // _EVENTS_PER_IMPRESSION
            yield from (members[group] for group in group_by_length(work, size))

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[ClickBatch]:
        log, mean = self._log, self._counts.sum() / max(1, len(self))
        numbers = self._numbers if len(self._numbers) else np.zeros(1, np.int64)
        for group in self._groups:
            counts, starts, lengths = (x[group, None] for x in (self._counts, self._starts, self._lengths))
            columns = np.arange(counts.max())
            places = self._firsts[group, None] + np.minimum(columns, counts - 1)
            positions = starts + np.minimum(np.arange(max(1, lengths.max())), lengths - 1)
            arrays = (
                numbers[positions],
                log.items[places].astype(np.int64),
                log.ends[places] - starts,
                log.clicked[places],
                columns < counts,
                places,
                self._context[places],
            )
            history, candidates, known, clicked, real, at, context = (
                torch.from_numpy(x).to(self._device) for x in arrays
            )
            yield ClickBatch(
                history, candidates, known, clicked, real, at, context, float(counts.sum() / mean)
            )


def as_read_by(model: ClickModel, log: Impressions) -> Impressions:
    """With the histories that a server would keep."""
    tracked = model.tracked.cpu().numpy()[log.events.items] if model.config.non_clicks else False
    return log.seeing((log.outcomes != Outcome.PASSED_OVER) | tracked)


def _piece_starts(log: Impressions, size: int, rng: np.random.Generator | None) -> NDArray[np.intp]:
    firsts = np.flatnonzero(np.diff(log.users, prepend=-1))
    counts = np.diff(firsts, append=len(log))
    progress = np.arange(len(log)) + log.ends
    progress -= np.repeat(progress[firsts], counts)
    if rng:
        long = progress[firsts + counts - 1] >= size
        progress += np.repeat(np.where(long, rng.integers(size, size=len(firsts)), 0), counts)
    return np.flatnonzero(np.diff(log.users, prepend=-1) | np.diff(progress // size, prepend=-1))
