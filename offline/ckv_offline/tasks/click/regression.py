"""Logistic regression on user, item and context: a click model's start, and its plainest rival."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

from ckv_offline.data.impressions import Impressions
from ckv_offline.metrics.clicks import auc

_FIRST_PENALTY = 3.0
_PENALTY_STEP = 2.0
_MOST_STEPS = 8
_LEAST_GAIN = 2e-5


@dataclass(frozen=True)
class Regression:
    """A logit is the intercept, and one effect from each of the others."""

    intercept: float
    users: NDArray[np.float64]
    items: NDArray[np.float64]
    context: list[NDArray[np.float64]]

    @classmethod
    def tuned(
        cls, log: Impressions, context: Iterable[NDArray], traits: sparse.csr_array | None = None
    ) -> "Regression":
        """The last ninth chooses an L2 penalty for users, one for items and one for the context, by AUC.

        It is then fitted to all of `log`, whose items must be known. `context` has each column's numbers.
        With [items, n] `traits`, an item's effect is shrunk toward that of similar items, not toward zero.
        """
        fields: list[NDArray] = [np.zeros(len(log), np.int64), log.users, log.items, *context]
        sizes = [1, len(log.events.user_ids), len(log.events.item_ids), *(f.max() + 1 for f in fields[3:])]
        firsts = np.cumsum([0, *sizes])
        places = np.stack(fields) + firsts[:-1, None]
        group = np.repeat(np.arange(len(sizes)).clip(max=3), sizes)
        mix = sparse.eye_array(firsts[-1], format="csr")
        if traits is not None:
            mix = sparse.hstack((mix, mix[:, firsts[2] : firsts[3]] @ traits), format="csr")
            group = np.append(group, [2] * traits.shape[1])
        early = log.times <= np.quantile(log.times, 8 / 9)
        train, labels, held = places[:, early], log.clicked[early], places[:, ~early]

        penalties = np.array([1e-6, *[_FIRST_PENALTY] * 3])
        weights = _fit(train, labels, mix, penalties[group], np.zeros(len(group)))
        best = auc((mix @ weights)[held].sum(0), log.clicked[~early])
        for tuned in range(1, group.max() + 1):
            for factor in (_PENALTY_STEP, 1 / _PENALTY_STEP):
                for steps in range(_MOST_STEPS):  # noqa: B007
                    tried = penalties * np.where(np.arange(4) == tuned, factor, 1)
                    found = _fit(train, labels, mix, tried[group], weights)
                    if (score := auc((mix @ found)[held].sum(0), log.clicked[~early])) < best + _LEAST_GAIN:
                        break
                    best, penalties, weights = score, tried, found
                if steps:
                    break
        intercept, users, items, *rest = np.split(
            mix @ _fit(places, log.clicked, mix, penalties[group], weights), firsts[1:-1]
        )
        return cls(float(intercept[0]), users, items, rest)

    def logits(self, log: Impressions, context: Iterable[NDArray]) -> NDArray[np.float64]:
        """A value that it has not met has no effect."""
        fields: list[NDArray] = [log.users, log.items, *context]
        pairs = zip((self.users, self.items, *self.context), fields, strict=True)
        return self.intercept + np.sum(
            [np.append(x, 0)[field.clip(-1, len(x))] for x, field in pairs], axis=0
        )


def _fit(
    places: NDArray, clicked: NDArray[np.bool_], mix: sparse.csr_array, penalties: NDArray, start: NDArray
) -> NDArray:
    """`places` is [fields, impressions]: the effects that add up to each logit. Those are `mix @ weights`."""

    def total(amounts: NDArray) -> NDArray:
        return np.sum([np.bincount(field, amounts, mix.shape[0]) for field in places], axis=0)

    # Scaling each weight by its curvature makes L-BFGS settle in tens of steps.
    scale = (total(np.full(len(clicked), clicked.var())) @ mix.power(2) + penalties) ** -0.5
    signs = np.where(clicked, 1.0, -1.0)

    def loss(scaled: NDArray) -> tuple[float, NDArray]:
        weights = scaled * scale
        right = special.expit(signs * (mix @ weights)[places].sum(0))
        value = penalties @ weights**2 / 2 - np.log(right.clip(min=1e-300)).sum()
        return value, (total(signs * (right - 1)) @ mix + penalties * weights) * scale

    found = optimize.minimize(loss, start / scale, jac=True, method="L-BFGS-B", options={"ftol": 1e-7})
    return np.asarray(found.x * scale)
