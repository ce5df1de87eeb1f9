"""Training a model: with a full cache, or with its pools if the recipe is the paper's."""

import logging
import time
import zlib
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from ckv_models.bundle import Bundle
from ckv_models.clock import buckets_to_cover
from ckv_models.errors import InputError
from ckv_models.rules import REPEAT_THRESHOLD
from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Cases, Histories, Split
from ckv_offline.data.lookalikes import without_lookalikes
from ckv_offline.data.moments import parse_moment, show_moment
from ckv_offline.data.outliers import without_outliers
from ckv_offline.data.splits import VALIDATION_CASES, Holdout
from ckv_offline.data.visits import Ties
from ckv_offline.tasks.next_item.content_model import check_catalogue
from ckv_offline.tasks.next_item.doubts import warn_of_doubts
from ckv_offline.tasks.next_item.event_types import with_types
from ckv_offline.tasks.next_item.history_head import history_for, meets_new_items_again, with_history_head
from ckv_offline.tasks.next_item.methods.augment import Augmenter
from ckv_offline.tasks.next_item.objectives import SoftmaxLoss
from ckv_offline.tasks.next_item.paper_loss import PaperLoss
from ckv_offline.tasks.next_item.refresh import refresh
from ckv_offline.tasks.next_item.trainer import NextItemTrainer
from ckv_offline.training.checkpoint import Checkpoints
from ckv_offline.training.retirement import retire
from ckv_offline.training.settings import Settings
from ckv_offline.training.task import job_identity
from ckv_offline.training.warm_start import grown_model, warm_start_record

log = logging.getLogger(__name__)

_NEW_REPEATS = 0.02


def train(
    histories: Histories,
    settings: Settings,
    device: torch.device,
    checkpoints: Checkpoints | None = None,
    parent: Bundle | None = None,
) -> Bundle:
    if histories.catalogue and not (parent and parent.content):
        check_catalogue(histories)
    whole = with_types(_as_visits(histories, settings, parent), settings, parent)
    usual = whole if settings.keep_outliers else without_outliers(whole, announce=True)
    histories = without_lookalikes(usual, alike := settings.methods.lookalikes, announce=True)
    asked, settings = settings.split, settings.suited_to(histories)
    if settings.split == "time" and not asked:
        log.info("train: histories are so short that no test is held out; --split changes that")
    holdout = _holdout(histories, settings, parent)
    if parent and settings.refresh:
        bundle, split = refresh(parent, histories, holdout, settings, device, checkpoints)
    else:
        bundle, split = _train(histories, holdout, settings, device, checkpoints, parent)
    record = {
        "events": whole.fingerprint(),
        **holdout.record(),
        "last_time": _last_time(split.validation, holdout.new_after),
        **({} if usual is whole else {"without_outliers": True}),
        **({"without_lookalikes": alike} if alike else {}),
        **({"target_types": list(whole.targets)} if whole.targets else {}),
    }
    return replace(bundle, training=record | bundle.training)


def _train(
    histories: Histories,
    holdout: Holdout,
    settings: Settings,
    device: torch.device,
    checkpoints: Checkpoints | None,
    parent: Bundle | None,
) -> tuple[Bundle, Split]:
    assert settings.dropout is not None
    past = histories.until(holdout.until)
    item_index, parent = retire(
        past.items_in_use(parent.item_ids if parent else ()), parent, past, settings.retire_days
    )
    same = list(item_index) == histories.item_ids
    split = holdout.apply(histories if same else histories.known_to(item_index))
    repeats = split.train.repeat_share()
    include_seen = repeats > REPEAT_THRESHOLD if settings.include_seen is None else settings.include_seen
    popularity = torch.from_numpy(split.train.item_counts()).float()
    log.info(
        f"train: on {split.train.lengths.sum():,} events, validating on {len(split.validation.firsts):,}; "
        f"{repeats:.1%} repeat an item, and seen items are {'kept' if include_seen else 'filtered'}; "
        f"dropout {settings.dropout:g}, weight decay {settings.weight_decay:g}"
    )
    lineage = warm_start_record(parent, len(item_index))
    # The head comes afterwards.
    job = job_identity(histories, replace(settings, history=None, own_new_items=None)) | lineage
    job |= {"types": zlib.crc32(histories.types.data)} if histories.types is not None else {}
    record: dict[str, Any] = {"repeat_share": repeats, **lineage}

    torch.manual_seed(settings.seed)
    pooled = settings.recipe == "paper"
    backbone: dict[str, Any] = {"visits": histories.visits or None, "types": histories.inputs or None}
    if parent:
        config = replace(parent.config.without_head(), items=len(item_index), outputs=None, **backbone)
        model = grown_model(parent, config, settings.dropout)
    else:
        buckets = _time_buckets(split.train) if settings.model == "hstu" else 1
        config = settings.model_config(len(item_index), buckets)
        codes = settings.layer_codes(config) if pooled else None
        model = SequenceModel(replace(config, codes=codes, **backbone), settings.dropout)
    loss = SoftmaxLoss(popularity.to(device), settings.negatives)
    trainer = NextItemTrainer(
        "train",
        model.to(device),
        PaperLoss(loss, settings.peak_weight, settings.balance_weight) if pooled else loss,
        split,
        settings,
        learning_rate=settings.learning_rate,
        include_seen=include_seen,
        muon=settings.optimizer == "muon",
    )
    if settings.methods.augment:
        trainer.augmented = Augmenter(split.train, settings.methods.augment_kind)
    trainer.run(settings.epochs, checkpoints.phase("train", job) if checkpoints else None)
    record["collective" if pooled else "full"] = {"settings": settings.record(), **asdict(trainer.progress)}
    rules = replace(histories.rules, include_seen=include_seen)
    model = trainer.best
    if history := _history(settings, parent, split.train, include_seen and repeats > REPEAT_THRESHOLD):
        log.info(f"train: fitting a head to each user's last {history:,} events; --history changes that")
        own_new_items = _own_new_items(settings, split.train)
        model = with_history_head(model, history, split, settings.seed, own_new_items).to(device)
        _, figures = trainer.judge(model)
        log.info(f"train: validation NDCG@10 is {figures['ndcg@10']:.4f} with it")
        record["collective" if pooled else "full"] |= {
            "validation": figures,
            "without_head": trainer.progress.validation,
        }
    figures = record["collective" if pooled else "full"]["validation"]
    warn_of_doubts(
        trainer.progress.best_epoch,
        figures["ndcg@10"],
        split.validation,
        popularity,
        include_seen,
        bool(parent),
    )
    return Bundle(
        model.cpu(), list(item_index), popularity, rules, record, content=parent.content if parent else None
    ), split


def _as_visits(histories: Histories, settings: Settings, parent: Bundle | None) -> Histories:
    usual = histories if settings.keep_outliers else without_outliers(histories)
    ties, visits, why = Ties.of(usual), None if settings.refresh else settings.visits, "as asked"
    if visits is None:
        visits, why = (bool(parent.config.visits), "as in the bundle") if parent else (ties.are_baskets, "")
    if visits and not histories.times.any():
        raise InputError("--visits needs a log with times, and this one has none")
    if visits or ties.share:
        decision = "are one visit, predicted as a set" if visits else "stay in the order of their rows"
        other = "--no-visits" if visits else "--visits"
        log.info(f"train: events at one time {decision}: {why or ties.describe()}; {other} changes that")
    return histories.in_visits() if visits else histories


def _history(settings: Settings, parent: Bundle | None, train: Histories, repeats: bool) -> int:
    """The events that the history head reads, or 0 for a plain dot product."""
    if settings.history is not None:
        return settings.history
    if parent and not parent.config.history:
        return 0
    return max(history_for(train), settings.window) if repeats or parent else 0


def _own_new_items(settings: Settings, train: Histories) -> bool:
    if settings.own_new_items is not None:
        return settings.own_new_items
    if found := (share := meets_new_items_again(train)) >= _NEW_REPEATS:
        log.info(
            f"train: {share:.0%} of the newest events repeat an item that is itself new, so users' own items "
            "are recommended even if the model lacks them; own_new_items in the config file changes that"
        )
    return bool(found)


def _holdout(histories: Histories, settings: Settings, parent: Bundle | None) -> Holdout:
    until = None if settings.until is None else parse_moment(settings.until, "until")
    if until is not None and not histories.times.any():
        raise InputError("--until needs a log with times, and this one has none")
    if until is not None and until < (first := int(histories.times.min())):
        raise InputError(f"--until {settings.until} is before the log's first event, at {show_moment(first)}")
    seen_until = parent.training.get("last_time") if parent else None
    assert settings.split
    return Holdout(settings.split, settings.holdout_users, until, seen_until, VALIDATION_CASES)


def _last_time(validation: Cases, inherited: int | None) -> int:
    """The latest event that the model or its ancestors may have learned from.

    Times in the future are left out, or one bad clock would mark every later test period as seen.
    """
    times = validation.histories.times[validation.histories.positions()]
    return max(int(times[times <= time.time() * 1e6].max(initial=0)), inherited or 0)


def _time_buckets(train: Histories) -> int:
    """Enough buckets for the gaps that training sees, so that a longer one gets a trained bias."""
    active = train.lengths > 0
    spans = train.times[train.ends[active] - 1] - train.times[train.starts[active]]
    return buckets_to_cover(float(np.quantile(spans, 0.98)) / 1e6)
