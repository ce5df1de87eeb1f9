"""Merging a catalogue's new items into rankings of the bundle's own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ckv_server.engine.retrieval import Filter, NewItems, Ranking, best_of, merged, within


@torch.inference_mode()
def with_new_items(rankings: list[Ranking], users: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
    """The catalogue may change between two filters, so each has its own new items."""
    for new in {id(wanted.new): wanted.new for wanted in filters if wanted.new}.values():
        rows = [row for row, wanted in enumerate(filters) if wanted.new is new]
        scores = new.model.scores(users[rows], [filters[row].recent for row in rows], new.candidates)
        for row, own in zip(rows, scores, strict=True):
            rankings[row] = with_scores(rankings[row], new, own, filters[row])
    return rankings


def with_scores(ranking: Ranking, new: NewItems, scores: Tensor, wanted: Filter) -> Ranking:
    stop = new.first + len(scores)
    items = torch.arange(new.first, stop)
    if wanted.allowed is not None:
        items = torch.from_numpy(within(wanted.allowed, new.first, stop).astype(np.int64))
        scores = scores[items - new.first]
    seen, excluded = (within(banned, new.first, stop) for banned in (wanted.seen, wanted.excluded))
    return merged(ranking, best_of(scores, items, wanted._replace(seen=seen, excluded=excluded)), wanted.k)
