"""Leaving out the items that have gone too long without events."""

import logging
import time
from dataclasses import replace

import numpy as np
import torch

from ckv_models.bundle import Bundle
from ckv_models.click_model import new_model
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories

log = logging.getLogger(__name__)

_DAY = 86_400e6
_WRONG_CLOCKS = 0.001  # The share of events, at each end, that is not trusted to say when the log runs.


def retire(
    item_index: dict[str, int],
    parent: Bundle | None,
    events: Histories,
    days: float | None,
    timed: bool = True,
) -> tuple[dict[str, int], Bundle | None]:
    """A model's numbering, and its parent, with only the items of the last `days` of these events."""
    if days is None:
        return item_index, parent
    positions = events.positions()
    items, times = events.items[positions], events.times[positions]
    if not (timed and times.any()):
        raise InputError("--retire-days needs a log with times, and this one has none")
    first = float(np.quantile(times, _WRONG_CLOCKS, method="lower"))
    last = min(float(np.quantile(times, 1 - _WRONG_CLOCKS, method="higher")), time.time() * 1e6)
    if first > last - days * _DAY:  # So an item that the log lacks may have had an event just before it.
        span = max(last - first, 0) / _DAY
        log.warning(
            f"warning: the log covers {span:,.1f} days, less than --retire-days, so no item is retired"
        )
        return item_index, parent
    live = {events.item_ids[item] for item in np.unique(items[times >= last - days * _DAY])}
    kept = [item for item in item_index if item in live]
    log.info(
        f"train: retiring {len(item_index) - len(kept):,} of {len(item_index):,} items, "
        f"which have no event in the log's last {days:g} days"
    )
    return {item: number for number, item in enumerate(kept)}, parent and _with_only(parent, live)


def _with_only(parent: Bundle, live: set[str]) -> Bundle:
    rows = torch.tensor([row for row, item in enumerate(parent.item_ids) if item in live], dtype=torch.long)
    if not (inputs := int((rows < parent.config.items).sum())):
        raise InputError("--retire-days leaves no item of the bundle to start from; train without it")
    model = new_model(replace(parent.config, items=inputs, outputs=parent.config.outputs and len(rows)))
    weights = parent.model.state_dict()
    for name, smaller in model.state_dict().items():
        if smaller.shape != weights[name].shape:
            weights[name] = weights[name][rows[: len(smaller)]]
    model.load_state_dict(weights)
    item_ids = [parent.item_ids[row] for row in rows.tolist()]
    reduced = replace(parent, model=model.eval(), item_ids=item_ids, popularity=parent.popularity[rows])
    if content := parent.content:
        reduced.content = replace(content, known=content.known.take(rows))
    reduced.version = parent.version  # It stands for its parent in the record.
    return reduced
