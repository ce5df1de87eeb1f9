"""What the pipeline needs in order to train, compress and evaluate one kind of prediction."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch

from ckv_models.bundle import Bundle
from ckv_models.config import LayerCode
from ckv_offline.files.frames import Source
from ckv_offline.files.options import ReadOptions
from ckv_offline.metrics.comparison import DEFAULT_MAX_DROP
from ckv_offline.training.checkpoint import Checkpoints
from ckv_offline.training.settings import Settings
from ckv_offline.training.trainer import Trainer


class Dataset(Protocol):
    def fingerprint(self) -> str: ...


Data = TypeVar("Data", bound=Dataset)
Chosen = TypeVar("Chosen", bound=Settings)


@dataclass(frozen=True)
class ItemFile:
    """Where the items' features are: in a file of their own, or else in a column of the log."""

    path: Path | None = None
    category_col: str | None = None


@dataclass(frozen=True)
class Evaluation:
    """With no `after`, the test is of the events that the bundle's training left out."""

    k: int = 10
    after: int | None = None
    incumbent: Bundle | None = None
    max_drop: float = DEFAULT_MAX_DROP
    visits: bool = False  # Tests on whole visits, whatever the bundle predicts.
    against: Source | None = None  # Another system's recommendations.


@dataclass(frozen=True)
class Summary:
    """An evaluation's result, for people."""

    heading: str
    columns: list[str]
    rows: list[str]  # Keys of the result. Those that it lacks are left out.
    unknown_targets: str  # What becomes of the items to predict that the model does not know.
    slices: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By title, each like the result.
    remarks: Sequence[str] = ()


class Task(ABC, Generic[Data, Chosen]):
    name: ClassVar[str]
    settings: type[Chosen]
    models: ClassVar[tuple[str, ...]]
    predicts: ClassVar[str]
    metric: ClassVar[str]  # The validation figure by which compression is judged.
    chance: ClassVar[float] = 0.0  # That figure, for a model that knows nothing.

    @abstractmethod
    def read(self, events: Path, reading: ReadOptions, items: ItemFile | None = None) -> Data:
        """A click model reads `items` only in training."""

    @abstractmethod
    def train(
        self,
        data: Data,
        /,
        settings: Chosen,
        device: torch.device,
        checkpoints: Checkpoints | None = None,
        parent: Bundle | None = None,
    ) -> Bundle:
        """With a full cache, unless the recipe trains its pools too. It keeps all of `parent`'s items."""

    def teacher_for(self, full: Bundle, data: Data, settings: Chosen, device: torch.device) -> Bundle:
        """The full model to compress in the place of `full`, if that cannot meet the settings."""
        return full

    @abstractmethod
    def distiller(self, full: Bundle, data: Data, codes: tuple[LayerCode, ...], settings: Chosen) -> Trainer:
        """A trainer for a copy of `full` whose pools have been started, on the same device."""

    @abstractmethod
    def clearly_below(self, full: Bundle, compressed: Bundle, data: Data, share: float) -> bool:
        """Whether validation shows, beyond doubt, that less than `share` of the lead over chance is kept."""

    def catch_up(self, bundle: Bundle, data: Data, settings: Chosen, device: torch.device) -> Bundle:
        """Learns from what was held out only for validation."""
        return bundle

    def complete(self, bundle: Bundle, data: Data) -> Bundle:
        """Adds the parts that are measured on the finished model."""
        return bundle

    @abstractmethod
    def evaluate(
        self, bundle: Bundle, data: Data, device: torch.device, how: Evaluation
    ) -> dict[str, Any]: ...

    @abstractmethod
    def summary(self, result: dict[str, Any], how: Evaluation) -> Summary: ...


def job_identity(data: Dataset, settings: Settings) -> dict[str, Any]:
    """A checkpoint outlives a change to when training stops, so a run can be given more or fewer epochs."""
    stopping = dict.fromkeys(("epochs", "distill_epochs", "patience"))
    return {"events": data.fingerprint(), **settings.record() | stopping}
