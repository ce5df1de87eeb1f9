"""Which parts of a history raised an item's score above what the last event alone gives it."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.tasks.next_item.ranking import item_scores

_AT_ONCE = 32


def explain(
    bundle: Bundle, histories: Histories, user_id: str, item_id: str, parts: int, time: int
) -> dict[str, Any]:
    """Scores are the server's at `time`. Leaving a part out encodes the history again without its events."""
    if (item := bundle.output_index.get(item_id)) is None:
        raise InputError(f"the model does not know the item {item_id!r}")
    if user_id not in histories.user_ids:
        raise InputError(f"the log has no event that counts for the user {user_id!r}")
    known, user = histories.numbered_by(bundle), histories.user_ids.index(user_id)
    own, config = np.arange(known.starts[user], known.ends[user]), bundle.config
    if not len(encoded := own[known.items[own] < config.items]):
        raise InputError(f"the user {user_id!r} has no event that the model knows, and so gets popular items")

    read = own if config.own_new_items else encoded
    positions = np.union1d(
        encoded[-config.receptive_field :], read[len(read) - min(len(read), config.history or 0) :]
    )
    earlier = positions[
        positions < encoded[-1]
    ]  # Any later events are of unknown items, and stay with the last.
    edges = part_edges(len(earlier), parts)
    scores = _coalition_scores(bundle, known, positions, edges, item, time)
    newest_first = [known.item_ids[number] for number in known.items[earlier[::-1]]]
    contributions = [
        {"contribution": value, "events_back": [near + 1, far], "item_ids": newest_first[near:far]}
        for value, (near, far) in zip(shapley_values(scores), pairwise(edges), strict=True)
    ]
    return {
        "user_id": user_id,
        "item_id": item_id,
        "model_version": bundle.version,
        "score": float(scores[-1]),
        "last_item_id": bundle.item_ids[known.items[encoded[-1]]],
        "last_item_score": float(scores[0]),
        "difference": float(scores[-1] - scores[0]),
        "contributions": sorted(contributions, key=lambda part: part["contribution"], reverse=True),
        "events_too_old": len(read) - len(positions),
        "filtered_as_seen": not bundle.rules.include_seen and item in known.items[own],
    }


def part_edges(events: int, parts: int) -> list[int]:
    """Counts back from the newest event. Parts grow geometrically with age, and none is empty."""
    edges = [0]
    for left in range(min(parts, events), 0, -1):
        growth = ((events + 1) / (edges[-1] + 1)) ** (1 / left)
        edges.append(max(edges[-1] + 1, round((edges[-1] + 1) * growth) - 1))
    return edges


def shapley_values(payoffs: NDArray[np.float64]) -> list[float]:
    """Exact. `payoffs[c]` is that of the coalition of the players whose bits are set in `c`."""
    players, coalitions = len(payoffs).bit_length() - 1, np.arange(len(payoffs))
    weights = np.array([1 / (players * math.comb(players - 1, size)) for size in range(players)])
    values = []
    for player in range(players):
        others = coalitions[coalitions >> player & 1 == 0]
        gains = payoffs[others | 1 << player] - payoffs[others]
        values.append(float(weights[np.bitwise_count(others)] @ gains))
    return values


def _coalition_scores(
    bundle: Bundle, known: Histories, positions: NDArray[np.int64], edges: list[int], item: int, time: int
) -> NDArray[np.float64]:
    parts = len(edges) - 1
    part_of = np.repeat(np.arange(parts), np.diff(edges))[::-1]
    coalitions = np.arange(1 << parts)[:, None]
    kept = np.column_stack(
        (coalitions >> part_of & 1 == 1, np.ones((len(coalitions), len(positions) - len(part_of)), bool))
    )
    chosen, ends = positions[kept.nonzero()[1]], np.cumsum(kept.sum(1))
    starts, asked = ends - kept.sum(1), np.full(len(ends), time)
    times = np.minimum(known.times[chosen], time)
    types = None if known.types is None else known.types[chosen]
    variants = replace(known, items=known.items[chosen], times=times, types=types, starts=starts, ends=ends)
    groups = [slice(first, first + _AT_ONCE) for first in range(0, len(ends), _AT_ONCE)]
    scores = [
        item_scores(bundle.model, variants, starts[g], ends[g], asked[g])[:, item].clone() for g in groups
    ]
    return torch.cat(scores).double().cpu().numpy()
