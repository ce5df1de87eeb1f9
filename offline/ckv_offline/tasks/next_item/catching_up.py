"""The last step for a model to serve: learning from the newest events, which validation held out."""

import copy
import logging
from dataclasses import replace

import numpy as np
import torch

from ckv_models.bundle import Bundle
from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Histories, Split
from ckv_offline.data.splits import Holdout, split_of
from ckv_offline.tasks.next_item.history_head import learn_from
from ckv_offline.tasks.next_item.objectives import Distillation, SoftmaxLoss
from ckv_offline.tasks.next_item.trainer import NextItemTrainer
from ckv_offline.training.settings import Settings

log = logging.getLogger(__name__)

_EPOCHS = 2
_CONTEXT = 32  # Older events, before each user's held-out ones.


class _Unjudged(NextItemTrainer):
    """Nothing is left to validate on."""

    def _validate(self) -> str:
        self.best, self.progress.best_epoch = (
            copy.deepcopy(self._average).round_weights(),
            self.progress.epochs,
        )
        return "not validated" if self.progress.epochs else "the weights that validation chose"


def _has_nothing_to_learn(bundle: Bundle) -> bool:
    """A refresh with no new item, which every validated epoch made worse. So would an unvalidated one."""
    origin = bundle.training.get("refresh")
    progress = bundle.training.get("collective") or bundle.training.get("full") or {}
    return bool(origin and not origin["new_items"] and progress.get("best_epoch") == 0)


def caught_up(bundle: Bundle, data: Histories, settings: Settings, device: torch.device) -> Bundle:
    """Leave-one-out keeps its events hidden, since its test lies beyond them."""
    if Holdout.of(bundle).kind != "time" or bundle.training.get("caught_up"):
        return bundle
    split = split_of(bundle, data, whole=True)
    past, train = split.validation.histories, split.train
    popularity = torch.from_numpy(past.item_counts()[: len(bundle.item_ids)]).float()
    held = past.ends - train.ends
    log.info(f"train: learning from the {held.sum():,} newest events too, which were held out")
    newest = replace(
        past,
        starts=np.where(held > 0, np.maximum(past.starts, train.ends - _CONTEXT), past.ends),
    )
    model = SequenceModel(bundle.config, settings.distill_dropout)
    model.load_state_dict(bundle.model.state_dict())
    # The paper's pools need their own loss, and with no distillation pools are to stay as they started.
    codes = () if bundle.config.outputs else bundle.config.codes or ()
    trainable = not codes or (settings.distill_epochs and all(code.router == "nearest" for code in codes))
    if trainable and not _has_nothing_to_learn(bundle):
        loss = SoftmaxLoss(popularity.to(device), settings.negatives)
        trainer = _Unjudged(
            "catch up",
            model.to(device),
            Distillation(loss, model, 0.0, settings.commitment) if codes else loss,
            Split(newest, split.validation, split.test),
            settings,
            learning_rate=settings.distill_learning_rate,
            include_seen=bundle.rules.include_seen,
            outputs_only=bool(bundle.config.outputs),
        )
        trainer.run(_EPOCHS, anneal=True)
        model = trainer.best.cpu()
    if bundle.config.history:
        torch.manual_seed(settings.seed)
        learn_from(past, model.eval().requires_grad_(False), np.random.default_rng(settings.seed))
    training = bundle.training | {"caught_up": True}
    return replace(bundle, model=model.eval().requires_grad_(False), popularity=popularity, training=training)
