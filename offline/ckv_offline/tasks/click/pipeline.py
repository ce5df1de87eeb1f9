"""From impressions to a saved click bundle, resuming where an earlier run stopped."""

from pathlib import Path

import torch

from ckv_models.bundle import Bundle
from ckv_models.devices import keep_freed_memory
from ckv_offline.data.impressions import Impressions
from ckv_offline.tasks.click.compression import compress
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.tasks.click.training import train_full
from ckv_offline.training.checkpoint import Checkpoints
from ckv_offline.training.processes import leads


def train_bundle(
    impressions: Impressions,
    settings: ClickSettings,
    device: torch.device,
    out: Path,
    keep_full: Path | None = None,
) -> Bundle:
    keep_freed_memory()
    bundle = train_full(impressions, settings, device, Checkpoints(out))
    if keep_full and leads():
        bundle.save(keep_full)
    if settings.kv == "collective":
        return compress_bundle(bundle, impressions, settings, device, out)
    return _saved(bundle, out)


def compress_bundle(
    full: Bundle, impressions: Impressions, settings: ClickSettings, device: torch.device, out: Path
) -> Bundle:
    keep_freed_memory()
    return _saved(compress(full, impressions, settings, device, Checkpoints(out)), out)


def _saved(bundle: Bundle, out: Path) -> Bundle:
    if leads():
        bundle.save(out)
        Checkpoints(out).remove()
    return bundle
