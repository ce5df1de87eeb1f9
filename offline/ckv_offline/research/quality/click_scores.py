"""A click model's test figures, each paired with the full model's on the same impressions."""

import numpy as np
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.metrics.clicks import auc, auc_interval, gauc_interval, losses, metrics
from ckv_offline.metrics.intervals import interval
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.quality.cells import Result
from ckv_offline.tasks.click.evaluation import (
    click_model,
    figures,
    regression_logits,
)
from ckv_offline.tasks.click.logits import model_logits, moving_logits, popularity_logits

BANDS = {"0 to 9": (0, 10), "10 to 49": (10, 50), "50 to 199": (50, 200), "200 or more": (200, 2**62)}
_FEWEST_CASES = 200
_DRAWS = 500


class ClickTrial:
    def __init__(self, artifacts: ArtifactCache, full: Bundle, log: Impressions) -> None:
        self._workshop = artifacts
        self._log, self._periods = log, (periods := Periods.of(full, log))
        self.test = periods.test(log).known_to(full.item_index)
        self.full = self.logits(full)
        self.popularity = popularity_logits(click_model(full), self.test)
        self._unlike_last = ~like_the_last(log)[log.times > periods.test_after]

    def logits(self, bundle: Bundle, history: bool = True) -> NDArray:
        """`bundle` numbers the items as the full one does."""
        test = self.test if history else self.test.without_history()
        return self._workshop.array(
            f"click/{bundle.version}/{test.fingerprint()}",
            lambda: model_logits(click_model(bundle).to(self._workshop.device), test),
        )

    def rivals(self, full: Bundle) -> Result:
        """The full model's figures beside the baselines', and its lead over the regression."""
        regression = self._workshop.once(
            f"click/regression/{self._log.fingerprint()}", lambda: regression_logits(self._log, self._periods)
        )
        assert regression is not None
        return {
            "list_auc": figures(self.full, self.test, click_model(full))["list_auc"],
            "popularity": figures(self.popularity, self.test),
            "regression": figures(regression, self.test),
            "over_regression_95": auc_interval(self.full, regression, self.test),
            "gauc_over_regression_95": gauc_interval(self.full, regression, self.test),
            "not_held": metrics(moving_logits(click_model(full), self.test), self.test)
            if full.config.hold
            else None,
        }

    def figures(self, logits: NDArray) -> Result:
        return {
            "cases": len(self.test),
            "users": len(np.unique(self.test.users)),
            **metrics(logits, self.test),
            **self._paired(logits, np.ones(len(logits), bool)),
        }

    def by_length(self, logits: NDArray) -> Result:
        lengths = self.test.history_lengths
        bands = {name: (low <= lengths) & (lengths < high) for name, (low, high) in BANDS.items()}
        return {
            name: self._paired(logits, band) for name, band in bands.items() if band.sum() >= _FEWEST_CASES
        }

    def hard(self, logits: NDArray) -> Result:
        """Where the item's click rate and the user's last label both point the wrong way.

        Popularity ranks these backwards by construction, so the measure is log loss and not AUC.
        """
        hard = self._unlike_last & ((self.popularity > 0) != self.test.clicked)
        if not hard.any():
            return {"cases": 0}
        ours, full, popular = (
            losses(x[hard], self.test.clicked[hard]) for x in (logits, self.full, self.popularity)
        )
        return {
            "cases": int(hard.sum()),
            "popularity_log_loss": float(popular.mean()),
            "full_log_loss": float(full.mean()),
            "log_loss": float(ours.mean()),
            "interval_95": interval(
                lambda weights: float(np.average(ours - full, weights=weights)), self.test.users[hard], _DRAWS
            ),
        }

    def _paired(self, logits: NDArray, chosen: NDArray[np.bool_]) -> Result:
        ours, full, cases = logits[chosen], self.full[chosen], self.test.take(chosen)
        return {
            "cases": len(cases),
            "auc": auc(ours, cases.clicked),
            "full_auc": auc(full, cases.clicked),
            "interval_95": [0.0, 0.0] if logits is self.full else auc_interval(ours, full, cases),
        }


def like_the_last(log: Impressions) -> NDArray[np.bool_]:
    """Whether each label is that of the user's last impression at an earlier time. False if there is none."""
    new_moment = np.concatenate(([True], (np.diff(log.users) != 0) | (np.diff(log.times) != 0)))
    last = np.maximum.accumulate(np.where(new_moment, np.arange(len(log)), 0)) - 1
    return (last >= 0) & (log.users[last] == log.users) & (log.clicked[last] == log.clicked)
