"""Predicting a user's next item, among all items."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.config import KINDS
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.data.splits import split_of
from ckv_offline.files.event_file import read_log
from ckv_offline.files.options import ReadOptions
from ckv_offline.metrics.ranks import gains
from ckv_offline.tasks.next_item import compression, evaluation, training
from ckv_offline.tasks.next_item.drift_reference import with_drift_reference
from ckv_offline.tasks.next_item.ranking import model_ranks
from ckv_offline.tasks.next_item.search_plan import with_search_plan
from ckv_offline.training.settings import Settings
from ckv_offline.training.task import Evaluation, ItemFile, Summary, Task

_DEVIATIONS = 2.0


class NextItemTask(Task[Histories, Settings]):
    name, settings, models = "next-item", Settings, KINDS
    predicts, metric = "the next item", "ndcg@10"

    train = staticmethod(training.train)
    distiller = staticmethod(compression.distiller)

    def read(self, events: Path, reading: ReadOptions, items: ItemFile | None = None) -> Histories:
        if items and items != ItemFile():
            raise InputError("--items and --category-col need --task click")
        return read_log(events, reading)

    def clearly_below(self, full: Bundle, compressed: Bundle, data: Histories, share: float) -> bool:
        cases = split_of(full, data).validation
        ranks, full_ranks = (model_ranks(b.model, cases, full.rules.include_seen) for b in (compressed, full))
        return clearly_below(ranks, full_ranks, share)

    def complete(self, bundle: Bundle, data: Histories) -> Bundle:
        return with_drift_reference(with_search_plan(bundle, data), data)

    def evaluate(
        self, bundle: Bundle, data: Histories, device: torch.device, how: Evaluation
    ) -> dict[str, Any]:
        return evaluation.evaluate(bundle, data, device, **vars(how))

    def summary(self, result: dict[str, Any], how: Evaluation) -> Summary:
        cases = f"{result['users']:,} users' last events"
        if result["after"]:
            cases = f"{result['cases']:,} events of {result['users']:,} users after {result['after']}"
        return Summary(
            f"{cases}, all items ranked, seen items {'kept' if result['include_seen'] else 'removed'}",
            [f"HR@{how.k}", f"NDCG@{how.k}"],
            ["model", "incumbent", "last_item_only", "popularity"],
            "misses",
        )


def clearly_below(ranks: Tensor, full_ranks: Tensor, share: float) -> bool:
    """A paired test on each user's NDCG@10. A model exactly at `share` fails it about one time in forty.

    The spread is measured about zero and not about the mean, so four users or fewer can never fail it.
    """
    margins = gains(ranks, 10) - share * gains(full_ranks, 10)
    return bool(margins.sum() < -_DEVIATIONS * margins.norm())


TASK = NextItemTask()
