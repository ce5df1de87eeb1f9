"""The optimisation loop for next-item prediction, which training and distillation share."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Histories, Split
from ckv_offline.metrics.ranks import gains, metrics
from ckv_offline.tasks.next_item.batches import Epoch, TrainingBatch
from ckv_offline.tasks.next_item.ranking import ranks_by
from ckv_offline.training import processes
from ckv_offline.training.settings import Settings
from ckv_offline.training.trainer import Trainer

Objective = Callable[[SequenceModel, TrainingBatch], Tensor]

_MIN_STEPS_PER_EPOCH = 50
_MIN_BATCH_EVENTS = 256


class NextItemTrainer(Trainer[SequenceModel, TrainingBatch]):
    headline = "ndcg@10"
    augmented: Callable[[np.random.Generator], Histories] | None = None  # Gives each epoch's histories.

    def __init__(
        self,
        name: str,
        model: SequenceModel,
        objective: Objective,
        split: Split,
        settings: Settings,
        *,
        learning_rate: float,
        include_seen: bool,
        keep_last: bool = False,
        outputs_only: bool = False,
        muon: bool = False,
    ) -> None:
        how = {"keep_last": keep_last, "outputs_only": outputs_only, "muon": muon}
        super().__init__(name, model, objective, settings, learning_rate=learning_rate, **how)
        self._split, self._include_seen = split, include_seen

    def _batches(self, rng: np.random.Generator) -> Epoch:
        train, model = self._split.train, self._model
        tokens = max(int(train.lengths.sum()) // _MIN_STEPS_PER_EPOCH, _MIN_BATCH_EVENTS)
        tokens = min(self._settings.batch_events, tokens)
        train = self.augmented(rng) if self.augmented else train
        return Epoch(train, model.config.window, tokens, rng, model.device, model.config.items)

    def _own_share(self, batch: TrainingBatch) -> tuple[TrainingBatch, float]:
        share = batch.rows(processes.own_part(len(batch.items)))
        return share, len(share.targets) / max(len(batch.targets), 1)

    def judge(self, candidate: SequenceModel) -> tuple[float, dict[str, float]]:
        cases = self._split.validation
        mine = cases.take(processes.own_part(len(cases)))
        own = [ranks_by(candidate, mine, self._include_seen)] if len(mine) else []
        ranks, unseen = map(
            torch.cat, zip(*(found for each in processes.from_all(own) for found in each), strict=True)
        )
        # NDCG over the whole list picks the best epoch: it moves with NDCG@10, with less noise.
        score = gains(ranks, groups=cases.groups).mean().item()
        if candidate.config.history:  # Its repeats hardly depend on the cache, and would drown out the rest.
            score += gains(unseen, groups=cases.groups).mean().item()
        return score, metrics(ranks, groups=cases.groups)
