"""Starting from an earlier bundle, on a log that may have new items."""

from dataclasses import asdict, replace
from typing import Any

import torch

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_models.sequence import SequenceModel

_RARE_SHARE = 0.1


def inherited_settings(parent: Bundle, chosen: dict[str, Any]) -> dict[str, Any]:
    """The settings that `parent` supplies. Its shape cannot be changed; the rest can."""
    config = parent.config
    shape = {"model": config.kind} | {n: getattr(config, n) for n in ("width", "layers", "heads", "window")}
    for name, value in shape.items():
        if chosen.get(name, value) != value:
            raise InputError(f"{name} is {value} in the bundle to start from, so it cannot be {chosen[name]}")
    inherited = {**shape, "include_seen": parent.rules.include_seen, "split": "time"}
    if config.codes and not chosen.keys() & {"code", "budget"}:
        inherited["codes"] = [asdict(replace(code, router="nearest")) for code in config.codes]
    return inherited


@torch.no_grad()
def grown_model(parent: Bundle, items: int, dropout: float) -> SequenceModel:
    """`parent`'s weights with a full cache, and rows for new items after its own.

    A new item starts beside the rarest known ones, so that it is not recommended before it is learned.
    """
    model = SequenceModel(replace(parent.config, items=items, codes=None), dropout)
    known = parent.model.item_vectors.cpu()
    rare = parent.popularity.argsort(stable=True)[: max(1, int(_RARE_SHARE * len(known)))]
    vectors = torch.cat((known, model.item_vectors[len(known) :] + known[rare].mean(0)))
    weights = {**parent.model.state_dict(), "embedding.weight": vectors}
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model
