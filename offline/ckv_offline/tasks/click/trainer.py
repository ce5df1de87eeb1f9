"""The click losses, and the training loop's share of the click task."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_models.click_blocks import CandidateQuery, SoftSIMBlock
from ckv_models.click_model import ClickModel
from ckv_models.sequence import KVTransform
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.metrics.clicks import metrics
from ckv_offline.tasks.click.logits import moving_logits
from ckv_offline.tasks.click.pieces import ClickBatch, Pieces
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.training import processes
from ckv_offline.training.missing_inputs import withheld
from ckv_offline.training.trainer import Trainer

_MIN_STEPS_PER_EPOCH = 50
_MIN_BATCH = 64
_CONTEXT_DROPOUT = 0.02  # So that a request may leave out its context.


class ClickLoss:
    """Log loss. With a teacher, it is against a blend of the teacher's probability and the label."""

    def __init__(self, settings: ClickSettings, teacher: ClickModel | None = None) -> None:
        self._settings, self._teacher = settings, teacher

    def __call__(self, model: ClickModel, batch: ClickBatch) -> Tensor:
        categories = model.categories
        model.categories = withheld(categories, self._settings.methods.category_dropout)
        if model.config.context:
            lost = torch.rand(batch.context.shape, device=model.device) < _CONTEXT_DROPOUT
            batch = replace(batch, context=batch.context.masked_fill(lost, 0))
        try:
            return batch.weight * self._loss(model, batch)
        finally:
            model.categories = categories

    def _loss(self, model: ClickModel, batch: ClickBatch) -> Tensor:
        wanted, terms = self._wanted(batch), []

        def log_loss(logits: Tensor) -> Tensor:
            return F.binary_cross_entropy_with_logits(logits[batch.real], wanted)

        def attend(layer: int, query: CandidateQuery) -> Tensor:
            block = model.readers[layer]
            if isinstance(block, SoftSIMBlock) and not self._teacher:
                terms.append(log_loss(model.base[batch.candidates] + block.mean_merit(query, layers[0])))
            return block.attend(query, layers[layer])

        cache = self._straight_through(model, terms) if model.config.codes else None
        layers = model.prefill(batch.history, batch.known, cache)
        return sum(terms, log_loss(model.predict(batch.candidates, attend, layers[0], batch.context)))

    @torch.no_grad()
    def _wanted(self, batch: ClickBatch) -> Tensor:
        labels, teacher = batch.clicked[batch.real].float(), self._teacher
        if not teacher:
            return labels
        taught = teacher.logits(batch.candidates, teacher.prefill(batch.history, batch.known), batch.context)
        return labels.lerp(taught[batch.real].sigmoid(), self._settings.teacher_weight)

    def _straight_through(self, model: ClickModel, terms: list[Tensor]) -> KVTransform:
        """Gradients reach both the pool and the projection, and a commitment term keeps them together."""
        weight = self._settings.commitment / (2 * model.config.layers)

        def passed(exact: Tensor, cached: Tensor) -> Tensor:
            terms.append(
                weight * F.mse_loss(cached, exact) / (exact.detach().var((0, 1), correction=0).mean() + 1e-3)
            )
            return cached + (exact - exact.detach())

        def cache(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            cached_key, cached_value = model.as_cached(layer, key, value)
            return passed(key, cached_key), passed(value, cached_value)

        return cache


class ClickTrainer(Trainer[ClickModel, ClickBatch]):
    headline = "auc"

    def __init__(
        self,
        name: str,
        model: ClickModel,
        known: Impressions,
        periods: Periods,
        settings: ClickSettings,
        teacher: ClickModel | None = None,
    ) -> None:
        """`known` is in the model's numbering."""
        rate = settings.distill_learning_rate if teacher else settings.learning_rate
        super().__init__(name, model, ClickLoss(settings, teacher), settings, learning_rate=rate)
        self.training = periods.training(known)
        self.validation = periods.validation(known, settings.holdout_users)
        self._most = min(settings.epoch_impressions or len(self.training), len(self.training))

    def _batches(self, rng: np.random.Generator) -> Pieces:
        size = min(self._settings.batch_events, max(self._most // _MIN_STEPS_PER_EPOCH, _MIN_BATCH))
        return Pieces(self.training, self.best, size, rng, self._most)

    def judge(self, candidate: ClickModel) -> tuple[float, dict[str, float]]:
        """By log loss: with few clicks AUC is noisy, and it cannot see a model grow overconfident."""
        figures = metrics(moving_logits(candidate, self.validation), self.validation)
        return math.exp(-figures["log_loss"]), figures

    def _own_share(self, batch: ClickBatch) -> tuple[ClickBatch, float]:
        part = batch.rows(processes.own_part(len(batch.real)))
        return part, float(part.real.sum() / batch.real.sum())
