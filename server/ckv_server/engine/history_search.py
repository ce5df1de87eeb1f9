"""The best items by a history head: the user's own, merged with the best by base score."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckv_kernels.cpu.linear import PANEL, pack
from ckv_kernels.cpu.own_scores import LANES, Head, own_scores
from ckv_kernels.ops import Backend
from ckv_models.bundle import Bundle
from ckv_models.config import ModelConfig
from ckv_models.heads.history import HistoryHead
from ckv_models.sequence import SequenceModel
from ckv_models.trail import GAP_SECONDS
from ckv_models.transfers import Download
from ckv_server.engine.filters import Filter, Ranking, best_of, merged
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.retrieval import ItemSearch


class HistorySearch(ItemSearch):
    """It is as exact as the search by base score, since the head never lowers a score."""

    def __init__(self, bundle: Bundle, model: SequenceModel, _: Backend, options: EngineOptions) -> None:
        assert isinstance(model.output_head, HistoryHead)
        self._head = model.output_head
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
        trails, unknown = [each.trail for each in filters], [each.unknown for each in filters]
        if self._screened and self._packed:
            by_base = super().search(searched, filters)
            stops = np.cumsum([(len(each.trail), len(each.unknown)) for each in filters], 0)
            rows = np.ascontiguousarray(searched.numpy())
            items, scores, counts = own_scores(
                self._packed,
                self._screened.table,
                rows,
                np.concatenate(trails),
                np.concatenate(unknown),
                stops,
            )
            sizes = counts.tolist()
        else:
            own = self._head.own(trails, unknown)
            raised = self._head.own_scores(queries, own).float()
            arriving = Download(raised) if raised.is_cuda else None  # The search's wait covers this too.
            by_base = super().search(searched, filters)
            items, scores, sizes = (
                own.numbers,
                (arriving.wait()[0] if arriving else raised).numpy(),
                own.sizes,
            )
        found, stop = [], 0
        for size, base, wanted in zip(sizes, by_base, filters, strict=True):
            mine, stop = slice(stop, stop + size), stop + size
            found.append(merged(best_of(items[mine], scores[mine], wanted), base, wanted.k))
        return found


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
