"""plan.json: each layer's code and any other settings, written by `ckv study` for `ckv compress`."""

import json
import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ckv_kernels.layout import CodeSpec
from ckv_models.bundle import Bundle
from ckv_models.config import LayerCode, ModelConfig
from ckv_models.errors import InputError
from ckv_offline.training.settings import Settings

log = logging.getLogger(__name__)

FORMAT = "collectivekv-plan"
FORMAT_VERSION = 2  # Adds settings, which version 1 would ignore. A plan with none is still version 1.
SETTINGS = ("methods.high_band", "methods.lookalikes", "methods.pool_merging")
"""Those of the config file that a plan may carry."""

_MOST_BYTES = 1 << 20
_REASON_CHARACTERS = 160

Chosen = TypeVar("Chosen", bound=Settings)


@dataclass(frozen=True)
class Plan:
    codes: tuple[LayerCode, ...]
    settings: dict[str, Any] = field(default_factory=dict)  # By their names in `SETTINGS`.

    @property
    def nbytes(self) -> int:
        """Of one event, in all layers."""
        return sum(code.nbytes for code in self.codes)

    @property
    def pool_rows(self) -> int:
        return sum(code.entries for layer in self.codes for code in (layer.keys, layer.values))

    def with_codes(self, codes: tuple[LayerCode, ...]) -> "Plan":
        return replace(self, codes=codes)

    def with_settings(self, settings: dict[str, Any]) -> "Plan":
        return replace(self, settings=self.settings | settings)

    def applied(self, settings: Chosen) -> Chosen:
        own = {name: value for name, value in self.settings.items() if not name.startswith("methods.")}
        methods = {name.removeprefix("methods."): v for name, v in self.settings.items() if name not in own}
        codes = [asdict(code) for code in self.codes]
        return replace(settings, codes=codes, methods=replace(settings.methods, **methods), **own)


def plan_document(plan: Plan, model_version: str, decided_by: str) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION if plan.settings else 1,
        "model_version": model_version,
        "decided_by": decided_by,
        "kv_bytes_per_event": plan.nbytes,
        "codes": [asdict(code) for code in plan.codes],
        **({"settings": plan.settings} if plan.settings else {}),
    }


def read_plan(path: Path, model: Bundle | ModelConfig) -> Plan:
    """A plan may serve a retrained model, or one that is yet to be trained."""
    document, config = _document(path), model.config if isinstance(model, Bundle) else model
    plan = Plan(_codes(path, document.get("codes"), config), _settings(path, document))
    try:
        plan.applied(Settings())
    except (InputError, OverflowError, TypeError) as error:
        raise InputError(f"the plan {path} has a bad setting: {_quoted(error)}") from error
    if isinstance(model, Bundle) and document.get("model_version") != model.version:
        log.warning("the plan %s was made for another model; study this one if it differs much", path)
    return plan


def _codes(path: Path, entries: Any, config: ModelConfig) -> tuple[LayerCode, ...]:
    if not isinstance(entries, list):
        raise InputError(f"the plan {path} needs a list of codes, with valid keys and values")
    if len(entries) != config.layers:
        raise InputError(f"the plan {path} is for {len(entries)} layers, and the model has {config.layers}")
    codes: list[LayerCode] = []
    try:
        for entry in entries:
            codes.append(LayerCode.from_dict(entry))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"the plan {path} needs codes with valid keys and values; in layer {len(codes) + 1}: "
            f"{_quoted(error)}"
        ) from error
    try:
        replace(config, codes=tuple(codes))
    except InputError as error:
        raise InputError(f"the plan {path} does not fit the model: {error}") from error
    return tuple(codes)


def _settings(path: Path, document: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(settings := document.get("settings", {}), dict):
        raise InputError(f"the plan {path} needs its settings as an object, with a value for each name")
    if settings and document["format_version"] == 1:
        raise InputError(f"the plan {path} has settings, so its format_version must be 2")
    if unknown := settings.keys() - set(SETTINGS):
        raise InputError(f"the plan {path} has a setting that plans cannot carry: {_quoted(min(unknown))}")
    return settings


def _quoted(text: object) -> str:
    """Short and printable, though it comes from the file."""
    return ascii(str(text))[1:-1][:_REASON_CHARACTERS]


def _document(path: Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the plan {path}: {error.strerror}") from error
    if len(data) > _MOST_BYTES:
        raise InputError(f"{path} is not a plan: it is over 1 MiB")
    try:
        plan = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a plan: it is not valid JSON ({error})") from error
    if not isinstance(plan, dict) or plan.get("format") != FORMAT:
        raise InputError(f"{path} is not a plan; give the plan.json that ckv study wrote")
    if (version := plan.get("format_version", 0)) not in range(1, 1000):
        raise InputError(f"the plan {path} has no valid format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"the plan {path} has format version {version}, and this release reads "
            f"up to {FORMAT_VERSION}; upgrade collectivekv"
        )
    return plan


def describe(spec: CodeSpec) -> str:
    """As in "2 × 256 + 1 private": stages times pool rows, then private values."""
    parts = [f"{spec.stages} × {spec.pool_size:,}"] * bool(spec.stages)
    return " + ".join(parts + [f"{spec.private} private"] * bool(spec.private))


def describe_codes(codes: tuple[LayerCode, ...]) -> list[str]:
    return [
        f"K and V share {describe(code.values)}"
        if code.shared
        else f"K {describe(code.keys)}, V {describe(code.values)}"
        for code in codes
    ]
