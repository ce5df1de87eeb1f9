"""plan.json: a code for each layer's keys and values, written by `ckv study` for `ckv compress`."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ckv_kernels.layout import CodeSpec
from ckv_models.bundle import Bundle
from ckv_models.config import LayerCode
from ckv_models.errors import InputError

log = logging.getLogger(__name__)

FORMAT = "collectivekv-plan"
FORMAT_VERSION = 1
_MOST_BYTES = 1 << 20
_REASON_CHARACTERS = 160


def plan_document(codes: tuple[LayerCode, ...], model_version: str, decided_by: str) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model_version": model_version,
        "decided_by": decided_by,
        "kv_bytes_per_event": sum(code.nbytes for code in codes),
        "codes": [asdict(code) for code in codes],
    }


def read_plan(path: Path, bundle: Bundle) -> list[dict[str, Any]]:
    """The plan's codes, as `Settings.codes` takes them. A plan may serve a retrained model."""
    plan = _document(path)
    if not isinstance(entries := plan.get("codes"), list):
        raise InputError(f"the plan {path} needs a list of codes, with valid keys and values")
    if len(entries) != bundle.config.layers:
        raise InputError(
            f"the plan {path} is for {len(entries)} layers, and the model has {bundle.config.layers}"
        )
    codes: list[LayerCode] = []
    try:
        for entry in entries:
            codes.append(LayerCode.from_dict(entry))
    except (AttributeError, TypeError, ValueError) as error:
        reason = ascii(str(error))[1:-1][:_REASON_CHARACTERS]  # It may quote the file.
        raise InputError(
            f"the plan {path} needs codes with valid keys and values; in layer {len(codes) + 1}: {reason}"
        ) from error
    try:
        replace(bundle.config, codes=tuple(codes))
    except InputError as error:
        raise InputError(f"the plan {path} does not fit the model: {error}") from error
    if plan.get("model_version") != bundle.version:
        log.warning("the plan %s was made for another model; study this one if it differs much", path)
    return [asdict(code) for code in codes]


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
    if (version := plan.get("format_version")) not in range(1, 1000):
        raise InputError(f"the plan {path} has no valid format_version")
    if version != FORMAT_VERSION:
        raise InputError(
            f"the plan {path} has format version {version}, and this release reads "
            f"version {FORMAT_VERSION}; upgrade collectivekv"
        )
    return plan


def describe(spec: CodeSpec) -> str:
    """As in "2 × 256 + 1 private": stages times pool rows, then private values."""
    parts = [f"{spec.stages} × {spec.pool_size:,}"] * bool(spec.stages)
    return " + ".join(parts + [f"{spec.private} private"] * bool(spec.private))


def describe_codes(codes: tuple[LayerCode, ...]) -> list[str]:
    return [f"K {describe(code.keys)}, V {describe(code.values)}" for code in codes]
