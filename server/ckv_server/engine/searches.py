"""The engine's half of each output head: how its best items are found."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ckv_kernels.ops import Backend
from ckv_models.bundle import Bundle
from ckv_models.sequence import SequenceModel
from ckv_server.engine.click_search import ClickSearch
from ckv_server.engine.exact import select
from ckv_server.engine.filters import Filter, Ranking
from ckv_server.engine.history_search import HistorySearch
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.retrieval import ItemSearch


class _ScanSearch(ItemSearch):
    """Has the head score every item. It serves any head that has nothing faster."""

    def __init__(self, bundle: Bundle, model: SequenceModel, backend: Backend, _: EngineOptions) -> None:
        super().__init__(bundle.popularity[:, None][:, :0], bundle.fallback)
        self._head = model.output_head

    def is_finite(self, queries: Tensor, wanted: Filter) -> bool:
        return bool(self._head.scores(queries, [wanted.trail]).isfinite().all())

    @torch.inference_mode()
    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        return select(self._head.scores(queries, [wanted.trail for wanted in filters]), filters)


def _by_product(bundle: Bundle, model: SequenceModel, _: Backend, options: EngineOptions) -> ItemSearch:
    faiss = options.search == "faiss"
    return ItemSearch(model.output_head.item_vectors, bundle.popularity, bundle.search, faiss=faiss)


SEARCHES: dict[str, Callable[[Bundle, SequenceModel, Backend, EngineOptions], ItemSearch]] = {
    "dot": _by_product,
    "history": HistorySearch,
    "click": ClickSearch,
}


def choose_search(
    bundle: Bundle, model: SequenceModel, backend: Backend, options: EngineOptions
) -> ItemSearch:
    """`model` is the bundle's, on the device."""
    return SEARCHES.get(model.config.head_name, _ScanSearch)(bundle, model, backend, options)
