"""From histories to a saved bundle, resuming where an earlier run stopped."""

from dataclasses import replace
from pathlib import Path

import torch

from ckv_models.bundle import Bundle, check_destination
from ckv_models.devices import keep_freed_memory
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.tasks.next_item.compression import compress
from ckv_offline.tasks.next_item.drift_reference import with_drift_reference
from ckv_offline.tasks.next_item.search_plan import with_search_plan
from ckv_offline.tasks.next_item.training import train_full, train_with_pools
from ckv_offline.training.checkpoint import Checkpoints
from ckv_offline.training.processes import leads
from ckv_offline.training.settings import Settings


def check_plan(settings: Settings, out: Path, keep_full: Path | None) -> None:
    """Finds what would otherwise fail only after training."""
    config = settings.model_config(items=1)
    if settings.kv == "collective":
        replace(config, codes=settings.layer_codes(config))
    destination = check_destination(out)
    if keep_full and settings.recipe == "paper":
        raise InputError("the paper's recipe makes no full model for --keep-full to save")
    if keep_full:
        other = check_destination(keep_full)
        if other.is_relative_to(destination) or destination.is_relative_to(other):
            raise InputError("--keep-full and --out must be separate directories")


def train_bundle(
    histories: Histories,
    settings: Settings,
    device: torch.device,
    out: Path,
    keep_full: Path | None = None,
    parent: Bundle | None = None,
) -> Bundle:
    keep_freed_memory()
    checkpoints = Checkpoints(out)
    if settings.recipe == "paper":
        return _finish(train_with_pools(histories, settings, device, checkpoints), histories, out)
    bundle = train_full(histories, settings, device, checkpoints, parent)
    if keep_full and leads():
        with_drift_reference(bundle, histories).save(keep_full)
    if settings.kv == "collective":
        bundle = compress(bundle, histories, settings, device, checkpoints)
    return _finish(bundle, histories, out)


def compress_bundle(
    full: Bundle, histories: Histories, settings: Settings, device: torch.device, out: Path
) -> Bundle:
    keep_freed_memory()
    return _finish(compress(full, histories, settings, device, Checkpoints(out)), histories, out)


def _finish(bundle: Bundle, histories: Histories, out: Path) -> Bundle:
    if leads():
        bundle = with_drift_reference(with_search_plan(bundle, histories), histories)
        bundle.save(out)
        Checkpoints(out).remove()
    return bundle
