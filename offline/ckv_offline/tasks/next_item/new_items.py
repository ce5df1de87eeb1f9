"""A catalogue's items that a bundle lacks, scored as a server with that catalogue would score them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.cache_layout import SPARE_EVENTS
from ckv_models.config import ModelConfig
from ckv_models.content import PAST_EVENTS
from ckv_offline.data.histories import Histories
from ckv_offline.tasks.next_item.ranking import Positions
from ckv_store.events import ItemUpdate


def pasts_of(
    config: ModelConfig, log: Histories, starts: Positions, ends: Positions
) -> list[NDArray[np.int32]]:
    """The items that a server has at hand for each span: those of the trail, or else the last few."""
    if not config.own_new_items:
        log, placed = log.first_items(config.items)
        starts, ends = placed(starts), placed(ends)
    length = min(config.history, PAST_EVENTS) if config.history else SPARE_EVENTS + 1
    spans = (log.items[max(start, end - length) : end] for start, end in zip(starts, ends, strict=True))
    return [items[items < config.items] for items in spans]


class NewItems:
    """They follow the bundle's own items."""

    def __init__(self, bundle: Bundle, items: Sequence[ItemUpdate]) -> None:
        assert bundle.content
        self._content, self._config, self.item_ids = bundle.content, bundle.config, [i.item_id for i in items]
        self._candidates = bundle.content.candidates(bundle.content.vocabulary.describe(items))

    def __call__(
        self, scores: Tensor, users: Tensor, log: Histories, starts: Positions, ends: Positions
    ) -> Tensor:
        """One that the user has met may have a higher score already, from a history head."""
        own = self._content.scores(users, pasts_of(self._config, log, starts, ends), self._candidates)
        columns = scores[:, self._config.output_items :][:, : len(self.item_ids)]
        columns.copy_(torch.maximum(columns, own.to(scores)))
        return scores


def with_new_items(bundle: Bundle, log: Histories) -> tuple[Histories, NewItems | None]:
    """The log in the bundle's numbering, and the new items of the log's catalogue."""
    if not log.catalogue or not bundle.content:
        return log.numbered_by(bundle), None
    bundle.content.check_vectors(log.catalogue)
    items = [item for item in log.catalogue if item.item_id not in bundle.output_index and not item.hidden]
    new = NewItems(bundle, items) if items else None
    return log.numbered_by(bundle, new.item_ids if new else ()), new
