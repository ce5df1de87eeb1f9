"""The next-item cells. Every model has seed 0, and every choice is made on validation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ckv_models.bundle import Bundle
from ckv_offline.metrics.ranks import metrics
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.quality import next_item_tables
from ckv_offline.research.quality.cells import Cell, Result, Suite
from ckv_offline.research.quality.next_item_models import Int8, Subject, with_int8_cache
from ckv_offline.research.quality.next_item_scores import Trial
from ckv_offline.training.settings import Settings

Measure = Callable[[Subject, ArtifactCache], Result]

# The peak and balance weights that the paper's recipe is tried with.
_PAPER_WEIGHTS = ((0.1, 0.1), (0.01, 1.0))


def _described(subject: Subject, artifacts: ArtifactCache, bundle: Bundle) -> Result:
    phase = next(
        bundle.training[name] for name in ("longer", "collective", "full") if name in bundle.training
    )
    trial = _trial(subject, artifacts)
    return {
        "model_version": bundle.version,
        "adopted": artifacts.adopted(bundle),
        "epochs": phase["epochs"],
        "best_epoch": phase["best_epoch"],
        "validation": phase["validation"],
        "fp16_bytes_per_event": bundle.config.full_kv_bytes_per_event,
        **artifacts.sizes(bundle),
        **trial.figures(trial.ranks(bundle)),
    }


def _trial(subject: Subject, artifacts: ArtifactCache) -> Trial:
    return Trial(artifacts, subject.full(artifacts), subject.log(artifacts))


def _full(subject: Subject, artifacts: ArtifactCache) -> Result:
    trial = _trial(subject, artifacts)
    baselines = {"last_item_only": trial.last_item, "popularity": trial.popularity}
    return {
        **_described(subject, artifacts, subject.full(artifacts)),
        **{name: metrics(torch.from_numpy(ranks)) for name, ranks in baselines.items()},
    }


def _compressed(variant: str, **changes: Any) -> tuple[str, Measure]:
    def measure(subject: Subject, artifacts: ArtifactCache) -> Result:
        return _described(subject, artifacts, subject.compressed(artifacts, variant, **changes))

    return variant, measure


def _in_every_layer(**spec: int) -> list[dict[str, Any]]:
    return [{"keys": spec, "values": spec}]


def _longer(subject: Subject, artifacts: ArtifactCache) -> Result:
    return _described(subject, artifacts, subject.longer(artifacts))


def _no_history(subject: Subject, artifacts: ArtifactCache) -> Result:
    bundle = subject.trained(artifacts, "no-history", kv="full", window=1)
    return _described(subject, artifacts, bundle) | {"bytes_per_event": 0}


def _popularity(subject: Subject, artifacts: ArtifactCache) -> Result:
    trial = _trial(subject, artifacts)
    return {"bytes_per_event": 0, **trial.figures(trial.popularity)}


def _int8(subject: Subject, artifacts: ArtifactCache) -> Result:
    full, trial = subject.full(artifacts), _trial(subject, artifacts)
    return {
        "bytes_per_event": Int8().encode(torch.ones(2 * full.config.layers, full.config.width)).nbytes,
        "fp16_bytes_per_event": full.config.full_kv_bytes_per_event,
        **trial.figures(trial.ranks(with_int8_cache(full))),
    }


def _paper_recipe(subject: Subject, artifacts: ArtifactCache) -> Result:
    """Each try gets as many epochs as the default took in all. Only the best on validation is tested."""
    epochs = subject.full(artifacts).training["full"]["epochs"] + subject.settings.distill_epochs
    tries = [
        subject.trained(
            artifacts,
            f"paper-recipe-{peak:g}-{balance:g}",
            recipe="paper",
            epochs=epochs,
            peak_weight=peak,
            balance_weight=balance,
        )
        for peak, balance in _PAPER_WEIGHTS
    ]
    best = max(tries, key=lambda bundle: bundle.training["collective"]["best_score"])
    tried = [
        {"peak_weight": peak, "balance_weight": balance, **bundle.training["collective"]["validation"]}
        | {"chosen": bundle is best}
        for (peak, balance), bundle in zip(_PAPER_WEIGHTS, tries, strict=True)
    ]
    return _described(subject, artifacts, best) | {"tried": tried}


_PAIR = dict([("full", _full), _compressed("collective")])
_HALF = dict([_compressed("half", budget=0.004)])
_CONTROLS = dict(
    [
        ("popularity", _popularity),
        ("no-history", _no_history),
        ("int8", _int8),
        ("longer", _longer),
        _compressed("private-only", codes=_in_every_layer(stages=0, private=2)),
        _compressed("pool-only", codes=_in_every_layer(stages=2)),
        _compressed("paper-code", code="paper"),
        ("paper-recipe", _paper_recipe),
    ]
)
ALL_VARIANTS = _PAIR | _HALF | _CONTROLS
_PLAN = (
    (Subject("ml-1m", "sasrec", Settings(epochs=20)), _PAIR | _HALF),
    (Subject("ml-1m", "hstu", Settings(model="hstu", epochs=5, distill_epochs=1)), _PAIR),
    (Subject("ml-100k", "sasrec"), ALL_VARIANTS),
    (Subject("ml-100k", "hstu", Settings(model="hstu")), _PAIR),
    (Subject("amazon-beauty", "sasrec"), _PAIR),
    (Subject("amazon-beauty", "hstu", Settings(model="hstu", epochs=12)), _PAIR),
    (Subject("ml-100k", "hstu-by-time", Settings(model="hstu", split="time", until="1998-04-01")), _PAIR),
)


def suite_of(plan: Sequence[tuple[Subject, dict[str, Measure]]]) -> Suite:
    cells = [
        Cell(f"next-item/{subject.data}/{subject.name}/{variant}", partial(measure, subject))
        for subject, variants in plan
        for variant, measure in variants.items()
    ]
    return Suite("next-item", cells, next_item_tables.TABLES, next_item_tables.plot)


SUITE = suite_of(_PLAN)
