"""The studies that probe a model or its log, each beside its control on three seeds."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, product
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels.layout import CodeSpec
from ckv_models.config import LayerCode
from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Histories
from ckv_offline.data.lookalikes import SIMILARITY
from ckv_offline.data.splits import split_of
from ckv_offline.metrics.intervals import Estimate
from ckv_offline.metrics.ranks import gains
from ckv_offline.metrics.seeds import SEEDS, Figures, SeededRow
from ckv_offline.research.ablations.context import AblationContext
from ckv_offline.research.ablations.scoring import score
from ckv_offline.research.artifacts import Saved
from ckv_offline.research.studies import automata as search
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.lookalikes import exact_duplicates
from ckv_offline.research.studies.options import StudyOptions
from ckv_offline.research.studies.pool_merging import shrunk
from ckv_offline.research.studies.rare_signals import LEAST_KEPT, Trials
from ckv_offline.tasks.next_item.compression import student_trainer
from ckv_offline.tasks.next_item.methods.merging import merged_start, sample_gradients
from ckv_offline.tasks.next_item.ranking import item_scores, target_ranks
from ckv_offline.tasks.next_item.training import train
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings

_SMALL = Settings(kv="full", width=32, window=50, epochs=8, learning_rate=6e-3, dropout=0.1)
_GROUPS, _SHILLS, _COPIES, _FILLERS, _SWAPPED = 3, 15, 3, 30, 3


@torch.no_grad()
def automata(context: AblationContext) -> Iterator[SeededRow]:
    def lengths(seed: int) -> list[float]:
        study, most = _study(context, seed), search.LONGEST
        models = search.Models(study)
        oracles, letters = [search.Oracle(models.answers) for _ in range(3)], len(models.items)
        search.learn(oracles[0], letters, study.rng())
        search.ask_at_random(oracles[1], letters, study.rng(), count := len(oracles[0].known))
        oracles[2]([*islice((x for n in range(1, most) for x in product(range(letters), repeat=n)), count)])
        return [fmean([*map(len, x.partings()), *[most + 1] * 10][:10]) for x in oracles]

    ours, *others = zip(*map(lengths, SEEDS), strict=True)
    for name, theirs in zip(("random histories", "every history, shortest first"), others, strict=True):
        aim = Figures("length of the ten shortest partings", ours, theirs, lower_is_better=True)
        yield SeededRow("Study `automata`", name, f"default code, {search.QUERIES:,} queries each", aim)


def lookalikes(context: AblationContext) -> Iterator[SeededRow]:
    real = context.split.validation.histories

    def trained(seed: int, ours: bool) -> Saved:
        log, pushed = with_shills(real, np.random.default_rng(seed))
        log = log if ours else log.without(exact_duplicates(log))
        settings = replace(_SMALL, seed=seed, methods=Methods(lookalikes=SIMILARITY * ours))
        bundle = train(log, settings, torch.device("cpu"))
        cases = split_of(bundle, log).validation
        honest = np.isin(cases.histories.user_ids, real.user_ids)
        cases = cases.take(honest[cases.users] & (cases.users % (len(cases) // 2000 + 1) == 0))
        scores = item_scores(
            bundle.model, cases.histories, cases.starts, cases.ends, cases.histories.times[cases.targets]
        )
        ranks = target_ranks(scores, cases, slice(None), bundle.rules.include_seen)  # Filters `scores` too.
        shown = (scores.topk(10).indices == bundle.item_index.get(pushed, -1)).any(1).float().mean()
        left = {"shills_left": int((~honest).sum()), "others_lost": len(real.starts) - int(honest.sum())}
        return {}, {"shown": float(shown), "ndcg": float(gains(ranks, 10, cases.groups).mean()), **left}

    runs = {
        side: [
            context.saved(f"shills-{side}{n}", _SMALL.record(), partial(trained, n, side == "ours"))[1]
            for n in SEEDS
        ]
        for side in ("ours", "control")
    }
    shown, ndcg = ([[run[key] for run in each] for each in runs.values()] for key in ("shown", "ndcg"))
    aim = Figures("top tens with the pushed item", shown[0], shown[1], lower_is_better=True)
    guard = Figures("NDCG@10", ndcg[0], ndcg[1], lower_is_better=False)
    setup = f"{_GROUPS * _SHILLS} synthetic shills"
    yield SeededRow("Study `lookalikes`", "dropping exact duplicates", setup, aim, guard, runs)


def with_shills(log: Histories, rng: np.random.Generator) -> tuple[Histories, str]:
    """Each group pushes one little-known item, amid its own list of others. Most members vary the list."""
    counts, rows = log.item_counts(), []
    pushed = rng.choice(np.argsort(counts, kind="stable")[len(counts) // 4 : len(counts) // 2])
    for _ in range(_GROUPS):
        fillers = rng.choice(len(counts), _FILLERS, replace=False, p=counts / counts.sum())
        for member in range(_SHILLS):
            own = rng.choice(len(counts), _SWAPPED * (member >= _COPIES), p=counts / counts.sum())
            rows.append(rng.permutation([*rng.permutation(fillers)[len(own) :], *own, pushed]))
    items, ends = np.concatenate(rows, dtype=np.int32), len(log.items) + np.cumsum([*map(len, rows)])
    times = log.times.max() + 1_000_000 * np.arange(len(items)) * log.times.any()
    items, times = np.append(log.items, items), np.append(log.times, times)
    starts, ends = np.append(log.starts, ends - _FILLERS - 1), np.append(log.ends, ends)
    users = [*log.user_ids, *(f"synthetic shill {n}" for n in range(len(rows)))]
    return Histories(users, log.item_ids, items, times, starts, ends), log.item_ids[pushed]


@torch.no_grad()
def rare_signals(context: AblationContext) -> Iterator[SeededRow]:
    """Eight models: four codes above the first layer, each sound, and with that layer's rare items erased."""

    def right(seed: int) -> tuple[float, float, list[tuple[Estimate, float]]]:
        study = _study(context, seed)
        trials, (first, *upper) = Trials(study, study.rng()), study.default.codes
        small = [LayerCode(spec, spec) for spec in (CodeSpec(2), CodeSpec(1, 64), CodeSpec(1, 16))]
        sound = [study.start((first, *codes)) for codes in (upper, *([x] * len(upper) for x in small))]
        models = [*sound, *(erased(model, trials.rare) for model in sound)]
        found = [(trials.kept(model), trials.mean_error(model)) for model in models]
        damaged, errors = np.arange(len(models)) >= len(sound), np.array([error for _, error in found])
        ours = np.mean([kept.high < LEAST_KEPT for kept, _ in found] == damaged)
        return float(ours), float(max(np.mean((errors >= cut) == damaged) for cut in errors)), found

    ours, control, found = zip(*map(right, SEEDS), strict=True)
    aim = Figures("right verdicts", ours, control, lower_is_better=False)
    names = "Study `rare_signals`", "mean error, at its best threshold", "synthetic damage to 4 of 8 models"
    yield SeededRow(*names, aim, None, {"kept_and_kl": found})


def erased(model: SequenceModel, items: NDArray) -> SequenceModel:
    """A copy whose first layer caches the mean key and value for `items`."""

    def cache(events: Tensor, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if not layer:
            lost = torch.isin(events % model.config.items, torch.from_numpy(items))[..., None]
            key, value = (torch.where(lost, mean, x) for mean, x in zip(means, (key, value), strict=True))
        return model.as_cached(layer, key, value)

    means, damaged = [x.mean(0) for x in model.first_layer(torch.from_numpy(items))], copy.deepcopy(model)
    damaged.register_forward_pre_hook(
        lambda _, x, named: (x, named | {"cache": partial(cache, x[0])}), with_kwargs=True
    )
    return damaged


def pool_merging(context: AblationContext) -> Iterator[SeededRow]:
    """The large pools are halved, and each model is distilled."""

    def distilled(seed: int, factor: float, fisher: bool) -> tuple[SequenceModel, dict]:
        full, settings = context.full, replace(context.settings, seed=seed)
        sampled = sample_gradients(full.model, context.split.train, StudyOptions.sample, seed)
        codes = shrunk(context.study, 2)
        student = merged_start(full.model, codes, sampled, factor, seed, settings.distill_dropout, fisher)
        torch.manual_seed(seed)
        trainer = student_trainer(full, student, context.split, settings, keep_last=True)
        trainer.run(settings.distill_epochs, anneal=True)
        return trainer.best, {}

    def figures(*how: Any) -> list[tuple[float, ...]]:
        runs = (
            context.outcome(
                f"merged{n}-{how[0]}-{how[1]}", context.settings.record(), partial(distilled, n, *how)
            )
            for n in SEEDS
        )
        scores = (score(context, run, "validation") for run in runs)
        return [*zip(*((float(x.divergence.mean()), float(x.ndcg.mean())) for x in scores), strict=True)]

    ours = figures(2, True)
    for name, theirs in ("Euclidean merging", figures(2, False)), ("k-means at that size", figures(1, False)):
        aim, guard = Figures("KL", ours[0], theirs[0], True), Figures("NDCG@10", ours[1], theirs[1], False)
        yield SeededRow("Study `pool_merging`", name, "large pools halved", aim, guard)


def _study(context: AblationContext, seed: int) -> StudyContext:
    return StudyContext(context.full, context.split.train, StudyOptions(seed=seed))
