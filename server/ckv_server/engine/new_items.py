"""Merging a catalogue's new items into rankings of the bundle's own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ckv_server.engine.filters import Filter, NewItems, Ranking, best_of, boosted, merged, within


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
    stop, values = new.first + len(scores), scores.float().cpu().numpy()
    items = np.arange(new.first, stop) if wanted.allowed is None else within(wanted.allowed, new.first, stop)
    values = boosted(items, values[items - new.first], wanted.boosts)
    depth = wanted.k + sum(len(within(banned, new.first, stop)) for banned in (wanted.seen, wanted.excluded))
    near = np.argpartition(-values, depth)[:depth] if depth < len(items) else slice(None)
    return merged(ranking, best_of(items[near], values[near], wanted._replace(boosts=())), wanted.k)
