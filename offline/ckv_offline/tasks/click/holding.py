"""Whether a trained click model should hold each user's level, judged on validation."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ckv_models.click_hold import Hold
from ckv_models.click_model import ClickModel
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.metrics.clicks import gauc_interval, metrics
from ckv_offline.tasks.click.logits import hold_shifts, moving_logits

log = logging.getLogger(__name__)

_TYPICAL_ITEMS = 16


def choose_hold(
    model: ClickModel, training: Impressions, validation: Impressions, periods: Periods, wanted: bool | None
) -> Hold | None:
    """A period begins where training ends. It is twice as long as validation's, to outlast the test.

    Unless it is `wanted`, a hold must repair a clear fault: that the history makes a user's impressions
    less well ordered. It must also gain more GAUC than it costs AUC.
    """
    if wanted is False or not periods.timed:
        return None
    hold = Hold(
        periods.test_after, 2 * (periods.test_after - periods.validate_after), _typical(training.items)
    )
    if wanted:
        return hold
    moving = moving_logits(model, validation)
    if gauc_interval(moving, moving_logits(model, validation.without_history()), validation)[1] >= 0:
        return None
    held = moving + hold_shifts(model, validation, replace(hold, boundary=periods.validate_after))
    before, after = metrics(moving, validation), metrics(held, validation)
    if after["gauc"] - before["gauc"] <= max(0, before["auc"] - after["auc"]):
        return None
    log.info(
        f"train: a user's level will move once in {hold.hours:.3g} hours, so validation GAUC goes from "
        f"{before['gauc']:.4f} to {after['gauc']:.4f} and AUC from {before['auc']:.4f} to "
        f"{after['auc']:.4f}; hold_level = false lets every event move it"
    )
    return hold


def _typical(shown: NDArray[np.int32]) -> tuple[int, ...]:
    """Spread evenly over the impressions."""
    shares = (np.arange(_TYPICAL_ITEMS) + 0.5) / _TYPICAL_ITEMS
    return tuple(np.quantile(shown, shares, method="lower").tolist())
