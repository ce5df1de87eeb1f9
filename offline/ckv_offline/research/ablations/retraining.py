"""The ablations that train afresh for each seed, with the settings that the bundle was trained with."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from ckv_models.bundle import Bundle
from ckv_offline.data.histories import Cases, Histories
from ckv_offline.metrics.ranks import metrics
from ckv_offline.metrics.seeds import SEEDS, Figures, SeededRow
from ckv_offline.research.ablations.context import AblationContext
from ckv_offline.research.artifacts import Saved
from ckv_offline.tasks.next_item.content_model import with_content_model
from ckv_offline.tasks.next_item.new_items import with_new_items
from ckv_offline.tasks.next_item.ranking import has_known_events, ranks_by
from ckv_offline.tasks.next_item.training import train
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings


def augment(context: AblationContext) -> Iterator[SeededRow]:
    def run(seed: int, kind: str) -> Saved:
        methods = Methods(augment=True, augment_kind=kind) if kind else Methods()
        return {}, _trained(context, context.histories, seed=seed, methods=methods).training["full"]

    runs = {
        kind: [context.saved(f"augment-{kind}-{seed}", {}, partial(run, seed, kind))[1] for seed in SEEDS]
        for kind in ("energy", "crop", "")
    }
    names = {"energy": "`augment`", "crop": "cropping and masking", "": "no augmentation"}
    for pair in (("energy", "crop"), ("energy", ""), ("crop", "")):
        ours, control = ([each["validation"]["ndcg@10"] for each in runs[kind]] for kind in pair)
        facts = {"best_epochs": [[each["best_epoch"] for each in runs[kind]] for kind in pair]}
        aim = Figures("NDCG@10", ours, control, lower_is_better=False)
        yield SeededRow(
            names[pair[0]], names[pair[1]], f"width {context.full.config.width}", aim, None, facts
        )


def taxonomy(context: AblationContext) -> Iterator[SeededRow]:
    """Each seed keeps a tenth of the items from training. Their events are the cases, ranked among them."""
    if not (paths := context.histories.catalogue):
        return
    levels = [item._replace(tags=tuple(p for tag in item.tags or () for p in _levels(tag))) for item in paths]
    catalogues = {"a tag for the whole path": paths, "a tag for each level": levels}

    def run(seed: int) -> Saved:
        log = context.split.train
        held = np.random.default_rng(seed).random(len(log.item_ids)) < 0.1
        rest = log.keeping(~held[log.items])[0]
        bundle, found = _trained(context, rest, seed=seed, split="time"), {}
        for name, catalogue in catalogues.items():
            both = (
                with_content_model(bundle, replace(rest, catalogue=catalogue), on) for on in (True, False)
            )
            found[name] = [_among_new(each, replace(log, catalogue=catalogue)) for each in both]
        return {}, found

    job = {"items": zlib.crc32(repr(paths).encode())}
    runs = [context.saved(f"taxonomy-{seed}", job, partial(run, seed))[1] for seed in SEEDS]
    for name in catalogues:
        ours, control = zip(*(each[name] for each in runs), strict=True)
        aim = Figures("NDCG@10 among new items", ours, control, lower_is_better=False)
        yield SeededRow("`taxonomy`", name, f"width {context.full.config.width}", aim)


def _levels(tag: str) -> Iterator[str]:
    return accumulate(tag.replace(">", "/").split("/"), "{}/{}".format)


def _trained(context: AblationContext, log: Histories, **changes: Any) -> Bundle:
    recorded = context.full.training["full"]["settings"] | {"methods": Methods()}
    return train(replace(log, catalogue=()), Settings(**recorded | changes), torch.device("cpu"))


def _among_new(bundle: Bundle, log: Histories) -> float:
    (log, new), own = with_new_items(bundle, log), len(bundle.item_ids)
    assert new
    fresh = log.items[log.positions()] >= own
    cases = Cases(log, np.repeat(np.arange(len(log.starts)), log.lengths)[fresh], log.positions()[fresh])
    cases = cases.take(has_known_events(bundle.model, log, cases.starts, cases.ends))
    known = torch.arange(own)
    ranks = ranks_by(
        bundle.model, cases, False, added=lambda *given: new(*given).index_fill_(1, known, -torch.inf)
    )
    return metrics(ranks.unseen, 10, cases.groups)["ndcg@10"]
