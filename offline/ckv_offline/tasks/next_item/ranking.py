"""Where the true next item ranks among all items, under the filters that the server applies."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.clock import ticks
from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Cases, Histories
from ckv_offline.data.lengths import group_by_length

_BATCH_TOKENS = 8192
_BATCH_CASES = 256
_BATCH_SCORES = 1 << 24


@torch.no_grad()
def user_vectors(
    model: SequenceModel,
    histories: Histories,
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    request_times: NDArray[np.int64],
) -> Tensor:
    """The model's output after each non-empty span of events, over its whole receptive field."""
    device = model.device
    lengths = np.minimum(ends - starts, model.config.receptive_field)
    vectors = model.item_vectors.new_zeros(len(ends), model.config.width)
    for group in group_by_length(lengths, _BATCH_TOKENS):
        positions = ends[group, None] + np.arange(-lengths[group].max(), 0)
        valid = positions >= starts[group, None]
        positions = np.maximum(positions, starts[group, None])
        arrays = (
            histories.items[positions],
            ticks(histories.times[positions]),
            ticks(request_times[group, None]),
        )
        items, times, asked = (torch.from_numpy(array).to(device) for array in arrays)
        output = model(items, times, asked, valid=torch.from_numpy(valid).to(device), outputs=1)
        vectors[torch.from_numpy(group)] = output[:, 0]
    return vectors


@torch.no_grad()
def model_ranks(model: SequenceModel, cases: Cases, include_seen: bool, context: int | None = None) -> Tensor:
    """Ranks from 0. `context` hides all but that many of the newest events from the model."""
    histories = cases.histories
    starts = cases.starts if context is None else np.maximum(cases.starts, cases.targets - context)
    vectors = user_vectors(model, histories, starts, cases.targets, histories.times[cases.targets])
    scores = model.output_head.scores
    return torch.cat(
        [target_ranks(scores(vectors[part]), cases, part, include_seen) for part in case_parts(cases)]
    )


def popularity_ranks(popularity: Tensor, cases: Cases, include_seen: bool) -> Tensor:
    return torch.cat(
        [
            target_ranks(popularity.repeat(part.stop - part.start, 1), cases, part, include_seen)
            for part in case_parts(cases)
        ]
    )


def case_parts(cases: Cases) -> Iterator[slice]:
    size = max(1, min(_BATCH_CASES, _BATCH_SCORES // len(cases.histories.item_ids)))
    return (slice(first, min(first + size, len(cases))) for first in range(0, len(cases), size))


def target_ranks(scores: Tensor, cases: Cases, part: slice, include_seen: bool) -> Tensor:
    """Ties go to the lower item number. The filter sets `scores` to −inf in place, and those ranks to inf."""
    items = cases.histories.items
    if not include_seen:
        seen = [items[start:end] for start, end in zip(cases.starts[part], cases.targets[part], strict=True)]
        rows = np.repeat(np.arange(len(seen)), [len(row) for row in seen])
        scores[torch.from_numpy(rows), torch.from_numpy(np.concatenate(seen))] = -torch.inf
    targets = torch.from_numpy(items[cases.targets[part], None]).long().to(scores.device)
    own = scores.gather(1, targets)
    marks = torch.empty_like(scores)  # Summing floats is several times faster than summing booleans.
    ahead = torch.gt(scores, own, out=marks).sum(1)
    tied = torch.eq(scores, own, out=marks).sum(1) > 1
    earlier = torch.arange(scores.shape[1], device=scores.device) < targets[tied]
    ahead[tied] += (marks[tied] * earlier).sum(1)
    return torch.where(own[:, 0].isfinite(), ahead.double(), torch.inf).cpu()
