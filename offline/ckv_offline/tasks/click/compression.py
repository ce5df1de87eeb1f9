"""The student that a click model is distilled into, and its trainer."""

import logging
from dataclasses import replace

import numpy as np
import torch

from ckv_models.bundle import Bundle
from ckv_models.click_model import ClickModel
from ckv_models.config import BY_ID, LayerCode
from ckv_models.errors import InputError
from ckv_offline.compression.pool_start import LayerSample, start_collective
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.tasks.click.evaluation import click_model
from ckv_offline.tasks.click.pieces import Pieces
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.tasks.click.trainer import ClickTrainer
from ckv_offline.tasks.click.training import train
from ckv_offline.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_SAMPLED_EVENTS = 16_384


class _Lossless(ClickTrainer):
    """A student that already gives its teacher's answers has nothing to learn."""

    def run(self, epochs: int, checkpoint: Checkpoint | None = None, *, anneal: bool = False) -> None:
        super().run(0)


def teacher_for(full: Bundle, data: Impressions, settings: ClickSettings, device: torch.device) -> Bundle:
    """`full`, unless the budget has room only for a cache without the events' numbers."""
    try:
        codes = settings.layer_codes(full.config)
    except InputError:
        if settings.non_clicks or not full.config.non_clicks:
            raise
        settings.layer_codes(replace(full.config, non_clicks=None))
        log.warning(
            "warning: the budget has no room for the events' outcomes, so training again on clicks alone"
        )
        original = ClickSettings.recorded(full.training["full"]["settings"])
        return train(data, replace(original, kv="full", non_clicks=False), device, parent=full)
    if codes[0] == BY_ID != replace(settings, budget=None).layer_codes(full.config)[0]:
        log.warning("warning: to fit the budget, the first layer has no code, and is computed from the ids")
    return full


def distiller(
    full: Bundle, data: Impressions, codes: tuple[LayerCode, ...], settings: ClickSettings
) -> ClickTrainer:
    teacher, periods, known = click_model(full), Periods.of(full, data), data.known_to(full.item_index)
    samples = _sample(teacher, periods.training(known), settings.seed)
    student = start_collective(teacher, codes, samples, settings.seed, settings.distill_dropout)
    assert isinstance(student, ClickModel)
    return (_Lossless if codes == (BY_ID,) else ClickTrainer)(
        "distil", student, known, periods, settings, teacher
    )


@torch.no_grad()
def _sample(model: ClickModel, training: Impressions, seed: int) -> list[LayerSample]:
    """For each layer, from events of the training histories."""
    rng, kept, events = np.random.default_rng(seed), [], 0
    for batch in Pieces(training, model, 1024, rng):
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
