"""The click benchmark's models: what each is, and how it is made or found in the work folder."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ckv_models.bundle import Bundle
from ckv_models.click_model import ClickModel
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.pipeline import compress_bundle, train_bundle
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.quality.click_data import impressions_of
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.tasks.click.trainer import ClickTrainer

_COMPRESSING = (
    *("code", "budget", "codes", "teacher_weight", "commitment"),
    *("distill_epochs", "distill_learning_rate", "distill_dropout"),
)


@dataclass(frozen=True)
class ClickSubject:
    data: str
    name: str
    settings: ClickSettings
    distilling: dict[str, Any] = field(default_factory=dict)  # Settings that differ once it is trained.

    def log(self, artifacts: ArtifactCache) -> Impressions:
        return impressions_of(self.data, artifacts)

    def full(self, artifacts: ArtifactCache) -> Bundle:
        return self.trained(artifacts, "full", self.log(artifacts))

    def trained(self, artifacts: ArtifactCache, variant: str, log: Impressions) -> Bundle:
        settings = replace(self.settings, kv="full")
        ignored = dict.fromkeys(_COMPRESSING)

        def fits(bundle: Bundle) -> bool:
            same = bundle.training["full"]["settings"] | ignored == settings.record() | ignored
            return same and bundle.training["events"] == log.fingerprint()

        return artifacts.bundle(
            self._path(variant), fits, lambda out: train_bundle(log, settings, artifacts.device, out)
        )

    def compressed(self, artifacts: ArtifactCache, variant: str, **changes: Any) -> Bundle:
        full, settings = self.full(artifacts), replace(self.settings, **self.distilling | changes)
        continues, codes = _continues(full, "collective", settings), settings.layer_codes(full.config)
        return artifacts.bundle(
            self._path(variant),
            lambda bundle: continues(bundle) and bundle.config.codes == codes,
            lambda out: compress_bundle(full, self.log(artifacts), settings, artifacts.device, out),
        )

    def longer(self, artifacts: ArtifactCache) -> Bundle:
        """The full model after distillation's epochs, rate and schedule, on the labels alone."""
        full = self.full(artifacts)
        settings = replace(
            self.settings, learning_rate=self.settings.distill_learning_rate, **self.distilling
        )

        def make(out: Path) -> None:
            model = ClickModel(full.config, settings.distill_dropout)
            model.load_state_dict(full.model.state_dict())
            known = self.log(artifacts).known_to(full.item_index)
            trainer = ClickTrainer(
                "longer", model.to(artifacts.device), known, Periods.of(full, known), settings
            )
            trainer.run(settings.distill_epochs, anneal=True)
            record = {"settings": settings.record(), **asdict(trainer.progress)}
            replace(full, model=trainer.best.cpu(), training={**full.training, "longer": record}).save(out)

        return artifacts.bundle(self._path("longer"), _continues(full, "longer", settings), make)

    def _path(self, variant: str) -> str:
        return f"click/{self.data}/{self.name}/{variant}"


def _continues(full: Bundle, phase: str, settings: ClickSettings) -> Callable[[Bundle], bool]:
    return lambda bundle: (
        full.training.items() <= bundle.training.items()
        and bundle.training.get(phase, {}).get("settings") == settings.record()
    )
