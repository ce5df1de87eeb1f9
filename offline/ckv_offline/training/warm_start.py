"""Starting from an earlier bundle, on a log that may have new items."""

import logging
import time
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ckv_kernels.layout import MAX_POOL_SIZE
from ckv_models.bundle import Bundle
from ckv_models.click_model import new_model
from ckv_models.config import ModelConfig
from ckv_models.errors import InputError
from ckv_models.sequence import SequenceModel

log = logging.getLogger(__name__)

_RARE_SHARE = 0.1
_ONE_BYTE_POOL = 256
_FIXED_IN_A_REFRESH = ("kv", "code", "budget", "codes", "history", "visits", "own_new_items", "retire_days")
_REFRESH_EPOCHS = 4


def inherited_settings(parent: Bundle, shape: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """The settings that `parent` supplies. Its `shape` cannot be changed; the rest can."""
    for name, value in shape.items():
        if chosen.get(name, value) != value:
            raise InputError(f"{name} is {value} in the bundle to start from, so it cannot be {chosen[name]}")
    inherited = {**shape, "include_seen": parent.rules.include_seen, "split": "time"}
    if not parent.config.click:
        inherited["optimizer"] = "adamw"
    if targets := parent.training.get("target_types"):
        inherited["target_types"] = targets
    if chosen.get("refresh"):
        if fixed := [name for name in _FIXED_IN_A_REFRESH if name in chosen]:
            log.warning(
                f"note: a refresh keeps the encoder, so only a retrain will use {' and '.join(fixed)}"
            )
        inherited |= {"epochs": _REFRESH_EPOCHS, "patience": 2}
    if parent.config.codes and not chosen.keys() & {"code", "budget"}:
        inherited["codes"] = _codes_of(parent)
    return inherited


def encoder_time(bundle: Bundle) -> int:
    """The latest event that its encoder may have learned from, or 0 if that is unknown."""
    record = bundle.training
    return int(record["refresh"]["encoder_time"] if "refresh" in record else record.get("last_time", 0))


def is_retrain_due(parent: Bundle, days: float) -> bool:
    age = (time.time() - encoder_time(parent) / 1e6) / 86_400
    if due := bool(parent.config.click) or age >= days:
        why = "a click model has no refresh" if parent.config.click else f"its encoder is {age:,.0f} days old"
        log.info(f"train: retraining model {parent.version}, as {why}; users' codes will be rebuilt")
    return due


def warm_start_record(parent: Bundle | None, items: int) -> dict[str, Any]:
    if not parent:
        return {}
    new_items = items - parent.config.items
    log.info(f"train: starting from model {parent.version}, with {new_items:,} new items")
    return {"warm_start": {"model_version": parent.version, "new_items": new_items}}


def grown_codes(codes: list | None, parent: Bundle, items: int) -> list | None:
    """If the codes are the parent's, a first-layer pool that had a row for every item gets more rows."""
    if not codes or codes != _codes_of(parent):
        return codes
    first = dict(codes[0])
    for side in ("keys", "values"):
        if (size := first[side]["pool_size"]) > _ONE_BYTE_POOL and size >= parent.config.items:
            first[side] = first[side] | {"pool_size": max(size, min(items, MAX_POOL_SIZE))}
    return [first, *codes[1:]]


def _codes_of(parent: Bundle) -> list[dict[str, Any]]:
    return [asdict(replace(code, router="nearest")) for code in parent.config.codes or ()]


def beside_the_rarest(vectors: Tensor, popularity: Tensor) -> Tensor:
    rare = popularity[: len(vectors)].argsort(stable=True)[: max(1, int(_RARE_SHARE * len(vectors)))]
    return vectors.cpu()[rare].mean(0)


@torch.no_grad()
def grown_model(parent: Bundle, config: ModelConfig, dropout: float) -> SequenceModel:
    """`parent`'s weights with a full cache. Each table has the parent's rows, and then any new ones.

    A new item starts beside the rarest known ones, so that it is not recommended before it is learned.
    """
    model, known = new_model(replace(config, codes=None), dropout), parent.model.state_dict()
    model.item_vectors.add_(beside_the_rarest(parent.model.item_vectors, parent.popularity))
    for name, weights in model.state_dict().items():
        if name in known:
            weights[tuple(map(slice, known[name].shape))] = known[name]
    return model
