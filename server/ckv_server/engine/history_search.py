"""The best items by a history head: the user's own, merged with the best by base score."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ckv_kernels.cpu.linear import PANEL, pack
from ckv_kernels.cpu.own_scores import LANES, Head, own_scores
from ckv_kernels.ops import Backend
from ckv_models.bundle import Bundle
from ckv_models.config import ModelConfig
from ckv_models.heads.history import HistoryHead, Own
from ckv_models.sequence import SequenceModel
from ckv_models.trail import GAP_SECONDS
from ckv_models.transfers import download
from ckv_server.engine.filters import Filter, Ranking, best_of, merged
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.retrieval import ItemSearch


class HistorySearch(ItemSearch):
    """It is as exact as the search by base score, since the head never lowers a score."""

    def __init__(self, bundle: Bundle, model: SequenceModel, _: Backend, options: EngineOptions) -> None:
        assert isinstance(model.output_head, HistoryHead)
        self._head, self._inputs = model.output_head, model.config.items
        faiss = options.search == "faiss"
        super().__init__(
            self._head.search_vectors(), bundle.fallback, bundle.search, faiss=faiss, biased=True
        )
        self._packed = _pack(self._head, model.config) if self._screened else None

    def is_finite(self, queries: Tensor, wanted: Filter) -> bool:
        return bool(self._head.scores(queries, [wanted.trail]).isfinite().all())

    @torch.inference_mode()
    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        searched = self._head.search_queries(queries)
        by_base = super().search(searched, filters)
        if self._screened and self._packed:
            trails, unknown = [each.trail for each in filters], [each.unknown for each in filters]
            stops = np.cumsum([(len(each.trail), len(each.unknown)) for each in filters], 0)
            rows = np.ascontiguousarray(searched.numpy())
            items, scores, sizes = own_scores(
                self._packed,
                self._screened.table,
                rows,
                np.concatenate(trails),
                np.concatenate(unknown),
                stops,
            )
        else:
            items, scores, sizes = self._own_scores(queries, filters)
        found, stop = [], 0
        for size, base, wanted in zip(sizes.tolist(), by_base, filters, strict=True):
            mine, stop = slice(stop, stop + size), stop + size
            found.append(merged(best_of(items[mine], scores[mine], wanted), base, wanted.k))
        return found

    def _own_scores(self, queries: Tensor, filters: Sequence[Filter]) -> tuple[NDArray, NDArray, NDArray]:
        own = self._head.own([wanted.trail for wanted in filters])
        if any(len(wanted.unknown) for wanted in filters):
            own = self._renumbered(own, filters)
        items, scores = download(own.items, self._head.own_scores(queries, own).float())
        return items.numpy(), scores.numpy(), np.array(own.sizes)

    def _renumbered(self, own: Own, filters: Sequence[Filter]) -> Own:
        items = own.items.cpu().numpy()
        for mine, wanted in zip(np.split(items, np.cumsum(own.sizes)[:-1]), filters, strict=True):
            later = mine >= self._inputs
            mine[later] = wanted.unknown[mine[later] - self._inputs]
        return own._replace(items=torch.from_numpy(items).to(own.items.device))


def _pack(head: HistoryHead, config: ModelConfig) -> Head:
    first, last = (cast(nn.Linear, head.network[n]) for n in (0, -1))
    weights = (first.weight * head.scale).double()
    bias = first.bias - weights @ head.shift.double()
    inputs, outputs = -len(head.floors) % LANES, -len(bias) % PANEL
    blend = head.blend.clone()
    blend[3] += blend[0] * last.bias[0]
    return Head(
        F.pad(head.floors, (0, inputs), value=1).numpy(),
        head.trends.numpy(),
        pack(F.pad(weights, (0, inputs, 0, outputs)).numpy(), F.pad(bias, (0, outputs)).numpy()),
        F.pad(last.weight[0], (0, outputs)).numpy(),
        blend.numpy(),
        GAP_SECONDS,
        config.items,
        config.type_count,
        bool(config.visits),
    )
