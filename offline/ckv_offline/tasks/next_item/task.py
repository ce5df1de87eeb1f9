"""Predicting a user's next item, among all items."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.config import KINDS
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.data.splits import split_of
from ckv_offline.files.catalogue import read_catalogue
from ckv_offline.files.event_file import read_log
from ckv_offline.files.options import ReadOptions
from ckv_offline.metrics.ranks import gains
from ckv_offline.tasks.next_item import compression, counting, evaluation, training
from ckv_offline.tasks.next_item.catching_up import caught_up
from ckv_offline.tasks.next_item.content_model import with_content_model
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
    catch_up = staticmethod(caught_up)

    def read(self, events: Path, reading: ReadOptions, items: ItemFile | None = None) -> Histories:
        if items and items.category_col:
            raise InputError("--category-col needs --task click")
        catalogue = read_catalogue(items.path) if items and items.path else ()
        return replace(read_log(events, reading), catalogue=catalogue)

    def clearly_below(self, full: Bundle, compressed: Bundle, data: Histories, share: float) -> bool:
        cases = split_of(full, data).validation
        ranks, full_ranks = (model_ranks(b.model, cases, full.rules.include_seen) for b in (compressed, full))
        return clearly_below(ranks, full_ranks, share, cases.groups)

    def complete(self, bundle: Bundle, data: Histories) -> Bundle:
        return with_drift_reference(with_search_plan(with_content_model(bundle, data), data), data)

    def evaluate(
        self, bundle: Bundle, data: Histories, device: torch.device, how: Evaluation
    ) -> dict[str, Any]:
        return evaluation.evaluate(bundle, data, device, **vars(how))

    def summary(self, result: dict[str, Any], how: Evaluation) -> Summary:
        unit = "visits" if result["visits"] else "events"
        unit += f" of type {' or '.join(result['target_types'])}" if result["target_types"] else ""
        cases = f"{result['users']:,} users' last {unit}"
        if result["after"]:
            cases = f"{result['cases']:,} {unit} of {result['users']:,} users after {result['after']}"
        slices = {"repeats": result["repeats"], "new items, among new ones": result["new_to_user"]}
        if result["new_to_model"]["cases"]:
            slices["items that the model knows"] = result["known_to_model"]
            slices["items newer than the model"] = result["new_to_model"]
        slices |= {f"{band} earlier events": found for band, found in result["by_history_length"].items()}
        return Summary(
            f"{cases}, all items ranked, seen items {'kept' if result['include_seen'] else 'removed'}",
            [f"HR@{how.k}", f"NDCG@{how.k}"],
            ["model", "incumbent", "against", "last_item_only", "popularity", *counting.NAMES],
            "misses, unless a history head finds them in the user's own past",
            slices,
            [_against_counting(result["counting"], how.k)],
        )


def _against_counting(found: dict[str, Any], k: int) -> str:
    rival, difference, interval = found["best"].replace("_", " "), found["difference"], found["interval_95"]
    verdict = {
        "better": "The model beats counting",
        "worse": "Counting beats the model on this log",
        "no clear difference": "The model is not clearly better than counting",
        "too few users": "There are too few users to tell the model from counting",
    }[found["verdict"]]
    spread = f" (95% interval {interval[0]:+.4f} to {interval[1]:+.4f})" if interval else ""
    return f"{verdict}: NDCG@{k} is {difference:+.4f} against {rival}{spread}"


def clearly_below(ranks: Tensor, full_ranks: Tensor, share: float, groups: NDArray | None = None) -> bool:
    """A paired test on each user's NDCG@10. A model exactly at `share` fails it about one time in forty.

    The spread is measured about zero and not about the mean, so four users or fewer can never fail it.
    """
    margins = gains(ranks, 10, groups) - share * gains(full_ranks, 10, groups)
    return bool(margins.sum() < -_DEVIATIONS * margins.norm())


TASK = NextItemTask()
