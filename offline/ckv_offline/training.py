"""Training a model with a full cache."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from ckv_models.bundle import Bundle
from ckv_models.clock import buckets_to_cover
from ckv_models.rules import REPEAT_THRESHOLD, Rules
from ckv_models.sequence import SequenceModel
from ckv_offline.checkpoint import Checkpoints
from ckv_offline.fitting import Fitting
from ckv_offline.histories import Histories, Split
from ckv_offline.objectives import SoftmaxLoss
from ckv_offline.settings import Settings
from ckv_offline.splits import Holdout

# A checkpoint outlives a change to these, so that a stopped run can be given more or fewer epochs.
_STOPPING = ("epochs", "distill_epochs", "patience")


def split_for_training(histories: Histories, holdout_users: int) -> Split:
    return Holdout(users=holdout_users).apply(histories)


def job_identity(histories: Histories, settings: Settings) -> dict[str, Any]:
    chosen = {name: value for name, value in asdict(settings).items() if name not in _STOPPING}
    return {"events": histories.fingerprint(), **chosen}


def train_full(
    histories: Histories, settings: Settings, device: torch.device, checkpoints: Checkpoints | None = None
) -> Bundle:
    split = split_for_training(histories, settings.holdout_users)
    repeats = split.train.repeat_share()
    include_seen = repeats > REPEAT_THRESHOLD if settings.include_seen is None else settings.include_seen
    popularity = torch.from_numpy(split.train.item_counts()).float()
    config = settings.model_config(
        len(histories.item_ids), _time_buckets(split.train) if settings.model == "hstu" else 1
    )

    torch.manual_seed(settings.seed)
    fitting = Fitting(
        "train",
        SequenceModel(config, settings.dropout).to(device),
        SoftmaxLoss(popularity.to(device), settings.negatives),
        split,
        settings,
        learning_rate=settings.learning_rate,
        include_seen=include_seen,
    )
    fitting.run(
        settings.epochs,
        checkpoints.phase("train", job_identity(histories, settings)) if checkpoints else None,
    )
    record = {
        "events": histories.fingerprint(),
        "holdout_users": settings.holdout_users,
        "repeat_share": repeats,
        "full": {"settings": asdict(settings), **asdict(fitting.progress)},
    }
    return Bundle(fitting.best.cpu(), histories.item_ids, popularity, Rules(include_seen), record)


def _time_buckets(train: Histories) -> int:
    """Enough buckets for the gaps that training sees, so that a longer one gets a trained bias."""
    active = train.lengths > 0
    spans = train.times[train.ends[active] - 1] - train.times[train.starts[active]]
    return buckets_to_cover(float(np.quantile(spans, 0.98)) / 1e6)
