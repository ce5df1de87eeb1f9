"""A bundle's ranking quality on held-out events, beside the baselines that keep it honest."""

import logging
from typing import Any

import torch

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.histories import Cases, Histories, leave_one_out
from ckv_offline.ranking import metrics, model_ranks, popularity_ranks
from ckv_offline.settings import Settings

log = logging.getLogger(__name__)


def held_out_cases(bundle: Bundle, histories: Histories) -> Cases:
    """Each held-out user's last event, in the bundle's item numbering."""
    holdout_users = bundle.training.get("holdout_users", Settings.holdout_users)
    cases = leave_one_out(histories.known_to(bundle.item_index), holdout_users).test
    if not len(cases):
        raise InputError("nothing to evaluate: no user in the log has three events that the model knows")
    return cases


def evaluate(bundle: Bundle, histories: Histories, device: torch.device, k: int = 10) -> dict[str, Any]:
    if bundle.training.get("events") != histories.fingerprint():
        log.warning(
            "this is not the log that the bundle was trained on, so training may have seen its last events"
        )
    cases, include_seen = held_out_cases(bundle, histories), bundle.rules.include_seen
    model = bundle.model.to(device)
    return {
        "model_version": bundle.version,
        "split": "leave-one-out",
        "users": len(cases),
        "include_seen": include_seen,
        "unknown_item_events": int(histories.lengths.sum() - cases.histories.lengths.sum()),
        "model": metrics(model_ranks(model, cases, include_seen), k),
        "last_item_only": metrics(model_ranks(model, cases, include_seen, context=1), k),
        "popularity": metrics(popularity_ranks(bundle.popularity, cases, include_seen), k),
    }
