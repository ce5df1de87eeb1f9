"""The best items by a click model, which must run on each candidate."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels import ops
from ckv_models.bundle import Bundle
from ckv_models.cache_layout import CacheRows
from ckv_models.click_model import ClickModel
from ckv_models.sequence import SequenceModel
from ckv_models.transfers import download, joined_for, upload
from ckv_server.engine.batch import Forward
from ckv_server.engine.click_forward import ByIdForward, ClickForward, WindowRows
from ckv_server.engine.click_scorer import ClickScorer
from ckv_server.engine.filters import Filter, Ranking, boosted, rank
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.retrieval import ItemSearch
from ckv_server.engine.self_check import SelfCheck

SHORTLIST = 1024
"""A request with more eligible items than this, and than it asks for, has only the most clicked scored.

As many of its boosted items are scored beside them.
"""


class _Limits(NamedTuple):
    """On one pass, in `ClickScorer.scratch`'s numbers."""

    alone: int  # A request that needs more has its candidates scored in parts.
    shared: int  # For several requests. A CPU gains nothing once they outgrow its caches.
    padding: int  # What a request may add by joining others: about the cost of a pass of its own.


_LIMITS = {"cpu": _Limits(1 << 20, 1 << 19, 1 << 15), "cuda": _Limits(1 << 25, 1 << 25, 1 << 25)}


class _Pass(NamedTuple):
    """Some of a batch's requests, and the shape that they are padded to."""

    candidates: int
    events: int
    hold: bool
    rows: list[int]


class ClickSearch(ItemSearch):
    """Its queries are `ClickForward`'s rows, and its scores are probabilities."""

    def __init__(
        self, bundle: Bundle, model: SequenceModel, backend: ops.Backend, options: EngineOptions
    ) -> None:
        assert isinstance(model, ClickModel)
        super().__init__(bundle.popularity[:, None][:, :0], bundle.popularity)
        self._model, self._backend, self._options = model, backend, options
        self._rows, self._scorer = WindowRows(model.config), ClickScorer(model, backend, options.attention)
        self._device, self._columns = model.device, model.config.context_columns
        self._limits = _LIMITS[self._device.type]

    def reading(self, forward: Forward, kv_cache: PagedKVCache) -> Forward:
        if self._model.by_id:
            forward = ByIdForward(self._model, kv_cache, self._backend, self._options)
        return ClickForward(forward, kv_cache, self._model.config)

    def verify(self, check: SelfCheck, records: CacheRows, query: Tensor) -> None:
        [chances] = self._chances(query[None], [check.candidates.numpy()], [None], hold=False)
        check.verify_clicks(records, torch.from_numpy(chances).to(query.device))

    def is_finite(self, queries: Tensor, wanted: Filter) -> bool:
        return bool(np.isfinite(self.search(queries, [wanted])[0].scores).all())

    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        return self._best(queries, filters) if filters else []

    def popular(self, wanted: Filter) -> Ranking:
        """The model's probabilities for a user with no history."""
        return self._best(None, [wanted])[0]

    def _best(self, queries: Tensor | None, filters: Sequence[Filter]) -> list[Ranking]:
        shortlists, found = [*map(self._shortlist, filters)], []
        chances = self._chances(queries, shortlists, [wanted.context for wanted in filters])
        for items, own, wanted in zip(shortlists, chances, filters, strict=True):
            best = rank(items, boosted(items, own, wanted.boosts))
            found.append(Ranking(best.items[: wanted.k], best.scores[: wanted.k]))
        return found

    def _shortlist(self, wanted: Filter) -> NDArray[np.int64]:
        plain = wanted._replace(k=max(wanted.k, SHORTLIST), boosts=())
        items = super().popular(plain).items
        if raised := [(members, 2.0) for members, amount in wanted.boosts if amount > 0]:  # Above any share.
            items = np.union1d(items, super().popular(plain._replace(boosts=raised)).items)
        return items

    @torch.inference_mode()
    def _chances(
        self,
        queries: Tensor | None,
        items: Sequence[NDArray[np.int64]],
        contexts: Sequence[Mapping[str, str] | None],
        *,
        hold: bool = True,
    ) -> list[NDArray[np.float32]]:
        """Of each request's items. On a GPU that takes one upload, and one download."""
        windows = [(0, False)] * len(items) if queries is None else self._rows.bounds(queries)
        requests = [
            _Pass(len(own), events, hold and holds, [row])
            for row, (own, (events, holds)) in enumerate(zip(items, windows, strict=True))
            if len(own)
        ]
        chances = [np.empty(0, np.float32)] * len(items)
        if not (passes := [*self._merged(requests)]):
            return chances
        tables = [self._table(each, items, contexts).ravel() for each in passes]
        sent = upload(joined_for(self._device, tables), self._device).long().split([*map(len, tables)])
        scored = [self._score_pass(queries, *pair) for pair in zip(passes, sent, strict=True)]
        for each, padded in zip(passes, download(*scored), strict=True):
            for row, own in zip(each.rows, padded.numpy(), strict=True):
                chances[row] = own[: len(items[row])]
        return chances

    def _merged(self, requests: list[_Pass]) -> Iterator[_Pass]:
        """Requests of about one shape share a pass."""
        last, size = None, 0
        for request in sorted(requests):
            own = self._scratch(request)
            if last:
                events, hold = max(last.events, request.events), last.hold or request.hold
                both = _Pass(request.candidates, events, hold, last.rows + request.rows)
                if (joint := self._scratch(both)) <= min(
                    self._limits.shared, size + own + self._limits.padding
                ):
                    last, size = both, joint
                    continue
                yield last
            last, size = request, own
        if last:
            yield last

    def _scratch(self, shape: _Pass) -> int:
        hold = self._model.config.hold
        typical = len(hold.items) if hold and shape.hold else 0
        return len(shape.rows) * self._scorer.scratch(shape.candidates + typical, shape.events)

    def _table(
        self, shape: _Pass, items: Sequence[NDArray[np.int64]], contexts: Sequence[Mapping[str, str] | None]
    ) -> NDArray[np.int32]:
        """For each request: its row of the queries, its context's rows, and its items, padded with item 0."""
        first, row_of = 1 + len(self._columns), self._model.context_row
        table = np.zeros((len(shape.rows), first + shape.candidates), np.int32)
        table[:, 0] = shape.rows
        for line, row in zip(table, shape.rows, strict=True):
            if context := contexts[row]:
                line[1:first] = [row_of(column, context.get(column, "")) for column in self._columns]
            line[first : first + len(items[row])] = items[row]
        return table

    def _score_pass(self, queries: Tensor | None, shape: _Pass, table: Tensor) -> Tensor:
        rows, context, items = table.view(len(shape.rows), -1).split(
            [1, len(self._columns), shape.candidates], dim=1
        )
        windows = None if queries is None else self._rows.open(queries, rows[:, 0], shape.events)
        return self._scorer.probabilities(
            windows, items, context, hold=shape.hold, most=self._limits.alone
        ).float()
