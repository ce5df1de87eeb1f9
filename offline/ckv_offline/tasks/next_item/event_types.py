"""Which of a log's event types a model tells apart, and which it predicts."""

import logging

import numpy as np

from ckv_models.bundle import Bundle
from ckv_models.config import MAX_TYPES
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.training.settings import Settings

log = logging.getLogger(__name__)

_FEWEST_EVENTS = 20  # To learn what a type means.


def with_types(histories: Histories, settings: Settings, parent: Bundle | None) -> Histories:
    """The commonest type is the plain one, so an event with no type, or a strange one, counts as it does."""
    counts = np.bincount(
        np.zeros(0, int) if histories.types is None else histories.types[histories.positions()]
    )
    found = {histories.type_names[n]: counts[n] for n in np.argsort(-counts, kind="stable") if counts[n]}
    inputs = sorted([name for name in [*found][1:] if name and found[name] >= _FEWEST_EVENTS][:MAX_TYPES])
    if parent:
        inputs = list(parent.config.types or ())
    elif not settings.type_inputs:
        inputs = []
    targets = sorted({name.casefold() for name in settings.target_types or ()})
    if absent := [name for name in targets if name not in found]:
        types = ", ".join(filter(None, [*found][:10]))
        hint = f"the commonest are {types}" if types else "name the types' column with --type-col"
        problem = f"--target-types: no event that counts has the type {' or '.join(absent)}; {hint}"
        if absent == targets:
            raise InputError(problem)
        log.warning(f"warning: {problem}")
    if inputs or targets:
        told = f"tells {', '.join(inputs)} from other events" if inputs else "reads no event types"
        log.info(f"train: the model {told}, and predicts {', '.join(targets) or 'every event'}")
    return histories.typed(inputs, targets)
