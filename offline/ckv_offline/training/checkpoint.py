"""The state of an unfinished run, so that running the same command again continues it."""

import json
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ckv_models.errors import InputError

_VERSION = "1"


def _checksum(tensors: dict[str, Tensor], progress: str) -> str:
    total = zlib.crc32(progress.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)


class Checkpoint:
    """One safetensors file. It is ignored unless it is whole, and was written for the same `job`."""

    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        self._path = path
        self._identity = {"version": _VERSION, "job": json.dumps(job, sort_keys=True)}

    def save(self, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
        staged = self._path.with_suffix(".partial")
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        text = json.dumps(progress)
        metadata = {**self._identity, "progress": text, "checksum": _checksum(tensors, text)}
        try:
            self._path.parent.mkdir(exist_ok=True)
            safetensors.torch.save_file(tensors, staged, metadata)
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
            found = _checksum(tensors, metadata["progress"])
            if metadata.get("checksum", found) != found:  # The first release wrote none.
                return None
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
