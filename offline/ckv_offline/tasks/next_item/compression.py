"""The student that a next-item model is distilled into, and its trainer."""

from dataclasses import replace

from ckv_models.bundle import Bundle
from ckv_models.config import LayerCode
from ckv_models.sequence import SequenceModel
from ckv_offline.compression.pool_start import start_collective
from ckv_offline.data.histories import Histories, Split
from ckv_offline.data.lookalikes import without_lookalikes
from ckv_offline.data.splits import split_of
from ckv_offline.tasks.next_item.activations import sample_activations
from ckv_offline.tasks.next_item.methods.merging import merged_start, sample_gradients
from ckv_offline.tasks.next_item.methods.objective import ExtendedDistillation
from ckv_offline.tasks.next_item.methods.tail_clip import clip_private
from ckv_offline.tasks.next_item.methods.user_choice import chosen_users
from ckv_offline.tasks.next_item.objectives import Distillation, SoftmaxLoss
from ckv_offline.tasks.next_item.trainer import NextItemTrainer
from ckv_offline.training.settings import Settings

_SAMPLED_EVENTS = 65_536


def distiller(
    full: Bundle, data: Histories, codes: tuple[LayerCode, ...], settings: Settings
) -> NextItemTrainer:
    split = split_of(full.as_trained("compression"), data)
    if full.training.get("caught_up"):  # The student would otherwise be judged on events that only it lacks.
        split = replace(split, train=split.validation.histories)
    if not full.training.get("without_lookalikes"):
        train = without_lookalikes(split.train, settings.methods.lookalikes, announce=True)
        split = replace(split, train=train)
    student = start_student(full.model, codes, split.train, settings)
    split = narrowed(full, student, split, settings)
    return student_trainer(full, student, split, settings, keep_last=settings.methods.trades_accuracy)


def start_student(
    teacher: SequenceModel, codes: tuple[LayerCode, ...], train: Histories, settings: Settings
) -> SequenceModel:
    if factor := settings.methods.pool_merging:
        samples, _ = sampled = sample_gradients(teacher, train, _SAMPLED_EVENTS, settings.seed)
        student = merged_start(teacher, codes, sampled, factor, settings.seed, settings.distill_dropout)
    else:
        samples = sample_activations(teacher, train, _SAMPLED_EVENTS, settings.seed)
        student = start_collective(teacher, codes, samples, settings.seed, settings.distill_dropout)
    if settings.methods.private_clip:
        clip_private(student, samples, settings.methods.private_clip)
    return student


def narrowed(full: Bundle, student: SequenceModel, split: Split, settings: Settings) -> Split:
    """`split`, with only the users to distil on."""
    train = chosen_users(student, _plain(full, settings), split.train, settings.methods, settings.seed)
    return replace(split, train=train)


def student_trainer(
    full: Bundle,
    student: SequenceModel,
    split: Split,
    settings: Settings,
    *,
    keep_last: bool,
) -> NextItemTrainer:
    """`full`'s model must be on the student's device."""
    counts = full.popularity.to(student.device)
    return NextItemTrainer(
        "distil",
        student,
        ExtendedDistillation(_plain(full, settings), student, settings.methods, counts),
        split,
        settings,
        learning_rate=settings.distill_learning_rate,
        include_seen=full.rules.include_seen,
        keep_last=keep_last,
    )


def _plain(full: Bundle, settings: Settings) -> Distillation:
    loss = SoftmaxLoss(full.popularity.to(full.model.device), settings.negatives)
    return Distillation(loss, full.model, settings.teacher_weight, settings.commitment)
