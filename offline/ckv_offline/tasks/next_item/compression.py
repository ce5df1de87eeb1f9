"""Turning a model with a full cache into one with a collective cache."""

import logging
from dataclasses import asdict, replace

import torch

from ckv_models.bundle import Bundle
from ckv_models.config import LayerCode
from ckv_models.errors import InputError
from ckv_models.sequence import SequenceModel
from ckv_offline.compression.pool_start import start_collective
from ckv_offline.data.histories import Histories, Split
from ckv_offline.data.splits import split_of
from ckv_offline.tasks.next_item.activations import sample_activations
from ckv_offline.tasks.next_item.methods.objective import ExtendedDistillation
from ckv_offline.tasks.next_item.methods.tail_clip import clip_private
from ckv_offline.tasks.next_item.methods.user_choice import chosen_users
from ckv_offline.tasks.next_item.objectives import Distillation, SoftmaxLoss
from ckv_offline.tasks.next_item.ranking import metrics, model_ranks
from ckv_offline.tasks.next_item.trainer import NextItemTrainer
from ckv_offline.tasks.next_item.training import job_identity
from ckv_offline.training.checkpoint import Checkpoint, Checkpoints
from ckv_offline.training.settings import Settings

log = logging.getLogger(__name__)

_SAMPLED_EVENTS = 65_536


def compress(
    full: Bundle,
    histories: Histories,
    settings: Settings,
    device: torch.device,
    checkpoints: Checkpoints | None = None,
) -> Bundle:
    """Starts the pools with k-means, then distils the whole model from `full`."""
    if full.config.codes is not None:
        raise InputError("this bundle is already compressed; compress one trained with --kv full")
    if settings.recipe == "paper":
        raise InputError("the paper's recipe trains from scratch; use it with ckv train")
    codes = settings.layer_codes(full.config)
    split = split_of(full, histories)
    teacher = full.model.to(device).eval()
    full_validation = metrics(model_ranks(teacher, split.validation, full.rules.include_seen))

    log.info("compress: starting the pools with k-means")
    student = start_student(teacher, codes, split.train, settings)
    split = narrowed(full, student, split, settings)
    job = {"teacher": full.version, **job_identity(histories, settings)}
    checkpoint = checkpoints.phase("distil", job) if checkpoints else None
    trainer = distil(full, student, split, settings, checkpoint, keep_last=settings.methods.trades_accuracy)
    log.info(
        "compress: validation NDCG@10 is %.4f, and %.4f with the full cache",
        *(trainer.progress.validation["ndcg@10"], full_validation["ndcg@10"]),
    )
    record = {"settings": asdict(settings), **asdict(trainer.progress), "full_validation": full_validation}
    return Bundle(
        trainer.best.cpu(),
        full.item_ids,
        full.popularity,
        full.rules,
        {**full.training, "collective": record},
    )


def start_student(
    teacher: SequenceModel, codes: tuple[LayerCode, ...], train: Histories, settings: Settings
) -> SequenceModel:
    samples = sample_activations(teacher, train, _SAMPLED_EVENTS, settings.seed)
    student = start_collective(teacher, codes, samples, settings.seed, settings.distill_dropout)
    if settings.methods.private_clip:
        clip_private(student, samples, settings.methods.private_clip)
    return student


def narrowed(full: Bundle, student: SequenceModel, split: Split, settings: Settings) -> Split:
    """`split`, with only the users to distil on."""
    train = chosen_users(student, _plain(full, settings), split.train, settings.methods, settings.seed)
    return replace(split, train=train)


def distil(
    full: Bundle,
    student: SequenceModel,
    split: Split,
    settings: Settings,
    checkpoint: Checkpoint | None = None,
    *,
    keep_last: bool,
) -> NextItemTrainer:
    """`full`'s model must be on the student's device."""
    counts = full.popularity.to(student.device)
    trainer = NextItemTrainer(
        "distil",
        student,
        ExtendedDistillation(_plain(full, settings), student, settings.methods, counts),
        split,
        settings,
        learning_rate=settings.distill_learning_rate,
        include_seen=full.rules.include_seen,
        keep_last=keep_last,
    )
    # While the weights move, vectors keep changing pool rows. Annealing lets the two settle together.
    trainer.run(settings.distill_epochs, checkpoint, anneal=True)
    return trainer


def _plain(full: Bundle, settings: Settings) -> Distillation:
    loss = SoftmaxLoss(full.popularity.to(full.model.device), settings.negatives)
    return Distillation(loss, full.model, settings.teacher_weight, settings.commitment)
