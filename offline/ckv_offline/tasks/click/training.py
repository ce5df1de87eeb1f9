"""Training a click model with a full cache."""

import logging
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.click_model import ClickModel
from ckv_models.errors import InputError
from ckv_models.rules import REPEAT_THRESHOLD
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.tasks.click.start import start
from ckv_offline.tasks.click.trainer import ClickTrainer
from ckv_offline.training.checkpoint import Checkpoints
from ckv_offline.training.task import job_identity

log = logging.getLogger(__name__)


def train(
    impressions: Impressions,
    settings: ClickSettings,
    device: torch.device,
    checkpoints: Checkpoints | None = None,
    parent: Bundle | None = None,
) -> Bundle:
    if settings.model != "hstu" and settings.layers not in (1, ClickSettings.layers):
        log.warning(f"warning: {settings.model} has one layer, so layers is ignored")
    periods = Periods.choose(impressions, settings.until)
    item_index = _items_in_training(impressions, periods)
    known = impressions.known_to(item_index)
    categories = _category_numbers(impressions.categories, item_index)
    if settings.search == "hard" and not categories.any():
        raise InputError("a hard search needs the items' categories; give --category-col or --items")
    config = settings.click_config(len(item_index), int(categories.max()))
    if settings.kv == "collective":
        settings.layer_codes(config)  # Fails now, not after training.

    torch.manual_seed(settings.seed)
    model = ClickModel(config, settings.dropout)
    model.categories, clicks = categories, known.clicks.until(periods.validate_after)
    start(model, periods.training(known), clicks)
    trainer = ClickTrainer("train", model.to(device), known, periods, settings)
    log.info(
        f"train: on {len(trainer.training):,} impressions, {trainer.training.clicked.mean():.1%} of them "
        f"clicks, validating on the next {len(trainer.validation):,}; {int(categories.count_nonzero()):,} of "
        f"{len(item_index):,} items have one of {int(categories.max()):,} categories"
    )
    job = job_identity(impressions, settings)
    trainer.run(settings.epochs, checkpoints.phase("train", job) if checkpoints else None)

    repeats = clicks.repeat_share()
    include_seen = repeats > REPEAT_THRESHOLD if settings.include_seen is None else settings.include_seen
    record = {
        "events": job["events"],
        "periods": asdict(periods),
        "repeat_share": repeats,
        "full": {"settings": settings.record(), **asdict(trainer.progress)},
    }
    popularity = torch.from_numpy(clicks.item_counts()).float()
    rules = replace(clicks.rules, include_seen=include_seen)
    return Bundle(trainer.best.cpu(), list(item_index), popularity, rules, record)


def _items_in_training(impressions: Impressions, periods: Periods) -> dict[str, int]:
    shown = np.unique(periods.training(impressions).items)
    clicks = impressions.clicks.until(periods.validate_after)
    return clicks.items_in_use([clicks.item_ids[item] for item in shown])


def _category_numbers(categories: dict[str, str], item_index: dict[str, int]) -> Tensor:
    names = sorted({categories[item] for item in item_index if item in categories})
    numbers = {name: number for number, name in enumerate(names, 1)}
    return torch.tensor([numbers.get(categories.get(item, ""), 0) for item in item_index])
