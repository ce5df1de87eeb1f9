"""The next-item benchmark's models: what each is, and how it is made or found in the work folder."""

import copy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.pool import HalfPrecision
from ckv_offline.data.histories import Histories
from ckv_offline.data.splits import split_of
from ckv_offline.files.event_file import read_histories
from ckv_offline.files.options import ReadOptions
from ckv_offline.pipeline import compress_bundle, train_bundle
from ckv_offline.research.artifacts import ArtifactCache, same_settings
from ckv_offline.tasks.next_item.objectives import SoftmaxLoss
from ckv_offline.tasks.next_item.trainer import NextItemTrainer
from ckv_offline.training.settings import Settings
from ckv_offline.training.warm_start import grown_model

_FILES = {
    "ml-100k": ("u.data", ReadOptions()),
    "ml-1m": ("ratings.dat", ReadOptions()),
    "lastfm-100": ("events.parquet", ReadOptions()),
    "online-retail": ("events.parquet", ReadOptions(event_types=("buy",))),
    "retailrocket": ("events.parquet", ReadOptions()),
    "beauty-titles": ("events.parquet", ReadOptions()),
    "amazon-beauty": ("Beauty.txt", ReadOptions(user_per_line=True)),
}
_CODE = ("kv", "code", "budget", "codes")  # A bundle's own codes are compared instead.
_DISTILLING = ("distill_epochs", "distill_learning_rate", "distill_dropout", "teacher_weight", "commitment")
_PAPER = ("peak_weight", "balance_weight")
_TRAINING = (
    *("model", "width", "layers", "heads", "window", "history", "visits"),
    *("windows", "type_inputs", "target_types"),
    *("epochs", "optimizer", "learning_rate", "dropout", "weight_decay", "split", "until"),
)


@dataclass(frozen=True)
class Subject:
    """A full model on a data set, and all that is derived from it."""

    data: str
    name: str
    settings: Settings = field(default_factory=Settings)

    def log(self, artifacts: ArtifactCache) -> Histories:
        name, options = _FILES[self.data]
        path = artifacts.file(self.data, name)
        return artifacts.once(f"next-item/{self.data}", lambda: read_histories(path, options))

    def full(self, artifacts: ArtifactCache) -> Bundle:
        return self.trained(artifacts, "full", kv="full")

    def trained(self, artifacts: ArtifactCache, variant: str, **changes: Any) -> Bundle:
        """From nothing: a full model, or the paper's recipe."""
        log, settings = self.log(artifacts), replace(self.settings, **changes)
        paper = settings.recipe == "paper"

        def fits(bundle: Bundle) -> bool:
            record = bundle.training.get("collective" if paper else "full")
            ignored = (*_CODE, *_DISTILLING, *(() if paper else (*_PAPER, "methods")))
            return (
                bundle.training.get("events")
                == (log.in_visits() if bundle.config.visits else log).fingerprint()
                and "warm_start" not in bundle.training
                and bundle.config.codes == (settings.layer_codes(bundle.config) if paper else None)
                and record is not None
                and same_settings(record["settings"], settings.suited_to(log), ignored)
            )

        return artifacts.bundle(
            self._folder(variant), fits, lambda path: train_bundle(log, settings, artifacts.device, path)
        )

    def compressed(self, artifacts: ArtifactCache, variant: str, **changes: Any) -> Bundle:
        full, settings = self.full(artifacts), replace(self.settings, **changes)

        def fits(bundle: Bundle) -> bool:
            return bundle.config.codes == settings.layer_codes(full.config) and _continues(
                bundle, full, "collective", settings
            )

        return artifacts.bundle(
            self._folder(variant),
            fits,
            lambda path: compress_bundle(full, self.log(artifacts), settings, artifacts.device, path),
        )

    def longer(self, artifacts: ArtifactCache) -> Bundle:
        """The full model after distillation's epochs and schedule, with no pools and no teacher."""
        full, settings, device = self.full(artifacts), self.settings, artifacts.device

        def make(path: Path) -> None:
            trainer = NextItemTrainer(
                "longer",
                grown_model(full, full.config, settings.distill_dropout).to(device),
                SoftmaxLoss(full.popularity.to(device), settings.negatives),
                split_of(full, self.log(artifacts)),
                settings,
                learning_rate=settings.distill_learning_rate,
                include_seen=full.rules.include_seen,
            )
            trainer.run(settings.distill_epochs, anneal=True)
            record = {"settings": asdict(settings), **asdict(trainer.progress)}
            replace(full, model=trainer.best.cpu(), training={**full.training, "longer": record}).save(path)

        return artifacts.bundle(
            self._folder("longer"), lambda bundle: _continues(bundle, full, "longer", settings), make
        )

    def _folder(self, variant: str) -> str:
        return f"{self.data}-{self.name}-{variant}"


def _continues(bundle: Bundle, full: Bundle, phase: str, settings: Settings) -> bool:
    """Whether `bundle` is `full` after a further phase of training with these settings."""
    record = bundle.training.get(phase)
    return (
        all(bundle.training.get(key) == full.training[key] for key in ("events", "full"))
        and record is not None
        and same_settings(record["settings"], settings, (*_CODE, *_TRAINING, *_PAPER))
    )


class Int8(HalfPrecision):
    """A vector as int8 values and one fp16 scale. It is a baseline, which the server does not offer."""

    def encode(self, vectors: Tensor, router: object = None) -> Tensor:
        scale = (vectors.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-4).half()
        values = (vectors / scale).round().clamp(-127, 127).to(torch.int8)
        return torch.cat((values, scale.view(torch.int8)), -1)

    def forward(self, vectors: Tensor) -> Tensor:
        code = self.encode(vectors)
        return code[..., :-2].to(vectors.dtype) * code[..., -2:].contiguous().view(torch.float16)


def with_int8_cache(full: Bundle) -> Bundle:
    model = copy.deepcopy(full.model)
    for block in model.blocks:
        block.keys = block.values = Int8()
    return replace(full, model=model, training={**full.training, "cache": "int8"})
