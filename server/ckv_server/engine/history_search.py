"""The best items by a history head: the user's own, merged with the best by base score."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ckv_kernels.ops import Backend
from ckv_models.bundle import Bundle
from ckv_models.heads.history import HistoryHead, Own
from ckv_models.sequence import SequenceModel
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.retrieval import Filter, ItemSearch, Ranking, keep, merged


class HistorySearch(ItemSearch):
    """It is as exact as the search by base score, since the head never lowers a score."""

    def __init__(self, bundle: Bundle, model: SequenceModel, _: Backend, options: EngineOptions) -> None:
        assert isinstance(model.output_head, HistoryHead)
        self._head, self._inputs = model.output_head, model.config.items
        plan = bundle.search if options.search == "auto" else None
        super().__init__(self._head.search_vectors(), bundle.fallback, plan)

    def is_finite(self, queries: Tensor, wanted: Filter) -> bool:
        return bool(self._head.scores(queries, [wanted.trail]).isfinite().all())

    @torch.inference_mode()
    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        by_base = super().search(self._head.search_queries(queries), filters)
        own = self._head.own([wanted.trail for wanted in filters])
        if any(len(wanted.unknown) for wanted in filters):
            own = self._renumbered(own, filters)
        raised = self._head.own_scores(queries, own)
        items, scores, stop, found = own.items.cpu().numpy(), raised.float().cpu().numpy(), 0, []
        for size, base, wanted in zip(own.sizes, by_base, filters, strict=True):
            order = stop + np.argsort(-scores[stop : stop + size])
            found.append(merged(keep(items[order], scores[order], wanted), base, wanted.k))
            stop += size
        return found

    def _renumbered(self, own: Own, filters: Sequence[Filter]) -> Own:
        items = own.items.cpu().numpy()
        for mine, wanted in zip(np.split(items, np.cumsum(own.sizes)[:-1]), filters, strict=True):
            later = mine >= self._inputs
            mine[later] = wanted.unknown[mine[later] - self._inputs]
        return own._replace(items=torch.from_numpy(items).to(own.items.device))
