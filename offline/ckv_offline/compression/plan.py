"""plan.json: a code for each layer's keys and values, written by `ckv study` for `ckv compress`."""

import json
import logging
from dataclasses import asdict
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
    try:
        with open(path, "rb") as file:
            plan = json.loads(file.read(_MOST_BYTES))
    except OSError as error:
        raise InputError(f"cannot read the plan {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a plan: it is not valid JSON ({error})") from error
    if not isinstance(plan, dict) or plan.get("format") != FORMAT:
        raise InputError(f"{path} is not a plan; give the plan.json that ckv study wrote")
    if plan.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"the plan {path} has format version {plan.get('format_version')}, and this release reads "
            f"version {FORMAT_VERSION}; upgrade collectivekv"
        )
    try:
        codes = [LayerCode.from_dict(code) for code in plan["codes"]]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the plan {path} needs codes with valid keys and values: {error}") from error
    if len(codes) != bundle.config.layers:
        raise InputError(
            f"the plan {path} is for {len(codes)} layers, and the model has {bundle.config.layers}"
        )
    if plan.get("model_version") != bundle.version:
        log.warning("the plan %s was made for another model; study this one if it differs much", path)
    return [asdict(code) for code in codes]


def describe(spec: CodeSpec) -> str:
    """As in "2 × 256 + 1 private": stages times pool rows, then private values."""
    parts = [f"{spec.stages} × {spec.pool_size:,}"] * bool(spec.stages)
    return " + ".join(parts + [f"{spec.private} private"] * bool(spec.private))


def describe_codes(codes: tuple[LayerCode, ...]) -> list[str]:
    return [f"K {describe(code.keys)}, V {describe(code.values)}" for code in codes]
