"""Turning a click model with a full cache into one with a collective cache."""

import logging
from dataclasses import asdict, replace

import numpy as np
import torch

from ckv_models.bundle import Bundle
from ckv_models.click_model import ClickModel
from ckv_models.errors import InputError
from ckv_models.pool import Pool
from ckv_offline.compression.pool_start import fit_pool
from ckv_offline.compression.shared_start import fit_shared_keys
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.metrics.clicks import metrics
from ckv_offline.tasks.click.evaluation import click_model, model_logits
from ckv_offline.tasks.click.pieces import Pieces
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.tasks.click.trainer import ClickTrainer
from ckv_offline.tasks.click.training import click_job
from ckv_offline.tasks.next_item.activations import LayerSample
from ckv_offline.training.checkpoint import Checkpoints

log = logging.getLogger(__name__)

_SAMPLED_EVENTS = 16_384


def compress(
    full: Bundle,
    impressions: Impressions,
    settings: ClickSettings,
    device: torch.device,
    checkpoints: Checkpoints | None = None,
) -> Bundle:
    """Starts the pools with k-means, then distils the whole model from `full`."""
    if full.config.codes is not None:
        raise InputError("this bundle is already compressed; compress one trained with --kv full")
    config = replace(full.config, codes=settings.layer_codes(full.config))
    teacher, periods = click_model(full).to(device).eval(), Periods.of(full, impressions)
    known = impressions.known_to(full.item_index)

    log.info("compress: starting the pools with k-means")
    torch.manual_seed(settings.seed)
    model = ClickModel(config, settings.distill_dropout)
    model.load_state_dict(teacher.state_dict(), strict=False)
    samples = _sample(teacher, periods.training(known), settings.seed)
    for block, sample in zip(model.blocks, samples, strict=True):
        assert isinstance(block.keys, Pool) and isinstance(block.values, Pool)
        fit_pool(block.values, sample.value, settings.seed)
        if block.shares_code:
            fit_shared_keys(block.keys, block.values, sample, None)
        else:
            fit_pool(block.keys, sample.key, settings.seed)

    trainer = ClickTrainer("distil", model.to(device), known, periods, settings, teacher)
    job = {"teacher": full.version, **click_job(impressions, settings)}
    checkpoint = checkpoints.phase("distil", job) if checkpoints else None
    trainer.run(settings.distill_epochs, checkpoint, anneal=True)
    before = metrics(model_logits(teacher, trainer.validation), trainer.validation)
    log.info(
        "compress: validation AUC is %.4f, and %.4f with the full cache",
        *(trainer.progress.validation["auc"], before["auc"]),
    )
    record = {"settings": settings.record(), **asdict(trainer.progress), "full_validation": before}
    return replace(full, model=trainer.best.cpu(), training={**full.training, "collective": record})


@torch.no_grad()
def _sample(model: ClickModel, training: Impressions, seed: int) -> list[LayerSample]:
    """For each layer, from events of the training histories."""
    rng, kept, events = np.random.default_rng(seed), [], 0
    for batch in Pieces(training, model.config, 1024, model.device, rng):
        layers = model.prefill(batch.history, batch.known)
        held = torch.arange(batch.history.shape[1], device=batch.known.device) < batch.known[:, -1:]
        kept.append([vectors[held].cpu() for kv in layers for vectors in (kv.key, kv.value)])
        if (events := events + len(kept[-1][0])) >= 4 * _SAMPLED_EVENTS:
            break
    if not events:
        raise InputError(
            "no impression in the training period follows a click, so there is nothing to compress"
        )
    chosen = torch.from_numpy(rng.permutation(events)[:_SAMPLED_EVENTS])
    joined = [torch.cat(parts)[chosen] for parts in zip(*kept, strict=True)]
    # A sample of events misses the rarer items, so the first layer's has each of those once too.
    items = torch.from_numpy(rng.permutation(model.config.items)[:_SAMPLED_EVENTS])
    for side, vectors in enumerate(model.first_layer(items)):
        joined[side] = torch.cat((joined[side], vectors.cpu()))
    return [LayerSample(*pair) for pair in zip(joined[0::2], joined[1::2], strict=True)]
