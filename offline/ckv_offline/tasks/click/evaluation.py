"""A click bundle's quality on the impressions after its training, beside baselines."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_models.click_model import ClickModel
from ckv_models.errors import InputError
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.moments import show_moment
from ckv_offline.data.periods import Periods
from ckv_offline.metrics.clicks import auc, auc_interval, gauc, metrics
from ckv_offline.metrics.comparison import DEFAULT_MAX_DROP, comparison
from ckv_offline.tasks.click.logits import model_logits, moving_logits, popularity_logits
from ckv_offline.tasks.click.regression import Regression

log = logging.getLogger(__name__)

_LIST = 20


def click_model(bundle: Bundle) -> ClickModel:
    if not isinstance(bundle.model, ClickModel):
        raise InputError(f"model {bundle.version} predicts the next item, and this needs a click model")
    return bundle.model


def regression_logits(impressions: Impressions, periods: Periods) -> NDArray[np.float64] | None:
    """For the test period, from all before it, with the log's context. None if that lacks a label."""
    past, test = impressions.take(impressions.times <= periods.test_after), periods.test(impressions)
    if not 0 < past.clicked.sum() < len(past):
        return None
    context = ([column.numbers for column in part.context.values()] for part in (past, test))
    return Regression.tuned(past, next(context)).logits(test, next(context))


def figures(logits: NDArray, known: Impressions, model: ClickModel | None = None) -> dict[str, float]:
    """Give the `model` that made `logits`, if they depend on the history.

    GAUC compares predictions made at different times, the later of which has seen the earlier one's label. So
    it marks a model down for learning from it. List AUC compares only those that one `Rank` could have made.
    """
    listed, lists = known.in_lists(_LIST)
    at_once = moving_logits(model, listed) if model else logits
    return metrics(logits, known) | {"list_auc": gauc(at_once, known.clicked, lists)}


def evaluate(
    bundle: Bundle,
    impressions: Impressions,
    device: torch.device,
    *,
    after: int | None = None,
    incumbent: Bundle | None = None,
    max_drop: float = DEFAULT_MAX_DROP,
) -> dict[str, Any]:
    """Tests on the impressions later than `after`, or else on those that the bundle's training left out."""
    periods = Periods.of(bundle, impressions)
    if after is not None and not periods.timed:
        raise InputError("--after needs a log with times, and this one has none")
    periods = periods if after is None else replace(periods, test_after=after)
    test = periods.test(impressions)
    model, known = click_model(bundle).to(device), test.known_to(bundle.item_index)
    if (known.items < 0).all():
        raise InputError(f"nothing to evaluate: model {bundle.version} knows none of the test's items")
    logits = model_logits(model, known)
    result: dict[str, Any] = {
        "task": "click",
        "split": "time",
        "after": show_moment(periods.test_after) if periods.timed else f"row {periods.test_after + 1:,}",
        "users": len(np.unique(test.users)),
        "cases": len(test),
        "click_rate": float(test.clicked.mean()),
        **_facts("the bundle", bundle, known, periods),
        "model": figures(logits, known, model),
        "no_history": figures(model_logits(model, known.without_history()), test),
        "popularity": figures(popularity_logits(model, known), test),
    }
    if (rival := regression_logits(impressions, periods)) is not None:
        result["regression"] = figures(rival, test)
    if incumbent:
        old_model, known = click_model(incumbent).to(device), test.known_to(incumbent.item_index)
        if replace(incumbent.rules, include_seen=False) != replace(bundle.rules, include_seen=False):
            log.warning("warning: the bundles' rules differ; both are given the new one's labels")
        old = model_logits(old_model, known)
        facts = _facts("the incumbent", incumbent, known, periods)
        result["incumbent"] = figures(old, known, old_model)
        result["comparison"] = compare(logits, old, test, max_drop) | {
            f"incumbent_{name}": fact for name, fact in facts.items()
        }
        result["passed"] = result["comparison"]["holds"] and not result["trained_on_test"]
    return result


def compare(new: NDArray, old: NDArray, test: Impressions, max_drop: float) -> dict[str, Any]:
    before = auc(old, test.clicked)
    difference, interval = auc(new, test.clicked) - before, partial(auc_interval, new, old, test)
    return comparison("auc", difference, interval, test.users, before - 0.5, max_drop)


def _facts(name: str, bundle: Bundle, known: Impressions, periods: Periods) -> dict[str, Any]:
    if seen := Periods.of(bundle, known).test_after > periods.test_after:
        log.warning(f"warning: {name} was trained on the test period, so its figures may be too high")
    return {
        "model_version": bundle.version,
        "unknown_targets": int((known.items < 0).sum()),
        "trained_on_test": seen,
    }
