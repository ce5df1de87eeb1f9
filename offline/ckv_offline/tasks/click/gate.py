"""The check that a compressed click model still ranks nearly as well as the full one."""

from typing import Literal

import torch

from ckv_models.bundle import Bundle
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.metrics.clicks import auc_interval
from ckv_offline.tasks.click.evaluation import click_model, model_logits


def check_quality(
    full: Bundle, compressed: Bundle, impressions: Impressions, device: torch.device, share: float
) -> tuple[Literal["passed", "uncertain", "failed"], str]:
    """`share` is of the AUC above chance. `compressed` was made from `full` and `impressions`."""
    record = compressed.training["collective"]
    ours, theirs = record["validation"]["auc"], record["full_validation"]["auc"]
    measured = f"validation AUC is {ours:.4f}, against {theirs:.4f} with the full cache"
    required = f"the required {100 * share:g}% of its lead over chance"
    allowed = (1 - share) * max(0.0, theirs - 0.5)
    if ours >= theirs - allowed:
        return "passed", f"{measured}: at least {required}"
    known = impressions.known_to(full.item_index)
    held = Periods.of(full, known).validation(known, record["settings"]["holdout_users"])
    new, old = (model_logits(click_model(bundle).to(device), held) for bundle in (compressed, full))
    if auc_interval(new, old, held)[1] < -allowed:
        return "failed", f"{measured}: below {required}"
    return "uncertain", f"{measured}: below {required}, but too few users differ to tell that from chance"
