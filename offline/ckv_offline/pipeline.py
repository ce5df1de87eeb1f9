"""From a task's data to a saved bundle, resuming where an earlier run stopped."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from ckv_models.bundle import Bundle, check_destination
from ckv_models.devices import keep_freed_memory
from ckv_models.errors import InputError
from ckv_offline.tasks.choice import task_named, task_of
from ckv_offline.training.checkpoint import Checkpoints
from ckv_offline.training.processes import leads
from ckv_offline.training.settings import Settings
from ckv_offline.training.task import Dataset, Task, job_identity
from ckv_offline.training.warm_start import grown_codes

log = logging.getLogger(__name__)


def check_plan(settings: Settings, out: Path, keep_full: Path | None) -> None:
    """Finds what would otherwise fail only after training."""
    config = settings.model_config(items=1)
    if settings.kv == "collective":
        replace(config, codes=settings.layer_codes(config))
    destination = check_destination(out)
    if keep_full and (settings.refresh or settings.recipe == "paper"):
        job = "a refresh" if settings.refresh else "the paper's recipe"
        raise InputError(f"{job} makes no full model for --keep-full to save")
    if keep_full:
        other = check_destination(keep_full)
        if other.is_relative_to(destination) or destination.is_relative_to(other):
            raise InputError("--keep-full and --out must be separate directories")


def train_bundle(
    data: Dataset,
    settings: Settings,
    device: torch.device,
    out: Path,
    keep_full: Path | None = None,
    parent: Bundle | None = None,
) -> Bundle:
    keep_freed_memory()
    task, checkpoints = task_named(settings.task), Checkpoints(out)
    bundle = task.train(data, settings, device, checkpoints, parent)
    if task.name != bundle.config.task:
        bundle.training["task"] = task.name
    if keep_full and leads():
        task.complete(bundle, data).save(keep_full)
    if settings.kv == "collective" and not (bundle.config.codes or settings.refresh):
        if parent:
            settings = replace(settings, codes=grown_codes(settings.codes, parent, bundle.config.items))
        bundle = compress(bundle, data, settings, device, checkpoints)
    return _finish(task, task.catch_up(bundle, data, settings, device), data, out)


def compress_bundle(
    full: Bundle, data: Dataset, settings: Settings, device: torch.device, out: Path
) -> Bundle:
    keep_freed_memory()
    task, bundle = task_of(full), compress(full, data, settings, device, Checkpoints(out))
    return _finish(task, task.catch_up(bundle, data, settings, device), data, out)


def compress(
    full: Bundle,
    data: Dataset,
    settings: Settings,
    device: torch.device,
    checkpoints: Checkpoints | None = None,
) -> Bundle:
    """Starts the pools with k-means, then distils the whole model from `full`."""
    if full.config.codes is not None:
        raise InputError("this bundle is already compressed; compress one trained with --kv full")
    if settings.recipe == "paper":
        raise InputError("the paper's recipe trains from scratch; use it with ckv train")
    full = task_of(full).teacher_for(full, data, settings, device)
    task, codes, teacher = task_of(full), settings.layer_codes(full.config), full.model.to(device).eval()
    log.info("compress: starting the pools with k-means")
    torch.manual_seed(settings.seed)
    trainer = task.distiller(full, data, codes, settings)
    job = {"teacher": full.version, **job_identity(data, settings)}
    # While the weights move, vectors keep changing pool rows. Annealing lets the two settle together.
    trainer.run(
        settings.distill_epochs, checkpoints.phase("distil", job) if checkpoints else None, anneal=True
    )
    _, before = trainer.judge(teacher)
    log.info(
        "compress: validation %s is %.4f, and %.4f with the full cache",
        *(task.metric.upper(), trainer.progress.validation[task.metric], before[task.metric]),
    )
    record = {"settings": settings.record(), **asdict(trainer.progress), "full_validation": before}
    training = {**full.training, "collective": record}
    return Bundle(
        trainer.best.cpu(), full.item_ids, full.popularity, full.rules, training, content=full.content
    )


def _finish(task: Task, bundle: Bundle, data: Dataset, out: Path) -> Bundle:
    if leads():
        bundle = task.complete(bundle, data)
        bundle.save(out)
        Checkpoints(out).remove()
    return bundle


class Gate(NamedTuple):
    status: Literal["passed", "uncertain", "failed"]
    message: str


def check_quality(
    full: Bundle, compressed: Bundle, data: Dataset, device: torch.device, share: float
) -> Gate:
    """Whether `compressed`, which was made of `full` and `data`, keeps `share` of the lead over chance."""
    task, record = task_of(full), compressed.training["collective"]
    ours, theirs = record["validation"][task.metric], record["full_validation"][task.metric]
    measured = f"validation {task.metric.upper()} is {ours:.4f}, against {theirs:.4f} with the full cache"
    measured += ", on events that both have trained on" * bool(full.training.get("caught_up"))
    required = f"the required {100 * share:g}%{' of its lead over chance' * bool(task.chance)}"
    if ours >= theirs - (1 - share) * max(0.0, theirs - task.chance):
        return Gate("passed", f"{measured}: at least {required}")
    for bundle in (full, compressed):
        bundle.model.to(device)
    if task.clearly_below(full, compressed, data, share):
        return Gate("failed", f"{measured}: below {required}")
    return Gate(
        "uncertain", f"{measured}: below {required}, but too few users differ to tell that from chance"
    )
