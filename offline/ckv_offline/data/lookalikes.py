"""Groups of near-identical users, such as a farm of bots, or accounts made to push an item."""

import logging

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ckv_offline.data.histories import Histories

log = logging.getLogger(__name__)

SIMILARITY = 0.5  # Jaccard's, with each item weighted by its rarity. Honest film fans reach 0.3.
FEWEST_USERS, FEWEST_ITEMS = 5, 10
_BANDS, _HASHES = 16, 3


def find_lookalikes(histories: Histories, similarity: float = SIMILARITY) -> list[NDArray[np.intp]]:
    """The groups, largest first. There are none if most users are in one: being alike is then usual."""
    users, places = len(histories.starts), histories.positions()
    owners, items = np.repeat(np.arange(users), histories.lengths), histories.items[places]
    if histories.times.any():  # The same order, whether or not the log has been sorted into visits.
        items = items[np.lexsort((items, histories.times[places], owners))]
    has = sparse.csr_array((np.ones(len(items), bool), (owners, items)), (users, len(histories.item_ids)))
    links = _links(has, similarity)
    graph = sparse.coo_array((np.ones(links.shape[1], bool), tuple(links)), (users, users))
    group = connected_components(graph, directed=False)[1]
    suspects = np.bincount(group)[group] >= FEWEST_USERS
    # Among n users, two share a history of 2 log n nats by chance, and only half of it need be shared.
    found = np.flatnonzero(suspects & (_nats(owners, items, has.shape[1], suspects) > 4 * np.log(users + 1)))
    found = found[np.argsort(group[found], kind="stable")]
    groups = np.split(found, np.flatnonzero(np.diff(group[found])) + 1) if 2 * len(found) <= users else []
    return sorted((each for each in groups if len(each) >= FEWEST_USERS), key=len, reverse=True)


def without_lookalikes(histories: Histories, similarity: float, *, announce: bool = False) -> Histories:
    """A `similarity` of zero keeps everyone."""
    if not similarity or not (groups := find_lookalikes(histories, similarity)):
        return histories
    if announce:
        log.info(f"leaving out {sum(map(len, groups)):,} near-identical users, as methods.lookalikes asks")
    return histories.without(np.concatenate(groups))


def _links(has: sparse.csr_array, similarity: float) -> NDArray[np.intp]:
    """[2, pairs]. Weighted MinHash sorts the users, and each meets only its neighbours, so time is linear."""
    rarity = np.log((has.shape[0] + 1) / np.bincount(has.indices, minlength=has.shape[1]).clip(1))
    users, rng = np.flatnonzero(np.diff(has.indptr) >= FEWEST_ITEMS), np.random.default_rng(0)
    has, links = has[users], [np.zeros((2, 0), np.intp)]
    totals = has @ rarity
    for _ in range(_BANDS if len(users) else 0):
        draws = rng.exponential(size=(_HASHES, len(rarity))) / rarity
        hashes = np.stack([np.minimum.reduceat(draw[has.indices], has.indptr[:-1]) for draw in draws])
        order = np.lexsort(hashes)
        pairs = np.stack((order[:-1], order[1:]))[:, (np.diff(hashes[:, order]) == 0).all(0)]
        shared = (has[pairs[0]] * has[pairs[1]]) @ rarity
        links.append(users[pairs[:, shared >= similarity * (totals[pairs].sum(0) - shared)]])
    return np.hstack(links)


def _nats(owners: NDArray, items: NDArray, count: int, suspects: NDArray[np.bool_]) -> NDArray:
    """How surprising each suspect's distinct items are, going by the other users.

    An item is cheap if it usually follows the one before, as the parts of a series do. To a user with n items
    the 2n most popular are free.
    """
    first = np.sort(np.unique(owners * count + items, return_index=True)[1])
    owners, items = owners[first], items[first].astype(np.int64)
    before, others = np.roll(items, 1), ~suspects[owners]
    steps = np.unique(before * count + items, return_inverse=True)[1]
    holders = np.bincount(items, others, count) + 1
    follows = np.bincount(steps, others)[steps] / holders[before]
    nats = -np.log(np.maximum(holders[items] / ((~suspects).sum() + 1), follows))
    popular = np.argsort(np.argsort(-holders, kind="stable"))[items] < 2 * np.bincount(owners)[owners]
    return np.bincount(owners, nats * ~popular, len(suspects))
