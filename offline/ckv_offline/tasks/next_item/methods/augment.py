"""One extra history in each epoch for every sparse user.

After geometric augmentation in an energy-based latent space. Here the space is an SVD of who met what. An
item is swapped for one that somebody met with it, the likelier the nearer it is to the item and the user.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ckv_offline.data.histories import Histories
from ckv_offline.data.lengths import counting_up

_SPARSE_EVENTS = 20
_CHANGED = 0.3  # The share of a copy's events that are swapped, masked or cropped.
_DIMENSIONS, _PROPOSALS, _TEMPERATURE = 32, 8, 0.1


class Augmenter:
    def __init__(self, log: Histories, kind: str) -> None:
        self._log, self._kind = log, kind
        self._sparse = np.flatnonzero((log.lengths > 2) & (log.lengths <= _SPARSE_EVENTS))
        users, items = np.repeat(np.arange(len(log.starts)), log.lengths), log.items[log.positions()]
        self._counts = log.item_counts()
        self._met_by, self._firsts = (
            users[np.argsort(items, kind="stable")],
            self._counts.cumsum() - self._counts,
        )
        scaled = (log.lengths[users] * self._counts[items]) ** -0.5
        met = scipy.sparse.csr_array((scaled, (users, items)), (len(log.starts), len(log.item_ids)))
        basis = np.random.default_rng(0).standard_normal((len(log.item_ids), _DIMENSIONS))
        for _ in range(20):  # Subspace iteration, which needs no more rows than dimensions as `svds` does.
            basis = np.linalg.qr(met.T @ (met @ basis))[0]
        self._items, self._users = _unit(basis), _unit(met @ basis)

    def __call__(self, rng: np.random.Generator) -> Histories:
        log, lengths = self._log, self._log.lengths[self._sparse]
        copy, place = np.repeat(np.arange(len(lengths)), lengths), counting_up(lengths)
        positions = log.starts[self._sparse][copy] + place
        items, kept = log.items[positions], rng.random(len(copy)) >= _CHANGED
        if self._kind == "energy":
            items[~kept], kept = (
                self._swapped(items[~kept], self._sparse[copy[~kept]], rng),
                np.ones_like(kept),
            )
        else:  # Half of the copies are cropped. The model has no mask token, so a masked event is left out.
            share = (place + 0.5) / lengths[copy] - _CHANGED * rng.random(len(lengths))[copy]
            kept = np.where(
                (rng.random(len(lengths)) < 0.5)[copy], (share >= 0) & (share < 1 - _CHANGED), kept
            )
        edges = len(log.items) + np.append(0, np.bincount(copy[kept], minlength=len(lengths)).cumsum())
        both = replace(
            log,
            user_ids=log.user_ids + [log.user_ids[user] for user in self._sparse],
            items=np.append(log.items, items[kept]),
            times=np.append(log.times, log.times[positions[kept]]),
            types=None if log.types is None else np.append(log.types, log.types[positions[kept]]),
            starts=np.append(log.starts, edges[:-1]),
            ends=np.append(log.ends, edges[1:]),
            visits=False,
        )
        return both.in_visits() if log.visits else both

    def _swapped(self, items: NDArray, users: NDArray, rng: np.random.Generator) -> NDArray:
        log, shape = self._log, (_PROPOSALS, len(items))
        others = self._met_by[self._firsts[items] + rng.integers(self._counts[items], size=shape)]
        proposals = log.items[log.starts[others] + rng.integers(log.lengths[others])]
        context = self._items[items] + self._users[users]
        energy = np.stack([-(self._items[row] * context).sum(1) for row in proposals])
        energy[proposals == items] = np.inf
        return proposals[(energy / _TEMPERATURE - rng.gumbel(size=shape)).argmin(0), np.arange(len(items))]


def _unit(rows: NDArray) -> NDArray[np.float32]:
    return (rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)).astype(np.float32)
