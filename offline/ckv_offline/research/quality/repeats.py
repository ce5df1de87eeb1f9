"""The cells for logs with repeats: the model against counting, and what a long history is worth."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.pool import HalfPrecision
from ckv_offline.data.splits import split_of
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.quality import repeats_tables
from ckv_offline.research.quality.cells import Cell, Result, Suite
from ckv_offline.research.quality.next_item_models import Subject
from ckv_offline.tasks.next_item.evaluation import evaluate
from ckv_offline.tasks.next_item.history_head import with_history_head
from ckv_offline.training.settings import Settings

Measure = Callable[[ArtifactCache], Result]

_CALIBRATION_ITEMS = 4096
_LEVELS = {1: (-0.798, 0.798), 2: (-1.510, -0.453, 0.453, 1.510)}  # Lloyd and Max's, for a unit normal.


class LowBits(HalfPrecision):
    """A baseline: a few bits for each value about its channel's mean, and an fp16 scale for each vector."""

    def __init__(self, bits: int, sample: Tensor) -> None:
        super().__init__()
        self._levels, self._mean, self._spread = (
            torch.tensor(_LEVELS[bits]),
            sample.mean(0),
            sample.std(0) + 1e-6,
        )

    def forward(self, vectors: Tensor) -> Tensor:
        levels, mean, spread = (x.to(vectors) for x in (self._levels, self._mean, self._spread))
        unit = (vectors - mean) / spread
        scale = unit.square().mean(-1, keepdim=True).sqrt().half().to(vectors.dtype).clamp(min=1e-4)
        return levels[torch.bucketize(unit / scale, (levels[1:] + levels[:-1]) / 2)] * scale * spread + mean


def _measured(
    subject: Subject, artifacts: ArtifactCache, bundle: Bundle, beside: Bundle | None = None
) -> Result:
    log, config = subject.log(artifacts), bundle.config
    job = {"model": bundle.version, "beside": beside and beside.version, "events": log.fingerprint()}
    _, result = artifacts.tensors(
        f"evaluated-{bundle.version}",
        job,
        lambda: ({}, evaluate(bundle, log, artifacts.device, incumbent=beside)),
    )
    shape = {"window": config.window, "history": config.history or 0, "adopted": artifacts.adopted(bundle)}
    return result | shape | artifacts.sizes(bundle)


def _full(subject: Subject, artifacts: ArtifactCache) -> Result:
    return _measured(subject, artifacts, subject.full(artifacts))


def _collective(subject: Subject, artifacts: ArtifactCache) -> Result:
    return _measured(subject, artifacts, subject.compressed(artifacts, "collective"), subject.full(artifacts))


def _without_head(subject: Subject, artifacts: ArtifactCache) -> Result:
    return _measured(subject, artifacts, subject.full(artifacts).transformer_alone())


def _with_history(
    subject: Subject, artifacts: ArtifactCache, history: int, window: int | None = None
) -> Bundle:
    """The subject's transformer under a head of its own."""
    full = subject.full(artifacts)
    backbone = full.transformer_alone(window)

    def make(path: Path) -> None:
        split = split_of(full, subject.log(artifacts))
        model = with_history_head(
            backbone.model, history, split, subject.settings.seed, bool(full.config.own_new_items)
        )
        replace(full, model=model, training=full.training | {"backbone": full.version}).save(path)

    name = f"{subject.data}-{subject.name}-{backbone.config.window}-{history}"
    return artifacts.bundle(name, lambda bundle: bundle.training.get("backbone") == full.version, make)


def _head_over(history: int, window: int | None, subject: Subject, artifacts: ArtifactCache) -> Result:
    return _measured(subject, artifacts, _with_history(subject, artifacts, history, window))


def _quantised(bits: int, window: int, history: int, subject: Subject, artifacts: ArtifactCache) -> Result:
    bundle = _with_history(subject, artifacts, history, window)
    model, config, samples = copy.deepcopy(bundle.model), bundle.config, []

    def note(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        samples.append((key.flatten(0, 1), value.flatten(0, 1)))
        return key, value

    train = split_of(bundle, subject.log(artifacts)).train
    positions = train.positions()
    model(
        torch.from_numpy(train.items[positions[:: max(1, len(positions) // _CALIBRATION_ITEMS)]])[None],
        cache=note,
    )
    for block, (keys, values) in zip(model.blocks, samples, strict=True):
        block.keys, block.values = LowBits(bits, keys), LowBits(bits, values)
    result = _measured(
        subject, artifacts, replace(bundle, model=model, training=bundle.training | {"bits": bits})
    )
    return result | {"bits": bits, "bytes_per_event": 2 * config.layers * (config.width * bits // 8 + 2)}


def suite_of(baskets: Subject, long: Subject, windows: tuple[int, ...]) -> Suite:
    """`long` has the default settings. Each of `windows` gets a model whose head reads as far."""
    pair = {"full": _full, "collective": _collective, "no-head": _without_head}
    longest, usual = windows[-1], long.settings.window
    plan = [(baskets, pair), (long, pair)]
    for window in windows:
        settings = replace(long.settings, window=window, history=window)
        plan.append((replace(long, name=f"window-{window}", settings=settings), pair))
    # The windows at which each cache takes the bytes of `longest` events' codes, of 4 bytes a layer.
    width = long.settings.width
    full, two_bits, one_bit = (
        max(2, min(usual, 2 * longest // size)) for size in (2 * width, width // 4 + 2, width // 8 + 2)
    )
    rivals: dict[str, Callable[..., Result]] = {
        "long-head": partial(_head_over, longest, None),
        "short-full": partial(_head_over, longest, full),
        "2-bits": partial(_quantised, 2, two_bits, longest),
        "1-bit": partial(_quantised, 1, one_bit, longest),
    }
    cells = [
        Cell(f"repeats/{subject.data}/{subject.name}/{variant}", partial(measure, subject))
        for subject, variants in [*plan, (long, rivals)]
        for variant, measure in variants.items()
    ]
    return Suite("repeats", cells, repeats_tables.TABLES, None)


SUITE = suite_of(
    Subject("online-retail", "default", Settings(split="time", until="2011-11-21T09:02:00Z")),
    Subject("lastfm-100", "default", Settings(split="time", until="2009-04-25T09:58:26Z")),
    (50, 200, 2048),
)
