"""Where the true next items rank among all items, under the filters that the server applies."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.clock import ticks
from ckv_models.heads.base import Trails
from ckv_models.progress import progress
from ckv_models.sequence import SequenceModel
from ckv_models.trail import trail
from ckv_offline.data.histories import Cases, Histories
from ckv_offline.data.lengths import group_by_length

_BATCH_TOKENS = 8192
_BATCH_CASES = 256
_BATCH_SCORES = 1 << 24
_MOST_OUTPUTS = 4096  # Of one pass over a history.

Positions = NDArray[np.int64]

Added = Callable[[Tensor, Tensor, Histories, Positions, Positions], Tensor]
"""Given scores, the users' vectors and their spans, the scores with those of a catalogue's new items."""


class Ranks(NamedTuple):
    served: Tensor  # Under the rule on seen items.
    unseen: Tensor  # Among the items that are new to the user.


@torch.no_grad()
def user_vectors(
    model: SequenceModel, histories: Histories, starts: Positions, ends: Positions, request_times: Positions
) -> Tensor:
    """The model's output after each span of events, over its whole receptive field.

    Each span has an item that the encoder knows. Spans that follow one another share a pass over the history.
    """
    histories, placed = histories.first_items(model.config.items)
    starts, ends = placed(starts), placed(ends)
    device, field = model.device, model.config.receptive_field
    vectors = model.item_vectors.new_zeros(len(ends), model.config.width)
    steps = np.diff(ends, prepend=0)
    joins = (np.diff(starts, prepend=-1) == 0) & (steps > 0) & (steps < field)
    begins = ~joins | (np.diff(ends // _MOST_OUTPUTS, prepend=-1) != 0)
    run, firsts = np.cumsum(begins) - 1, np.flatnonzero(begins)
    run_starts, run_ends = starts[firsts], ends[np.append(firsts, len(ends))[1:] - 1]
    lengths, back = run_ends - np.maximum(run_starts, ends[firsts] - field), run_ends[run] - ends
    for group in progress("encoding", list(group_by_length(lengths, _BATCH_TOKENS))):
        positions = run_ends[group, None] + np.arange(-lengths[group].max(), 0)
        valid = positions >= run_starts[group, None]
        positions = np.maximum(positions, run_starts[group, None])
        members = np.flatnonzero(np.isin(run, group))
        order = np.argsort(group)
        places = order[np.searchsorted(group, run[members], sorter=order)], -1 - back[members]
        asked = np.zeros((len(group), back[members].max() + 1), np.int64)
        asked[places] = request_times[members]
        arrays = histories.numbers[positions], ticks(histories.times[positions]), ticks(asked), valid
        items, times, when, real = (torch.from_numpy(array).to(device) for array in arrays)
        vectors[torch.from_numpy(members)] = model(items, times, when, valid=real, outputs=asked.shape[1])[
            places
        ]
    return vectors


def trails_of(model: SequenceModel, histories: Histories, starts: Positions, ends: Positions) -> Trails:
    """What the model's head reads of each span, if anything."""
    config = model.config
    if not config.history:
        return ()
    if not config.own_new_items:
        histories, placed = histories.first_items(config.items)
        starts, ends = placed(starts), placed(ends)
    spans = list(map(slice, np.maximum(starts, ends - config.history), ends))
    if not config.types:
        return [trail(histories.items[span], histories.times[span]) for span in spans]
    items, types, count = histories.items, histories.input_types, config.type_count
    return [trail(items[span] * count + types[span], histories.times[span]) for span in spans]


def has_known_events(
    model: SequenceModel, histories: Histories, starts: Positions, ends: Positions
) -> NDArray:
    """Without one, a user gets popular items."""
    _, placed = histories.first_items(model.config.items)
    return placed(ends) > placed(starts)


def widened(scores: Tensor, histories: Histories) -> Tensor:
    """With a column for each of the log's items, so that those without a score are never recommended."""
    lacking = len(histories.item_ids) - scores.shape[1]
    return F.pad(scores, (0, lacking), value=-torch.inf) if lacking > 0 else scores


@torch.no_grad()
def item_scores(
    model: SequenceModel,
    histories: Histories,
    starts: Positions,
    ends: Positions,
    request_times: Positions,
    added: Added | None = None,
) -> Tensor:
    """[spans, items]"""
    vectors = user_vectors(model, histories, starts, ends, request_times)
    return _scores(model, vectors, histories, starts, ends, added)


def _scores(
    model: SequenceModel,
    vectors: Tensor,
    log: Histories,
    starts: Positions,
    ends: Positions,
    added: Added | None,
) -> Tensor:
    scores = widened(model.output_head.scores(vectors, trails_of(model, log, starts, ends)), log)
    return added(scores, vectors, log, starts, ends) if added else scores


@torch.no_grad()
def ranks_by(
    model: SequenceModel,
    cases: Cases,
    include_seen: bool,
    context: int | None = None,
    added: Added | None = None,
) -> Ranks:
    """`context` hides from the model all that precedes so many of the events that it knows."""
    histories, asked = cases.histories, cases.firsts
    starts, ends = cases.starts[asked], cases.ends[asked]
    if context is not None:
        known = np.flatnonzero(histories.items < model.config.items)
        starts = np.maximum(starts, known[np.maximum(np.searchsorted(known, ends) - context, 0)])
    vectors = user_vectors(model, histories, starts, ends, histories.times[cases.targets[asked]])

    def scores(some: slice) -> Tensor:
        return _scores(model, vectors[some], histories, starts[some], ends[some], added)

    return ranks_of(scores, cases, include_seen)


def model_ranks(model: SequenceModel, cases: Cases, include_seen: bool) -> Tensor:
    return ranks_by(model, cases, include_seen).served


def popularity_ranks(popularity: Tensor, cases: Cases, include_seen: bool) -> Ranks:
    scores = widened(popularity[None], cases.histories)
    return ranks_of(lambda some: scores.repeat(some.stop - some.start, 1), cases, include_seen)


def ranks_of(scores_of: Callable[[slice], Tensor], cases: Cases, include_seen: bool) -> Ranks:
    """`scores_of` is given some of the cases, and the ranks are of each case's targets."""
    served, unseen = [], []
    for part in progress("ranking", list(case_parts(cases))):
        groups = cases.groups[part]
        scores = scores_of(slice(int(groups[0]), int(groups[-1]) + 1))
        scores = scores if len(scores) == len(groups) else scores[torch.from_numpy(groups - groups[0])]
        served += [target_ranks(scores, cases, part, True)] if include_seen else []
        unseen.append(target_ranks(scores, cases, part, False))
    return Ranks(torch.cat(served or unseen), torch.cat(unseen))


def case_parts(cases: Cases) -> Iterator[slice]:
    size = max(1, min(_BATCH_CASES, _BATCH_SCORES // len(cases.histories.item_ids)))
    return (slice(first, min(first + size, len(cases))) for first in range(0, len(cases), size))


def target_ranks(scores: Tensor, cases: Cases, part: slice, include_seen: bool) -> Tensor:
    """Ties go to the lower item number. The filter sets `scores` to −inf in place, and those ranks to inf."""
    items = cases.histories.items
    if not include_seen:
        seen = [items[start:end] for start, end in zip(cases.starts[part], cases.ends[part], strict=True)]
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
