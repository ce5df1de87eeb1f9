"""Which parts of a history raised an item's score above what the last event alone gives it.

ILIV-SHAP attributes what a signal adds to a decision already made. Here the last item is the decision, and
the payoff is the model's score and not a calibrated one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_models.rules import plain_type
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
    scores, whole = _coalition_scores(bundle, known, positions, edges, item, time)
    eligible = np.isfinite(whole)
    eligible[known.items[own]] &= bundle.rules.include_seen
    eligible[item] = True
    popularity = bundle.fallback.double().numpy()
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
        "rank": _rank(np.where(eligible, whole, -np.inf), item),
        "ranked_items": int(eligible.sum()),
        "no_history_score": float(popularity[item] / max(1, popularity.sum())),
        "no_history_rank": _rank(popularity, item),
        "last_item_id": bundle.item_ids[known.items[encoded[-1]]],
        "last_item_score": float(scores[0]),
        "difference": float(scores[-1] - scores[0]),
        "contributions": sorted(contributions, key=lambda part: part["contribution"], reverse=True),
        "events_too_old": len(read) - len(positions),
        "filtered_as_seen": not bundle.rules.include_seen and item in known.items[own],
    }


def one_history(bundle: Bundle, user_id: str, events: Sequence[tuple[int, str, str]]) -> Histories:
    """Of a stored history's (time, item id, type), the events that the bundle's rule counts."""
    if not (counted := [event for event in events if bundle.rules.counts(event[2])]):
        raise InputError(f"the user {user_id!r} has no event that counts, and so gets popular items")
    item_ids: dict[str, int] = {}
    names: dict[str, int] = {"": 0}
    inputs = bundle.config.types or ()
    kinds = (name if (name := plain_type(event_type)) in inputs else "" for *_, event_type in counted)
    items = np.array([item_ids.setdefault(item_id, len(item_ids)) for _, item_id, _ in counted], np.int32)
    types = np.array([names.setdefault(name, len(names)) for name in kinds], np.uint8)
    times, span = np.array([time for time, *_ in counted], np.int64), np.array([[0], [len(counted)]])
    return Histories(
        [user_id],
        [*item_ids],
        items,
        times,
        span[0],
        span[1],
        bundle.rules,
        types=types,
        type_names=(*names,),
    )


def _rank(scores: NDArray[np.float64], item: int) -> int:
    """Of equal scores, the earlier item comes first."""
    return 1 + int((scores > scores[item]).sum() + (scores[:item] == scores[item]).sum())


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
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The item's score from each subset of the parts, and every item's from them all."""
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
    scores = []
    for group in groups:
        every = item_scores(bundle.model, variants, starts[group], ends[group], asked[group])
        scores.append(every[:, item].clone())
    return torch.cat(scores).double().cpu().numpy(), every[-1].double().cpu().numpy()
