"""What a bundle's own training record says against swapping it in."""

from typing import Any

from ckv_models.bundle import Bundle

_CHANCE = {"ndcg@10": 0.0, "auc": 0.5}
_FAR_WORSE = 0.5  # Of the lead over chance. The two were seldom validated on the same events.


def doubts(new: Bundle, old: Bundle) -> list[str]:
    found = []
    if _recorded(new.training, "full", "best_epoch") == 0:
        weights = "its parent's" if "warm_start" in new.training else "random"
        found.append(f"the training of model {new.version} kept epoch 0, whose weights are {weights}")
    for metric, chance in _CHANCE.items():
        ours, theirs = _validation(new, metric), _validation(old, metric)
        if (
            ours is not None
            and theirs is not None
            and ours < theirs - (1 - _FAR_WORSE) * abs(theirs - chance)
        ):
            found.append(
                f"model {new.version} recorded a validation {metric.upper()} of {ours:.4f}, "
                f"against {theirs:.4f} for {old.version}, which it replaces"
            )
    return found


def _validation(bundle: Bundle, metric: str) -> float | None:
    phase = "collective" if "collective" in bundle.training else "full"
    return _recorded(bundle.training, phase, "validation", metric)


def _recorded(record: Any, *keys: str) -> float | None:
    """The record may hold anything, since nothing that serves depends on it."""
    for key in keys:
        record = record.get(key) if isinstance(record, dict) else None
    return record if isinstance(record, int | float) else None
