"""The model bundle: a directory of JSON and safetensors that is all a server needs.

    bundle.json          format, format_version, model (the shape and codes), rules, search, training
                         (settings, split and validation figures), the other files' sha256, and model_version
    items.json           the item ids in the order of the embedding's rows, then any that a refresh added
    weights.safetensors  the weights, pools and each item's popularity in float32, and any drift
                         reference, content model or item index

`model_version` is the first 16 hex digits of the SHA-256 of the manifest's other keys, as `json.dumps(...,
sort_keys=True)` writes them. `format_version` is 2 if the model has a field in `config.NEWER`, a pool of over
4,096 rows, a content model or an item index, and otherwise 1.
"""

import hashlib
import json
import os
import secrets
import shutil
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ckv_models.approximate import IndexData, SearchPlan
from ckv_models.click_model import new_model
from ckv_models.config import ModelConfig
from ckv_models.content import ContentModel
from ckv_models.drift import DriftReference
from ckv_models.errors import InputError
from ckv_models.interrupted import set_aside, standing
from ckv_models.rules import Rules
from ckv_models.sequence import SequenceModel

FORMAT = "collectivekv-bundle"
FORMAT_VERSION = 2  # A model that the first release can run is still written as version 1.
MANIFEST = "bundle.json"
_WEIGHTS = "weights.safetensors"
_ITEMS = "items.json"
_POPULARITY = "popularity"


@dataclass
class Bundle:
    """Treat as frozen once `version` has been read."""

    model: SequenceModel
    item_ids: list[str]  # The encoder's, and then any that a refresh added.
    popularity: Tensor  # [items] float32: each item's number of training events.
    rules: Rules = field(default_factory=Rules)
    training: dict[str, Any] = field(default_factory=dict)  # How it was made. Never affects serving.
    search: SearchPlan | None = None  # None searches the items exactly.
    drift: DriftReference | None = None  # None gives the server no drift to report.
    content: ContentModel | None = None  # None scores no item that training did not see.

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @cached_property
    def item_index(self) -> dict[str, int]:
        """The items that the encoder knows."""
        return {item_id: index for index, item_id in enumerate(self.item_ids[: self.config.items])}

    @cached_property
    def output_index(self) -> dict[str, int]:
        """The items that have a score."""
        if not self.config.outputs:
            return self.item_index
        return {item_id: index for index, item_id in enumerate(self.item_ids)}

    @cached_property
    def encoder_version(self) -> str:
        """A hash of all that a user's cached state depends on. Bundles that agree in it can share a cache."""
        config, rules = replace(self.config, outputs=None), replace(self.rules, include_seen=False)
        facts = [config.to_dict(), asdict(rules), self.item_ids[: config.items]]
        digest, outputs = hashlib.sha256(json.dumps(facts).encode()), self.model.output_parameters()
        for name, tensor in sorted(self.model.state_dict().items()):
            if name not in outputs and not name.startswith("output_head."):
                # Adding zero turns −0 into 0, as a refresh's averaging may.
                digest.update((tensor.float() + 0.0).cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    @cached_property
    def version(self) -> str:
        """A hash of all the bundle's content."""
        return str(json.loads(self._files()[MANIFEST])["model_version"])

    def transformer_alone(self, window: int | None = None) -> "Bundle":
        """Without its history head. SASRec's recency slopes suit any shorter `window`."""
        config = self.config.without_head()
        config = replace(config, window=window, windows=None) if window else config
        model = SequenceModel(config).eval().requires_grad_(False)
        model.load_state_dict(self.model.state_dict(), strict=False)
        return replace(self, model=model, search=None)

    def encoded_items_only(self) -> "Bundle":
        """Without the items that a refresh added, or a catalogue might."""
        if not self.config.outputs:
            return replace(self, content=None) if self.content else self
        items, weights = self.config.items, self.model.state_dict()
        model = SequenceModel(replace(self.config, outputs=items)).eval().requires_grad_(False)
        by_item = {"output_head.untied.weight", "output_head.trends"} & weights.keys()
        model.load_state_dict(weights | {name: weights[name][:items] for name in by_item})
        own: dict[str, Any] = {"item_ids": self.item_ids[:items], "popularity": self.popularity[:items]}
        return replace(self, model=model, search=None, content=None, **own)

    @property
    def fallback(self) -> Tensor:
        """[items]: the popularity by which a user with no history is served."""
        return self.model.output_head.fallback(self.popularity)

    def for_next_item(self, job: str) -> "Bundle":
        """Itself, for a `job` that has no meaning for a click model."""
        if self.config.click:
            raise InputError(f"{job} needs a next-item model, and the bundle holds a click model")
        return self

    def as_trained(self, job: str) -> "Bundle":
        """Itself, for a `job` that needs every item to be an input, with one vector."""
        if self.config.outputs:
            raise InputError(f"{job} cannot use a refresh; give it the bundle that the refresh started from")
        return self

    def _files(self) -> dict[str, bytes]:
        tensors = {**self.model.state_dict(), _POPULARITY: self.popularity}
        tensors |= self.drift.tensors() if self.drift else {}
        tensors |= self.content.tensors() if self.content else {}
        tensors = {name: tensor.float().cpu() for name, tensor in tensors.items()}
        tensors |= (index := self.search.data.tensors() if self.search and self.search.data else {})
        first = self.config.suits_first_release and not (self.content or index)
        files = {
            _WEIGHTS: safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}),
            _ITEMS: json.dumps(self.item_ids).encode(),
        }
        manifest = {
            "format": FORMAT,
            "format_version": 1 if first else FORMAT_VERSION,
            "model": self.config.to_dict(),
            "rules": asdict(self.rules),
            "search": self.search and self.search.record(),
            "training": self.training,
            "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        }
        manifest["model_version"] = _content_hash(manifest)
        return {**files, MANIFEST: json.dumps(manifest, indent=2).encode() + b"\n"}

    def save(self, path: Path) -> None:
        """Writes beside `path` and renames, so that `path` never holds half a bundle.

        If the process dies between the two renames, `load` reads the earlier bundle from where it was put.
        """
        path = check_destination(path)
        staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        replaced = staged.with_suffix(".replaced")
        try:
            staged.mkdir()
            for name, content in self._files().items():
                with open(staged / name, "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            if path.exists():
                path.rename(replaced)
            _sync_directory(staged)
            staged.rename(path)
            _sync_directory(path.parent)
            for old in set_aside(path):
                shutil.rmtree(old.with_suffix(".partial"), ignore_errors=True)
                shutil.rmtree(old, ignore_errors=True)
        except OSError as error:
            raise InputError(f"cannot write the bundle {path}: {error.strerror}") from error
        finally:
            if replaced.exists() and not path.exists():
                replaced.rename(path)
            shutil.rmtree(staged, ignore_errors=True)
            shutil.rmtree(replaced, ignore_errors=True)

    @classmethod
    def load(cls, path: Path) -> "Bundle":
        path = standing(path)
        if not (path / MANIFEST).is_file():
            reason = f"it has no {MANIFEST}" if path.exists() else "it does not exist"
            raise InputError(f"{path} is not a model bundle: {reason}")
        try:
            return _read(path)
        except _NewerFormat:
            raise
        except OSError as error:
            raise InputError(f"cannot read {error.filename} of the bundle: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            raise InputError(f"the bundle {path} is damaged: {error}") from error


def id_order(item_ids: list[str]) -> NDArray[np.int32]:
    """Each item's place by its id, which is the order of a visit's events."""
    return np.argsort(sorted(range(len(item_ids)), key=item_ids.__getitem__)).astype(np.int32)


class _NewerFormat(InputError):
    pass


class _Uninitialised(TorchFunctionMode):
    """Drawing random weights, only to replace them, would be most of the time that a load takes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == torch.nn.init.__name__:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def check_destination(path: Path) -> Path:
    """Fails now, not after training, if saving to `path` would fail or destroy something else."""
    path = path.resolve()
    if path.exists() and (
        not path.is_dir() or {entry.name for entry in path.iterdir()} - {MANIFEST, _WEIGHTS, _ITEMS}
    ):
        raise InputError(f"{path} holds something other than a model bundle; choose another --out")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {path.parent}: {error.strerror}") from error
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write to {path.parent}")
    return path


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _content_hash(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "model_version"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _read(path: Path) -> Bundle:
    try:
        manifest = json.loads(described := (path / MANIFEST).read_bytes())
    except ValueError as error:
        raise ValueError(f"{MANIFEST} is not valid JSON") from error
    if manifest["format"] != FORMAT:
        raise ValueError(f"{MANIFEST} does not describe a CollectiveKV model")
    if manifest["format_version"] > FORMAT_VERSION:
        raise _NewerFormat(
            f"the bundle {path} has format version {manifest['format_version']}, and this release "
            f"reads up to {FORMAT_VERSION}; upgrade collectivekv"
        )
    if manifest["model_version"] != _content_hash(manifest):
        raise ValueError(f"{MANIFEST} does not match its checksum")
    for name in (_WEIGHTS, _ITEMS):
        with open(path / name, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != manifest["sha256"][name]:
                raise ValueError(f"{name} does not match its checksum")
    item_ids = json.loads((path / _ITEMS).read_bytes())
    # Copied from a mapping, since loading from bytes holds the interpreter lock, and stalls requests.
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(path / _WEIGHTS).items()}
    if (path / MANIFEST).read_bytes() != described:
        raise ValueError("it changed while it was being read; try again")

    config = ModelConfig.from_dict(manifest["model"])
    if not len(item_ids) == len({item for item in item_ids if isinstance(item, str)}) == config.output_items:
        raise ValueError(f"{_ITEMS} does not list {config.output_items} distinct ids")
    drift = DriftReference.take(tensors, config.width)
    content_model = ContentModel.take(tensors, config.output_items, config.width)
    with torch.random.fork_rng(devices=[]), _Uninitialised():
        model = new_model(config)
    if search := manifest.get("search"):
        search = SearchPlan(**search, data=None)
        if search.lists > config.output_items:
            raise ValueError("the search plan has more lists than there are items")
        width = model.output_head.search_queries(torch.empty(0, config.width)).shape[1]
        search = replace(search, data=IndexData.take(tensors, config.output_items, width, search.lists))
    _check_tensors(tensors, {**model.state_dict(), _POPULARITY: torch.empty(config.output_items)})
    if (
        config.click
        and not 0 <= tensors["categories"].min() <= tensors["categories"].max() <= config.click.categories
    ):
        raise ValueError("tensor categories holds values out of range")
    popularity = tensors.pop(_POPULARITY)
    held = model.state_dict()  # A click model's categories are integers, stored as floats.
    model.load_state_dict({name: each.to(held[name].dtype) for name, each in tensors.items()}, assign=True)
    rules = Rules.from_dict(manifest["rules"])
    bundle = Bundle(model.eval().requires_grad_(False), item_ids, popularity, rules, manifest["training"])
    bundle.search, bundle.drift, bundle.content = search or None, drift, content_model
    bundle.version = manifest["model_version"]
    return bundle


def _check_tensors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    if odd := found.keys() ^ expected.keys():
        raise ValueError(f"tensor {min(odd)} is missing or unexpected")
    for name, tensor in found.items():
        if tensor.shape != expected[name].shape or tensor.dtype != torch.float32:
            raise ValueError(f"tensor {name} has the wrong shape or type")
        is_finite = not tensor.numel() or torch.stack(tensor.aminmax()).isfinite().all()
        if not is_finite or (name.endswith(".step") and (tensor <= 0).any()):
            raise ValueError(f"tensor {name} holds values out of range")
