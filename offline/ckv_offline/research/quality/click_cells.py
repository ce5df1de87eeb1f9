"""The click cells. Every model has seed 0, and every choice is made on validation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ckv_models.bundle import Bundle
from ckv_offline.metrics.clicks import metrics
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.quality import click_tables
from ckv_offline.research.quality.cells import Cell, Result, Suite
from ckv_offline.research.quality.click_models import ClickSubject
from ckv_offline.research.quality.click_scores import ClickTrial
from ckv_offline.research.quality.next_item_models import Int8, with_int8_cache
from ckv_offline.tasks.click.evaluation import click_model, figures
from ckv_offline.tasks.click.settings import ClickSettings

Measure = Callable[[ClickSubject, ArtifactCache], Result]


def _trial(subject: ClickSubject, artifacts: ArtifactCache) -> ClickTrial:
    return ClickTrial(artifacts, subject.full(artifacts), subject.log(artifacts))


def _described(artifacts: ArtifactCache, bundle: Bundle) -> Result:
    phase = next(
        bundle.training[name] for name in ("longer", "collective", "full") if name in bundle.training
    )
    return {
        "model_version": bundle.version,
        "adopted": artifacts.adopted(bundle),
        **{name: phase[name] for name in ("epochs", "best_epoch", "validation")},
        "fp16_bytes_per_event": bundle.config.full_kv_bytes_per_event,
        **artifacts.sizes(bundle),
    }


def _full(subject: ClickSubject, artifacts: ArtifactCache) -> Result:
    full, trial = subject.full(artifacts), _trial(subject, artifacts)
    return {
        **_described(artifacts, full),
        **trial.figures(trial.full),
        **trial.rivals(full),
        "history_hidden": metrics(trial.logits(full, history=False), trial.test),
    }


def _collective(subject: ClickSubject, artifacts: ArtifactCache) -> Result:
    bundle, trial = subject.compressed(artifacts, "collective"), _trial(subject, artifacts)
    logits = trial.logits(bundle)
    parts = {"by_length": trial.by_length(logits), "hard": trial.hard(logits)}
    return _described(artifacts, bundle) | trial.figures(logits) | parts


def _control(make: Callable[[ClickSubject, ArtifactCache], Bundle]) -> Measure:
    def measure(subject: ClickSubject, artifacts: ArtifactCache) -> Result:
        bundle, trial = make(subject, artifacts), _trial(subject, artifacts)
        return _described(artifacts, bundle) | trial.figures(trial.logits(bundle))

    return measure


def _compressed(variant: str, **changes: Any) -> tuple[str, Measure]:
    return variant, _control(lambda subject, artifacts: subject.compressed(artifacts, variant, **changes))


def _shared(**spec: int) -> list[dict[str, Any]]:
    return [{"keys": spec, "values": spec, "shared": True}]


def _popularity(subject: ClickSubject, artifacts: ArtifactCache) -> Result:
    trial = _trial(subject, artifacts)
    return {"bytes_per_event": 0, **trial.figures(trial.popularity)}


def _no_history(subject: ClickSubject, artifacts: ArtifactCache) -> Result:
    bundle = subject.trained(artifacts, "no-history", subject.log(artifacts).without_history())
    trial = _trial(subject, artifacts)
    figures = trial.figures(trial.logits(bundle, history=False))
    return {"bytes_per_event": 0, "validation": bundle.training["full"]["validation"], **figures}


def _clicks_only(subject: ClickSubject, artifacts: ArtifactCache) -> Result:
    other = replace(subject, settings=replace(subject.settings, non_clicks=False))
    bundle, trial = (
        other.trained(artifacts, "clicks-only", subject.log(artifacts)),
        _trial(subject, artifacts),
    )
    logits = trial.logits(bundle)
    in_lists = figures(logits, trial.test, click_model(bundle))["list_auc"]
    return _described(artifacts, bundle) | trial.figures(logits) | {"list_auc": in_lists}


def _int8(subject: ClickSubject, artifacts: ArtifactCache) -> Result:
    full, trial = subject.full(artifacts), _trial(subject, artifacts)
    return {
        "bytes_per_event": Int8().encode(torch.ones(2 * full.config.layers, full.config.kv_width)).nbytes
        + full.config.number_bytes,
        "fp16_bytes_per_event": full.config.full_kv_bytes_per_event,
        **trial.figures(trial.logits(with_int8_cache(full))),
    }


_PAIR: dict[str, Measure] = {"full": _full, "collective": _collective}
_DEFAULT = _PAIR | {"clicks-only": _clicks_only}
ALL_VARIANTS = _DEFAULT | dict(
    [
        ("popularity", _popularity),
        ("no-history", _no_history),
        ("int8", _int8),
        ("longer", _control(ClickSubject.longer)),
        _compressed("learned", codes=_shared(stages=3, private=1), budget=None),
        _compressed("k-means", codes=_shared(stages=3, private=1), budget=None, distill_epochs=0),
        _compressed("private-only", codes=_shared(stages=0, private=4), budget=None),
        _compressed("pool-only", codes=_shared(stages=4), budget=None),
    ]
)
_MODELS: dict[str, dict[str, Any]] = {
    "twin": {"model": "twin"},
    "sim-hard": {"model": "sim", "search": "hard"},
    "sim-soft": {"model": "sim"},
    "eta": {"model": "eta"},
    "sdim": {"model": "sdim"},
    "hstu": {"model": "hstu"},
}
# Short runs on samples, so that all the cells take about half an hour on one core.
_DATA = {
    "ml-100k": ClickSettings(epochs=5, patience=1),
    "kuairand-pure-2w": ClickSettings(epochs=4, patience=1),
    "ml-1m": ClickSettings(epochs=4, patience=1, epoch_impressions=160_000, holdout_users=300),
}
_DISTILLING = {"ml-1m": {"epoch_impressions": 80_000}}


def suite_of(plan: Sequence[tuple[ClickSubject, dict[str, Measure]]]) -> Suite:
    cells = [
        Cell(f"click/{subject.data}/{subject.name}/{variant}", partial(measure, subject))
        for subject, variants in plan
        for variant, measure in variants.items()
    ]
    return Suite("click", cells, click_tables.TABLES, click_tables.plot)


SUITE = suite_of(
    [
        (
            ClickSubject(data, name, replace(settings, budget=0.008, **model), _DISTILLING.get(data, {})),
            ALL_VARIANTS
            if f"click/{data}/{name}" == click_tables.CONTROLLED
            else _DEFAULT
            if name == "twin"
            else _PAIR,
        )
        for data, settings in _DATA.items()
        for name, model in _MODELS.items()
    ]
)
