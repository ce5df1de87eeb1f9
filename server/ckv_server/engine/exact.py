"""The exact best items under each request's filter, selected where the scores are computed."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels.cpu import search
from ckv_kernels.cpu.screen import item_table
from ckv_kernels.cpu.search import ALLOWED, BOOSTS, EXCLUDED, SEEN
from ckv_models.transfers import download, joined_for, upload
from ckv_server.engine.filters import Filter, Ranking, pack

_SCORES_AT_ONCE = 1 << 25


class ScreenedItems:
    """For float32 on a CPU. Any thread may search."""

    def __init__(self, vectors: Tensor, biased: bool) -> None:
        """If `biased`, the last column is a bias, and each query's last is 1."""
        rows = vectors.detach().numpy()
        self._vectors = vectors
        self.table = item_table(rows[:, : rows.shape[1] - biased], rows[:, -1] if biased else None)

    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        rows, (requests, lists, boosts, amounts) = np.ascontiguousarray(queries.numpy()), pack(filters)
        items, scores, counts = search.search(
            self.table, rows, requests, np.concatenate(lists), boosts, amounts
        )
        found: list[Ranking] = []
        start = 0
        for count in counts.tolist():
            if count == search.NOT_FINITE:
                found += scan(self._vectors, queries[len(found), None], [filters[len(found)]])
                continue
            found.append(Ranking(items[start : start + count], scores[start : start + count]))
            start += count
        return found


def scan(vectors: Tensor, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
    """Scores every item, on any device."""
    step = max(1, _SCORES_AT_ONCE // len(vectors))
    parts = (slice(first, first + step) for first in range(0, len(filters), step))
    return [found for part in parts for found in select(queries[part] @ vectors.T, filters[part])]


def select(scores: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
    """From [requests, items] scores."""
    selection = Selection(filters, scores.device)
    values, items = download(*selection.best(scores))
    return selection.rankings(values.numpy(), items.numpy())


class Selection:
    """A batch's filters, which go to the device in one copy, as runs of items that each add to a row."""

    def __init__(self, filters: Sequence[Filter], device: torch.device) -> None:
        requests, lists, boosts, amounts = pack(filters)
        rows, narrowed = np.arange(len(filters)), requests[:, ALLOWED] >= 0
        parts = [
            _runs(rows[narrowed], requests[narrowed, ALLOWED : ALLOWED + 2], np.float32(0)),
            _runs(rows, requests[:, SEEN : SEEN + 2], np.float32(-np.inf)),
            _runs(rows, requests[:, EXCLUDED : EXCLUDED + 2], np.float32(-np.inf)),
        ]
        if len(boosts):
            counts = requests[:, BOOSTS + 1] - requests[:, BOOSTS]
            own = np.repeat(requests[:, BOOSTS] - np.cumsum(counts) + counts, counts) + np.arange(
                counts.sum()
            )
            parts.append(_runs(np.repeat(rows, counts), boosts[own], amounts[own]))
        runs = np.concatenate(parts)
        stops = np.cumsum(runs[:, 1])
        runs[:, 2] -= stops - runs[:, 1]
        self._ks, self._runs, self._total = requests[:, search.K], len(runs), int(stops[-1])
        self._narrowed, self._allowed = len(parts[0]), int(parts[0][:, 1].sum())
        self._sent = upload(joined_for(device, [runs.ravel(), *lists]), device)

    def best(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        items, sent = scores.shape[1], self._sent
        if self._total or self._narrowed:
            table = sent[: 4 * self._runs].view(-1, 4)
            row, _, start, amount = table.repeat_interleave(table[:, 1], 0, output_size=self._total).unbind(1)
            item = sent[4 * self._runs :][start + torch.arange(self._total, device=sent.device)]
            places = row.long() * (items + 1) + item.clamp(max=items)
            scores = torch.nn.functional.pad(scores, (0, 1))  # For the items that another search scores.
            flat, added = scores.view(-1), amount.contiguous().view(torch.float32)
            if self._narrowed:
                kept = flat[places[: self._allowed]]
                scores.index_fill_(0, table[: self._narrowed, 0].long(), -torch.inf)
                flat[places[: self._allowed]] = kept
            flat.index_add_(0, places, added.to(scores.dtype))
            flat.index_fill_(0, places.where(added.isinf(), items), -torch.inf)  # Even a NaN.
        best = scores[:, :items].topk(min(int(self._ks.max()), items))
        return best.values.float(), best.indices

    def rankings(self, values: NDArray[np.float32], items: NDArray[np.int64]) -> list[Ranking]:
        found = [*map(Ranking, items, values)]
        for row in np.flatnonzero((values[:, -1] == -np.inf) | (self._ks < values.shape[1])).tolist():
            count = min(np.count_nonzero(values[row] != -np.inf), self._ks[row])
            found[row] = Ranking(items[row, :count], values[row, :count])
        return found


def _runs(
    rows: NDArray[np.int64], spans: NDArray[np.int64], amounts: np.float32 | NDArray[np.float32]
) -> NDArray[np.int32]:
    """Each one's request, length, start, and the bits of what it adds."""
    runs = np.empty((len(rows), 4), np.int32)
    runs[:, 0], runs[:, 1], runs[:, 2] = rows, spans[:, 1] - spans[:, 0], spans[:, 0]
    runs[:, 3] = amounts.view(np.int32)
    return runs
