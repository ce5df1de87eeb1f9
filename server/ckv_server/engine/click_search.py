"""The best items by a click model, which must run on each candidate."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ckv_kernels import ops
from ckv_kernels.layout import Scoring, Spans
from ckv_models.bundle import Bundle
from ckv_models.cache_layout import CacheLayout, CacheRows
from ckv_models.click_blocks import CandidateQuery, LayerKV
from ckv_models.click_model import Attend, ClickModel
from ckv_models.config import ModelConfig
from ckv_models.kv_formats import format_of
from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_server.engine.batch import Forward
from ckv_server.engine.click_forward import ByIdForward, ClickForward, Window, numbers_in, open_window
from ckv_server.engine.filters import Filter, Ranking, boosted, rank
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.retrieval import ItemSearch
from ckv_server.engine.self_check import SelfCheck

SHORTLIST = 1024
"""A request with more eligible items than this, and than it asks for, has only the most clicked scored.

As many of its boosted items are scored beside them.
"""

_SCORES_AT_ONCE = 1 << 20  # Bounds the scratch memory of many candidates on a long window.


class ClickSearch(ItemSearch):
    """Its queries are `ClickForward`'s rows, and its scores are probabilities."""

    def __init__(
        self, bundle: Bundle, model: SequenceModel, backend: ops.Backend, options: EngineOptions
    ) -> None:
        assert isinstance(model, ClickModel)
        super().__init__(bundle.popularity[:, None][:, :0], bundle.popularity)
        self._layout = CacheLayout(model.config)
        self._model, self._backend, self._options, config = model, backend, options, model.config
        self._formats = [format_of(block, backend, faiss=False) for block in model.blocks]
        self._on_codes = [
            (block.keys.codebook(config.heads), block.values.codebook(config.heads), block.lag_bias())
            for block in model.blocks
            if isinstance(block.keys, Pool) and isinstance(block.values, Pool)
            if _attends_on_codes(config, options.attention)
        ]

    def reading(self, forward: Forward, kv_cache: PagedKVCache) -> Forward:
        if self._model.by_id:
            forward = ByIdForward(self._model, kv_cache, self._backend, self._options)
        return ClickForward(forward, kv_cache, self._model.config)

    def verify(self, check: SelfCheck, records: CacheRows, query: Tensor) -> None:
        window = open_window(query, self._layout, self._model.config)._replace(settled=None)
        check.verify_clicks(records, self.probabilities(window, check.candidates))

    def is_finite(self, queries: Tensor, wanted: Filter) -> bool:
        return bool(np.isfinite(self.search(queries, [wanted])[0].scores).all())

    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        return [
            self._best(open_window(row, self._layout, self._model.config), wanted)
            for row, wanted in zip(queries, filters, strict=True)
        ]

    def popular(self, wanted: Filter) -> Ranking:
        """The model's probabilities for a user with no history."""
        return self._best(None, wanted)

    def _best(self, window: Window | None, wanted: Filter) -> Ranking:
        plain = wanted._replace(k=max(wanted.k, SHORTLIST), boosts=())
        items = super().popular(plain).items
        if raised := [(members, 2.0) for members, amount in wanted.boosts if amount > 0]:  # Above any share.
            items = np.union1d(items, super().popular(plain._replace(boosts=raised)).items)
        chances = self.probabilities(window, torch.from_numpy(items), wanted.context).float().cpu().numpy()
        best = rank(items, boosted(items, chances, wanted.boosts))
        return Ranking(best.items[: wanted.k], best.scores[: wanted.k])

    @torch.inference_mode()
    def probabilities(
        self, window: Window | None, items: Tensor, context: Mapping[str, str] | None = None
    ) -> Tensor:
        model, config = self._model, self._model.config
        if not len(items):
            return model.prior[:0]
        attend, first = self._reader(window.now if window else None)
        rows = [
            model.context_row(column, (context or {}).get(column, "")) for column in config.context_columns
        ]
        given = torch.tensor([[rows]], dtype=torch.long, device=model.device)
        parts = items.to(model.device).split(max(16, _SCORES_AT_ONCE // (config.heads * config.window)))
        logits = torch.cat([model.predict(part[None], attend, first, given)[0] for part in parts])
        if config.hold and window and window.settled is not None:
            typical = given.new_tensor([config.hold.items])
            before = model.predict(typical, *self._reader(window.settled))
            logits += (before - model.predict(typical, attend, first)).mean()
        return logits.sigmoid()

    def _reader(self, window: CacheRows | None) -> tuple[Attend, LayerKV | None]:
        if not window:
            return _read_nothing(self._model.config, self._model.prior), None
        if self._on_codes:
            return lambda layer, query: self._read_codes(window, layer, query), None
        model, columns = self._model, {name: column[None] for name, column in window.columns.items()}
        known = torch.tensor([[len(window)]], device=model.device)
        past = model.past(numbers_in(columns["number"])) if "number" in columns else None
        categories = past.categories if past else columns.get("category")
        expanded = (
            model.from_ids(past.items[0])
            if past and model.by_id and n == 0
            else kv.decode(window.keys[n], window.values[n])
            for n, kv in enumerate(self._formats)
        )
        layers = [LayerKV(key[None], value[None], categories, known, past) for key, value in expanded]
        return lambda layer, query: model.readers[layer].attend(query, layers[layer]), layers[0]

    def _read_codes(self, window: CacheRows, layer: int, candidates: CandidateQuery) -> Tensor:
        keys, values, lag_bias = self._on_codes[layer]
        query = candidates.query[0].unflatten(1, (self._model.config.heads, -1))
        zero = torch.zeros(1, dtype=torch.int32, device=query.device)
        span = Spans(zero[None], zero, zero + len(window), self._model.config.window)
        scoring = Scoring(self._model.blocks[layer].softmax, lag_bias.contiguous())
        codes = window.layer(layer)
        return ops.attend_candidates(query, *codes, keys, values, span, scoring, self._backend).flatten(1)[
            None
        ]


def _read_nothing(config: ModelConfig, like: Tensor) -> Attend:
    return lambda layer, query: like.new_zeros(*query.query.shape[:2], config.width)


def _attends_on_codes(config: ModelConfig, attention: str) -> bool:
    """A search needs the vectors, and so does weighing events by their outcomes.

    Otherwise each candidate reads the pools or the window: the smaller.
    """
    if config.kind != "hstu" or config.non_clicks or attention == "expand":
        return False
    rows = max((code.keys.entries + code.values.entries for code in config.codes or ()), default=0)
    return attention == "codes" or rows < 2 * config.window
