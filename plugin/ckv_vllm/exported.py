"""The exported model: a directory that vLLM loads. Writing one does not need vLLM.

It holds:

    config.json        what vLLM needs, and under `collectivekv` the format_version, the model_version,
                       the shape and rules, the ALiBi slopes and a checksum
    model.safetensors  the weights and pools, in float32
    items.json         the item ids, in the order of their tokens
"""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.config import ModelConfig
from ckv_models.errors import InputError
from ckv_models.sequence import SequenceModel
from ckv_vllm import ARCHITECTURE, MODEL_TYPE

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SECTION = "collectivekv"
"""Our key in `config.json`. The others are for vLLM."""

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_ITEMS = "items.json"
_LEAST_HISTORY_LIMIT = 16_384


@dataclass(frozen=True)
class Description:
    """What the plugin needs to know before vLLM hands it the weights."""

    model_version: str  # The bundle's.
    model: ModelConfig
    slopes: list[list[float]]  # ALiBi's, for each layer and head.
    sha256: str

    @classmethod
    def read(cls, section: Mapping[str, Any] | None) -> "Description":
        if section is None:
            raise InputError("this model was not written by `ckv export --format vllm`")
        try:
            if (version := section["format_version"]) <= FORMAT_VERSION:
                model = ModelConfig.from_dict(section["model"])
                return cls(section["model_version"], model, section["slopes"], section["sha256"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"the exported model's {_CONFIG} is damaged: {error}") from error
        raise InputError(
            f"the exported model has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade collectivekv"
        )

    def check(self, weights: Mapping[str, Tensor]) -> None:
        """Saved codes are found by `model_version`, so it must never name other weights."""
        if _checksum(self.model_version, self.slopes, weights) != self.sha256:
            raise InputError(f"{_WEIGHTS} does not match the checksum in {_CONFIG}; export the bundle again")


def history_limit(config: ModelConfig) -> int:
    """The most events in a prompt. It leaves room to trim a history seldom, since trimming voids codes."""
    return max(_LEAST_HISTORY_LIMIT, 2 * config.receptive_field)


def export(bundle: Bundle, path: Path) -> Bundle:
    """Replaces an earlier export. One that is cut short leaves the old model, or fails its checksum.

    Returns what it wrote, which lacks any history head.
    """
    if bundle.for_next_item("exporting to vLLM").config.kind != "sasrec":
        raise InputError(
            f"only SASRec bundles can be exported, and this one is {bundle.config.kind.upper()}, "
            "for which vLLM has no attention; serve it with `ckv serve`"
        )
    if bundle.config.history:
        log.warning(
            "warning: vLLM cannot run the history head, so this is the transformer alone, "
            "which ranks repeats worse than `ckv serve` does; --history 0 trains such a model to evaluate"
        )
        bundle = bundle.transformer_alone()
    if bundle.config.windows:
        raise InputError(
            "vLLM cannot run layers with windows of their own; serve the bundle with `ckv serve`"
        )
    if bundle.config.types or bundle.content or len(bundle.item_ids) > bundle.config.items:
        log.warning("warning: in vLLM every event is a plain one, and only the encoder's items have scores")
        bundle = _with_plain_events(bundle.encoded_items_only())
    if (head := bundle.config.head_name) != "dot":
        raise InputError(f"vLLM can run only the dot-product head, not the {head} head")
    weights = {name: tensor.float().cpu().contiguous() for name, tensor in bundle.model.state_dict().items()}
    files = {
        _WEIGHTS: safetensors.torch.save(weights),
        _ITEMS: json.dumps(bundle.item_ids).encode(),
        _CONFIG: json.dumps(_config(bundle, weights), indent=2).encode() + b"\n",
    }
    staged = {name: path / f".{name}.partial" for name in files}
    try:
        if not _is_replaceable(path, set(staged.values())):
            raise InputError(f"{path} holds something other than an exported model; choose another --out")
        path.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            staged[name].write_bytes(content)
        for name, file in staged.items():
            file.replace(path / name)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    return bundle


def _with_plain_events(bundle: Bundle) -> Bundle:
    model = SequenceModel(replace(bundle.config, types=None)).eval().requires_grad_(False)
    model.load_state_dict(bundle.model.state_dict(), strict=False)
    if bundle.config.types:  # The plain type's vector joins where this bias does.
        model.blocks[0].output.bias.add_(bundle.model.type_vectors[0], alpha=bundle.config.width**0.5)
    return replace(bundle, model=model)


def _config(bundle: Bundle, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    config = bundle.config
    slopes = [weights[f"layers.{layer}.log_slopes"].exp().tolist() for layer in range(config.layers)]
    return {
        "architectures": [ARCHITECTURE],
        "model_type": MODEL_TYPE,
        "dtype": "float16",
        "alibi": True,
        "vocab_size": config.items,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "max_position_embeddings": history_limit(config) + 1,  # vLLM counts the token that it generates.
        SECTION: {
            "format_version": FORMAT_VERSION,
            "model_version": bundle.version,
            "model": replace(config, visits=None).to_dict(),  # A prompt has no times to make visits of.
            "rules": asdict(bundle.rules),
            "slopes": slopes,
            "sha256": _checksum(bundle.version, slopes, weights),
        },
    }


def _checksum(model_version: str, slopes: list[list[float]], weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps([model_version, slopes]).encode())
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _is_replaceable(path: Path, leftovers: set[Path]) -> bool:
    """Any model from Hugging Face may have files of these names, so the names alone prove nothing."""
    if not path.is_dir():
        return not path.exists()
    if not set(path.iterdir()) - leftovers:
        return True
    try:
        return json.loads((path / _CONFIG).read_bytes())["model_type"] == MODEL_TYPE
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False
