"""A refresh: training only what no cached state depends on, and giving new items output weights."""

import logging
from dataclasses import asdict, replace

import numpy as np
import torch

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Histories, Split
from ckv_offline.data.splits import Holdout
from ckv_offline.tasks.next_item.history_head import with_history_head
from ckv_offline.tasks.next_item.objectives import SoftmaxLoss
from ckv_offline.tasks.next_item.ranking import has_known_events
from ckv_offline.tasks.next_item.trainer import NextItemTrainer
from ckv_offline.training.checkpoint import Checkpoints
from ckv_offline.training.settings import Settings
from ckv_offline.training.task import job_identity
from ckv_offline.training.warm_start import beside_the_rarest, encoder_time

log = logging.getLogger(__name__)

_RETRAIN_SHARE = 0.2  # Of the newest events, those that the encoder may skip before a retrain is due.


def refresh(
    parent: Bundle,
    histories: Histories,
    holdout: Holdout,
    settings: Settings,
    device: torch.device,
    checkpoints: Checkpoints | None,
) -> tuple[Bundle, Split]:
    """Its record has only what the training found."""
    if replace(histories.rules, include_seen=False) != replace(parent.rules, include_seen=False):
        raise InputError(
            f"a refresh keeps the bundle's rule, which counts {parent.rules.describe()}; "
            "to change it, retrain with --warm-start"
        )
    item_index = histories.until(holdout.until).items_in_use(parent.item_ids)
    torch.manual_seed(settings.seed)
    model = _with_outputs(parent, list(item_index), histories, settings.distill_dropout)
    split = holdout.apply(histories.known_to(item_index))
    cases = split.validation
    split = replace(
        split, validation=cases.take(has_known_events(model, cases.histories, cases.starts, cases.ends))
    )
    if not len(split.validation):
        raise InputError("the bundle knows too few of this log's items to be refreshed; train a new one")
    skipped, popularity = (
        _skipped_share(cases.histories, parent),
        torch.from_numpy(split.train.item_counts()).float(),
    )
    log.info(
        f"refresh: of model {parent.version}, with {len(item_index) - len(parent.item_ids):,} new items; "
        f"its encoder skips {skipped:.1%} of the newest events"
    )
    if skipped > _RETRAIN_SHARE:
        log.warning("warning: so many events are on items that the encoder lacks that a retrain is due")
    include_seen = parent.rules.include_seen if settings.include_seen is None else settings.include_seen
    trainer = NextItemTrainer(
        "refresh",
        model.to(device),
        SoftmaxLoss(popularity.to(device), settings.negatives),
        split,
        settings,
        learning_rate=settings.learning_rate,
        include_seen=include_seen,
        outputs_only=True,
    )
    job = job_identity(histories, settings) | {"refresh": parent.version}
    trainer.run(settings.epochs, checkpoints.phase("refresh", job) if checkpoints else None)
    model, progress = trainer.best, asdict(trainer.progress)
    if history := parent.config.history:
        own_new_items = bool(parent.config.own_new_items)
        model = with_history_head(model, history, split, settings.seed, own_new_items).to(device)
        progress |= {"validation": trainer.judge(model)[1], "without_head": progress["validation"]}
    origin = {"model_version": parent.version, "new_items": len(item_index) - len(parent.item_ids)}
    record = {
        "refresh": origin | {"skipped_share": skipped, "encoder_time": encoder_time(parent)},
        "collective" if parent.config.codes else "full": {"settings": settings.record(), **progress},
    }
    rules = replace(parent.rules, include_seen=include_seen)
    return Bundle(model.cpu(), list(item_index), popularity, rules, record, content=parent.content), split


@torch.no_grad()
def _with_outputs(parent: Bundle, item_ids: list[str], histories: Histories, dropout: float) -> SequenceModel:
    """Without a history head. A new item starts where its content says, or else beside the rarest."""
    model = SequenceModel(replace(parent.config.without_head(), outputs=len(item_ids)), dropout)
    weights = {
        name: each for name, each in parent.model.state_dict().items() if not name.startswith("output_head.")
    }
    model.load_state_dict(weights, strict=False)
    known, vectors = parent.model.output_head.item_vectors, model.output_head.item_vectors
    vectors[: len(known)], vectors[len(known) :] = known, beside_the_rarest(known, parent.popularity)
    places = {item_id: place for place, item_id in enumerate(item_ids[len(known) :], len(known))}
    if (content := parent.content) and (listed := [i for i in histories.catalogue if i.item_id in places]):
        estimates = content.candidates(content.vocabulary.describe(listed)).outputs
        vectors[[places[item.item_id] for item in listed]] = estimates
    return model


def _skipped_share(past: Histories, parent: Bundle) -> float:
    """Of the events since the parent's, or else of all."""
    positions = past.positions()
    newer = positions[past.times[positions] > parent.training.get("last_time", 0)]
    return float(np.mean(past.items[newer if len(newer) else positions] >= parent.config.items))
