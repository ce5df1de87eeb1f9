"""Predicting whether a user clicks an item that they are shown."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ckv_models.bundle import Bundle
from ckv_models.config import CLICK_KINDS
from ckv_models.errors import InputError
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.files.categories import read_categories
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions
from ckv_offline.metrics.clicks import auc_interval
from ckv_offline.tasks.click import compression, evaluation, training
from ckv_offline.tasks.click.evaluation import click_model
from ckv_offline.tasks.click.logits import moving_logits
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.training.task import Evaluation, ItemFile, Summary, Task

log = logging.getLogger(__name__)


class ClickTask(Task[Impressions, ClickSettings]):
    name, settings, models = "click", ClickSettings, CLICK_KINDS
    predicts, metric, chance = "clicks", "auc", 0.5

    train = staticmethod(training.train)
    teacher_for = staticmethod(compression.teacher_for)
    distiller = staticmethod(compression.distiller)

    def read(self, events: Path, reading: ReadOptions, items: ItemFile | None = None) -> Impressions:
        listed = read_categories(items.path, items.category_col) if items and items.path else None
        with read_events(events, replace(reading, needs_label=True)) as file:
            found = file.impressions(items.category_col if items and not listed else "none")
            log.info(file.summary.describe())
        others = len(found) - int(found.clicked.sum())
        log.info(
            f"  impressions:     {len(found):,}: those clicks, and {others:,} rows skipped for their label"
        )
        if items and listed and listed.keys().isdisjoint(found.clicks.item_ids):
            raise InputError(f"{items.path} names none of the log's items")
        return replace(found, categories=listed or found.categories)

    def clearly_below(self, full: Bundle, compressed: Bundle, data: Impressions, share: float) -> bool:
        record, known = compressed.training["collective"], data.known_to(full.item_index)
        if full.config.non_clicks != compressed.config.non_clicks:  # Its teacher was another model.
            return False
        held = Periods.of(full, known).validation(known, record["settings"]["holdout_users"])
        new, old = (moving_logits(click_model(bundle), held) for bundle in (compressed, full))
        allowed = (1 - share) * max(0.0, record["full_validation"]["auc"] - self.chance)
        return bool(auc_interval(new, old, held)[1] < -allowed)

    def evaluate(
        self, bundle: Bundle, data: Impressions, device: torch.device, how: Evaluation
    ) -> dict[str, Any]:
        return evaluation.evaluate(
            bundle, data, device, after=how.after, incumbent=how.incumbent, max_drop=how.max_drop
        )

    def summary(self, result: dict[str, Any], how: Evaluation) -> Summary:
        cases = f"{result['cases']:,} impressions of {result['users']:,} users after {result['after']}"
        return Summary(
            f"{cases}, {result['click_rate']:.1%} of them clicks",
            ["AUC", "GAUC", "Log loss", "List AUC"],
            ["model", "incumbent", "regression", "no_history", "popularity"],
            "they get the mean click rate",
        )


TASK = ClickTask()
