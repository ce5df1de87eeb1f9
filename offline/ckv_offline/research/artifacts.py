"""An experiment's work folder, which keeps bundles and scores so that a stopped run loses little."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)

T = TypeVar("T")
Saved = tuple[dict[str, torch.Tensor], dict[str, Any]]


class ArtifactCache:
    """`sizes` measures a bundle's cache in the engine, which offline code may not import."""

    def __init__(
        self,
        data: Path,
        out: Path,
        device: torch.device,
        sizes: Callable[[Bundle], dict[str, int]] = lambda _: {},
    ) -> None:
        self.data, self.out, self.device, self.sizes = data, out, device, sizes
        self._held: dict[str, Any] = {}

    def file(self, data_set: str, *names: str) -> Path:
        """The first of the publisher's `names` that the data set's folder holds."""
        for name in names:
            if (path := self.data / data_set / name).is_file():
                return path
        raise InputError(f"{self.data / data_set} holds no {' or '.join(names)}")

    def once(self, name: str, make: Callable[[], T]) -> T:
        """Keeps something, such as a log that has been read, in memory for the later cells."""
        if name not in self._held:
            self._held[name] = make()
        held: T = self._held[name]
        return held

    def bundle(self, name: str, fits: Callable[[Bundle], bool], make: Callable[[Path], object]) -> Bundle:
        """The bundle in `bundles/NAME` if it `fits`, whoever made it. Else `make` saves one there."""
        path = self.out / "bundles" / name
        if path.exists() and fits(found := Bundle.load(path)):
            return found
        log.info(f"making {path}{', whose events or settings differ' if path.exists() else ''}")
        path.parent.mkdir(parents=True, exist_ok=True)
        make(path)
        made = Bundle.load(path)
        write_whole(self.out / "made" / made.version, name.encode())
        return made

    def adopted(self, bundle: Bundle) -> bool:
        """Whether something other than the benchmark made it."""
        return not (self.out / "made" / bundle.version).exists()

    def array(self, key: str, compute: Callable[[], NDArray]) -> NDArray:
        """Keeps an array on disk. `key` names all that it depends on, such as a bundle's version."""
        path = self.out / "scores" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            staged = path.with_suffix(f".{os.getpid()}.npy")
            np.save(staged, compute())
            staged.replace(path)
        return np.load(path)

    def tensors(self, name: str, job: dict[str, Any], run: Callable[[], Saved]) -> Saved:
        """Keeps a run's tensors and facts, for as long as `job` stays the same."""
        checkpoint = Checkpoint(self.out / "runs" / f"{name}.safetensors", job)
        if not (saved := checkpoint.load()):
            log.info("running %s", name)
            checkpoint.save(*(saved := run()))
        return saved


def same_settings(recorded: dict[str, Any], settings: Any, ignored: Iterable[str] = ()) -> bool:
    """Compares a bundle's record with a dataclass. A setting that the record lacks counts as its default."""
    recorded = {"optimizer": "adamw"} | recorded  # The first release had no other.
    recorded, wanted = _filled(recorded, asdict(type(settings)())), asdict(settings)
    return all(recorded[name] == wanted[name] for name in wanted.keys() - set(ignored))


def _filled(recorded: Any, defaults: Any) -> Any:
    if not isinstance(defaults, dict):
        return recorded
    return {name: _filled(recorded.get(name, default), default) for name, default in defaults.items()}


def write_whole(path: Path, content: bytes) -> None:
    """Several runs may share a work folder, so none must see half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.{os.getpid()}.partial")
    staged.write_bytes(content)
    staged.replace(path)
