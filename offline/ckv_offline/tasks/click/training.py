"""Training a click model with a full cache."""

import logging
from collections import Counter
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.click_model import ClickModel
from ckv_models.errors import InputError
from ckv_models.rules import REPEAT_THRESHOLD
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.outliers import without_outliers
from ckv_offline.data.periods import Periods
from ckv_offline.tasks.click.context import vocabulary
from ckv_offline.tasks.click.evaluation import click_model
from ckv_offline.tasks.click.holding import choose_hold
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.tasks.click.start import measure_rates, start
from ckv_offline.tasks.click.trainer import ClickTrainer
from ckv_offline.training.checkpoint import Checkpoints
from ckv_offline.training.retirement import retire
from ckv_offline.training.task import job_identity
from ckv_offline.training.warm_start import grown_model, warm_start_record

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
    periods = Periods.choose(impressions, settings.until, settings.holdout_users)
    if settings.hold_level and not periods.timed:
        raise InputError("hold_level needs a log with times, and this one has none")
    item_index = _items_before_test(impressions, periods, parent)
    past = impressions.events.until(periods.test_after if impressions.timed else None)
    item_index, parent = retire(item_index, parent, past, settings.retire_days, impressions.timed)
    known = impressions.known_to(item_index)
    categories = _category_numbers(impressions.categories, item_index, parent)
    if settings.search == "hard" and not categories.any():
        raise InputError("a hard search needs the items' categories; give --category-col or --items")
    inherited = parent.config.click.categories if parent and parent.config.click else 0
    config = settings.click_config(len(item_index), max(int(categories.max()), inherited), warm=bool(parent))
    config = replace(
        config, context=vocabulary(periods.training(known), parent.config.context if parent else None)
    )
    if settings.kv == "collective":
        settings.layer_codes(config)  # Fails now, not after training.
    if settings.non_clicks is None and not config.non_clicks:
        log.warning("warning: the budget has no room for the events' outcomes, so only clicks will count")

    torch.manual_seed(settings.seed)
    model = grown_model(parent, config, settings.dropout) if parent else ClickModel(config, settings.dropout)
    assert isinstance(model, ClickModel)
    model.categories, clicks = categories, periods.training_part(known.clicks, known)
    if parent:
        measure_rates(model, periods.training(known), parent.config.items)
    else:
        start(model, periods.training(known), periods.training_part(known.events, known))
    trainer = ClickTrainer("train", model.to(device), known, periods, settings)
    log.info(
        f"train: on {len(trainer.training):,} impressions, {trainer.training.clicked.mean():.1%} of them "
        f"clicks, validating on {len(trainer.validation):,}; {int(categories.count_nonzero()):,} of "
        f"{len(item_index):,} items have one of {int(categories.max()):,} categories"
    )
    lineage = warm_start_record(parent, len(item_index))
    job = job_identity(impressions, settings) | lineage
    trainer.run(settings.epochs, checkpoints.phase("train", job) if checkpoints else None)
    best = trainer.best
    hold = choose_hold(best, trainer.training, trainer.validation, periods, settings.hold_level)
    best.config = replace(config, hold=hold)

    clicks = clicks if settings.keep_outliers else without_outliers(clicks, announce=True)
    repeats = clicks.repeat_share()
    include_seen = repeats > REPEAT_THRESHOLD if settings.include_seen is None else settings.include_seen
    record = {
        "events": job["events"],
        "periods": asdict(periods),
        "repeat_share": repeats,
        **lineage,
        "full": {"settings": settings.record(), **asdict(trainer.progress)},
    }
    popularity = torch.from_numpy(clicks.item_counts()).float()
    rules = replace(clicks.rules, include_seen=include_seen)
    return Bundle(best.cpu(), list(item_index), popularity, rules, record)


def _items_before_test(impressions: Impressions, periods: Periods, parent: Bundle | None) -> dict[str, int]:
    shown = np.unique(impressions.items[impressions.times <= periods.test_after])
    clicks = impressions.clicks.until(periods.test_after)
    return clicks.items_in_use([*(parent.item_ids if parent else ()), *(clicks.item_ids[i] for i in shown)])


def _category_numbers(
    categories: dict[str, str], item_index: dict[str, int], parent: Bundle | None
) -> Tensor:
    """A bundle holds no category's name, so the parent's items tell which number a name had there."""
    kept = dict(zip(parent.item_ids, click_model(parent).categories.tolist(), strict=True)) if parent else {}
    pairs = Counter(
        (categories[item], number) for item, number in kept.items() if number and item in categories
    )
    numbers = dict(pair for pair, _ in reversed(pairs.most_common()))
    new = sorted({categories[item] for item in item_index if item in categories} - numbers.keys())
    numbers |= {name: number for number, name in enumerate(new, max(kept.values(), default=0) + 1)}
    return torch.tensor([numbers[categories[i]] if i in categories else kept.get(i, 0) for i in item_index])
