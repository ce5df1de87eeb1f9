"""The state of an unfinished run, so that running the same command again continues it."""

import json
import logging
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

log = logging.getLogger(__name__)

_VERSION = "1"
_CHANGES = {
    "events": "the events have changed, or the options that choose them",
    "teacher": "the full model is another",
    "warm_start": "the bundle to start from, or its new items, have changed",
}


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
        if not self._path.exists():
            return None
        try:
            with safe_open(self._path, "pt") as file:
                metadata = file.metadata() or {}
            if not (why := self._difference(metadata)):
                tensors = {
                    name: each.clone() for name, each in safetensors.torch.load_file(self._path).items()
                }
                found = _checksum(tensors, metadata["progress"])
                if metadata.get("checksum", found) == found:  # The first release wrote none.
                    return tensors, json.loads(metadata["progress"])
        except (OSError, SafetensorError, KeyError, ValueError):
            why = ""
        log.warning(f"warning: starting afresh, and not from {self._path}, since {why or 'it is damaged'}")
        return None

    def _difference(self, metadata: dict[str, str]) -> str:
        if metadata["version"] != _VERSION:
            return "another release wrote it"
        then, now = json.loads(metadata["job"]), json.loads(self._identity["job"])
        changed = [name for name in sorted({*then, *now}) if then.get(name) != now.get(name)]
        return "; ".join(
            _CHANGES.get(name)
            or f"{name} was {json.dumps(then.get(name))} and is {json.dumps(now.get(name))}"
            for name in changed[:4]
        )


class Checkpoints:
    """A run's checkpoints, one for each phase, in a directory beside the bundle that it will write."""

    def __init__(self, out: Path) -> None:
        out = out.resolve()
        self.directory = out.with_name(out.name + ".checkpoints")

    def phase(self, name: str, job: dict[str, Any]) -> Checkpoint:
        return Checkpoint(self.directory / f"{name}.safetensors", job)

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
