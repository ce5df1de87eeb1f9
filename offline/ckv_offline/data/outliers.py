"""Users, such as bots or an id that many people share, who could change a model for everyone else.

An outlier has ten times the 99th percentile of users in events of one item, in events or in repeats, and also
a large enough share of the log to matter. Training leaves them out, but they are served and evaluated.
"""

import logging

import numpy as np
from numpy.typing import NDArray

from ckv_models.rules import REPEAT_THRESHOLD
from ckv_offline.data.histories import Histories

log = logging.getLogger(__name__)

_FEWEST_USERS, _FEWEST_EVENTS, _NAMED = 20, 50, 3
_TIMES_THE_USUAL = 10  # Which is the 99th percentile of users.
_OF_THE_LOG, _OF_THE_REPEATS, _OF_THE_TOP_ITEM = 0.05, 0.1, 0.1


def find_outliers(histories: Histories) -> dict[int, str]:
    """Each one's number, and what they did: it is far beyond other users, and enough to matter."""
    lengths, items = histories.lengths, len(histories.item_ids)
    if (active := lengths > 0).sum() < _FEWEST_USERS or lengths.max() <= _FEWEST_EVENTS:
        return {}

    def limit(counts: NDArray[np.int64]) -> int:
        return _TIMES_THE_USUAL * max(1, int(np.quantile(counts[active], 0.99, method="lower")))

    owners = np.repeat(np.arange(len(lengths)), lengths)
    pairs, counts = np.unique(owners * items + histories.items[histories.positions()], return_counts=True)
    repeats, most = lengths - np.bincount(pairs // items, minlength=len(lengths)), np.zeros_like(lengths)
    np.maximum.at(most, pairs // items, counts)
    top_item = np.bincount(pairs % items, np.minimum(counts, limit(most))).max()
    # Heavy repeaters are ordinary in a log of repeats, so they matter only if they alone make it seem one.
    usual = repeats <= limit(repeats)
    swung = repeats.sum() / lengths.sum() > REPEAT_THRESHOLD >= repeats[usual].sum() / lengths[usual].sum()
    found: dict[int, str] = {}
    for what, measure, matters in (
        ("events of one item", most, _OF_THE_TOP_ITEM * top_item),
        ("events", lengths, _OF_THE_LOG * lengths.sum()),
        ("repeated events", repeats, _OF_THE_REPEATS * repeats.sum() if swung else np.inf),
    ):
        for user in np.flatnonzero(measure > max(limit(measure), matters, _FEWEST_EVENTS)).tolist():
            found.setdefault(user, f"{measure[user]:,} {what}")
    return found


def without_outliers(histories: Histories, *, announce: bool = False) -> Histories:
    """The other users, numbered afresh. Positions in `items` stay as they are."""
    if not (found := find_outliers(histories)):
        return histories
    users = sorted(found, key=histories.lengths.__getitem__, reverse=True)
    if announce:
        named = ", ".join(f"{histories.user_ids[user]!r} ({found[user]})" for user in users[:_NAMED])
        others = f" and {len(users) - _NAMED:,} more" * (len(users) > _NAMED)
        share = histories.lengths[users].sum() / histories.lengths.sum()
        log.warning(
            f"warning: leaving out user {named}{others}, with {share:.1%} of the events, who could change "
            "everyone's results; --keep-outliers changes that"
        )
    return histories.without(users)
