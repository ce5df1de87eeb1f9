"""The state of an unfinished run, so that running the same command again continues it."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ckv_models.errors import InputError

_VERSION = "1"


class Checkpoint:
    """One safetensors file. It is ignored unless it was written for the same `job`."""

    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        self._path = path
        self._identity = {"version": _VERSION, "job": json.dumps(job, sort_keys=True)}

    def save(self, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
        staged = self._path.with_suffix(".partial")
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        try:
            self._path.parent.mkdir(exist_ok=True)
            safetensors.torch.save_file(tensors, staged, {**self._identity, "progress": json.dumps(progress)})
            os.replace(staged, self._path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot write the checkpoint {self._path}: {error}") from error

    def load(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        try:
            with safe_open(self._path, "pt") as file:
                metadata = file.metadata() or {}
            if not self._identity.items() <= metadata.items():
                return None
            tensors = {
                name: tensor.clone() for name, tensor in safetensors.torch.load_file(self._path).items()
            }
            return tensors, json.loads(metadata["progress"])
        except (FileNotFoundError, SafetensorError):
            return None


class Checkpoints:
    """A run's checkpoints, one for each phase, in a directory beside the bundle that it will write."""

    def __init__(self, out: Path) -> None:
        out = out.resolve()
        self.directory = out.with_name(out.name + ".checkpoints")

    def phase(self, name: str, job: dict[str, Any]) -> Checkpoint:
        return Checkpoint(self.directory / f"{name}.safetensors", job)

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
