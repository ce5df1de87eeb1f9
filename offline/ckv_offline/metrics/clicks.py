"""AUC, GAUC and log loss."""

import numpy as np
from numpy.typing import NDArray

from ckv_offline.data.impressions import Impressions
from ckv_offline.metrics.intervals import interval

_DRAWS = 500


class AUC:
    """The chance that a click outscores another impression, with ties as half. It sorts only once."""

    def __init__(self, scores: NDArray, clicked: NDArray[np.bool_]) -> None:
        order = np.argsort(scores, kind="stable")
        self._clicks, self._others = order[clicked[order]], order[~clicked[order]]
        self._below, self._up_to = (
            np.searchsorted(scores[self._others], scores[self._clicks], side) for side in ("left", "right")
        )

    def __call__(self, weights: NDArray[np.float64]) -> float:
        others, clicks = np.concatenate(([0], np.cumsum(weights[self._others]))), weights[self._clicks]
        pairs = others[-1] * clicks.sum()
        return float(clicks @ (others[self._below] + others[self._up_to]) / (2 * pairs)) if pairs else 0.5


def auc(scores: NDArray, clicked: NDArray[np.bool_]) -> float:
    return AUC(scores, clicked)(np.ones(len(scores)))


def gauc(scores: NDArray, clicked: NDArray[np.bool_], users: NDArray[np.int64]) -> float:
    """Each user's own AUC, weighted by their impressions. Users with one kind of label are left out."""
    own, shown = _own_aucs(scores, clicked, users)
    return float(np.average(own, weights=shown)) if len(own) else 0.5


def _own_aucs(
    scores: NDArray, clicked: NDArray[np.bool_], users: NDArray[np.int64]
) -> tuple[NDArray, NDArray]:
    """And how many impressions each is of."""
    levels, level = np.unique(scores, return_inverse=True)
    user = np.unique(users, return_inverse=True)[1]
    keys = user * len(levels) + level
    others, own = np.sort(keys[~clicked]), user[clicked]
    beaten = (np.searchsorted(others, keys[clicked]) + np.searchsorted(others, keys[clicked], "right")) / 2
    beaten -= np.searchsorted(others, own * len(levels))
    shown = np.bincount(user)
    clicks, wins = (np.bincount(own, weights, len(shown)) for weights in (None, beaten))
    pairs = clicks * (shown - clicks)
    both = pairs > 0
    return wins[both] / pairs[both], shown[both]


def losses(logits: NDArray, clicked: NDArray[np.bool_]) -> NDArray[np.float64]:
    return np.logaddexp(0, np.where(clicked, -logits, logits).astype(np.float64))


def metrics(logits: NDArray, log: Impressions) -> dict[str, float]:
    return {
        "auc": auc(logits, log.clicked),
        "gauc": gauc(logits, log.clicked, log.users),
        "log_loss": float(losses(logits, log.clicked).mean()),
    }


def auc_interval(new: NDArray, old: NDArray, log: Impressions) -> list[float]:
    """A paired 95% interval for `new`'s AUC less `old`'s, from resampling users."""
    ours, theirs = AUC(new, log.clicked), AUC(old, log.clicked)
    return interval(lambda weights: ours(weights) - theirs(weights), log.users, _DRAWS)


def gauc_interval(new: NDArray, old: NDArray, log: Impressions) -> list[float]:
    """The same for GAUC."""
    (ours, shown), (theirs, _) = (_own_aucs(scores, log.clicked, log.users) for scores in (new, old))
    if not len(shown):
        return [0.0, 0.0]
    return interval(
        lambda weights: float(np.average(ours - theirs, weights=weights * shown)),
        np.arange(len(shown)),
        _DRAWS,
    )
