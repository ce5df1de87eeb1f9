"""The exact best items under each request's filter, selected where the scores are computed."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels.cpu import search
from ckv_kernels.cpu.screen import item_table
from ckv_kernels.cpu.search import ALLOWED, BOOSTS, EXCLUDED, SEEN
from ckv_models.transfers import download, upload
from ckv_server.engine.filters import Filter, Ranking, pack

_SCORES_AT_ONCE = 1 << 25


class ScreenedItems:
    """For float32 on a CPU. Any thread may search."""

    def __init__(self, vectors: Tensor, biased: bool) -> None:
        """If `biased`, the last column is a bias, and each query's last is 1."""
        rows = vectors.detach().numpy()
        self._vectors, self._width = vectors, rows.shape[1] - biased
        self.table = item_table(rows[:, : self._width], rows[:, -1] if biased else None)

    def search(self, queries: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        rows = np.ascontiguousarray(queries.numpy()[:, : self._width])
        items, scores, counts = search.search(self.table, rows, *pack(filters))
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
    """From [requests, items] scores. A GPU gets the filters in one copy, and gives the results in one."""
    requests, lists, boosts, amounts = pack(filters)
    rows, items = np.arange(len(filters)), scores.shape[1]
    narrowed = requests[:, ALLOWED] >= 0
    by_boost = requests[:, BOOSTS + 1] - requests[:, BOOSTS]
    own = np.repeat(requests[:, BOOSTS] - np.cumsum(by_boost) + by_boost, by_boost) + np.arange(
        by_boost.sum()
    )
    runs = np.concatenate(
        (
            _runs(rows[narrowed], requests[narrowed, ALLOWED : ALLOWED + 2], np.float32(0)),
            _runs(rows, requests[:, SEEN : SEEN + 2], np.float32(-np.inf)),
            _runs(rows, requests[:, EXCLUDED : EXCLUDED + 2], np.float32(-np.inf)),
            _runs(np.repeat(rows, by_boost), boosts[own], amounts[own]),
        )
    )
    if (total := int(runs[:, 1].sum())) or narrowed.any():
        listed, allowed = int(narrowed.sum()), int(runs[: narrowed.sum(), 1].sum())
        runs[:, 2] -= np.cumsum(runs[:, 1]) - runs[:, 1]
        sent = upload(torch.from_numpy(np.concatenate((runs.ravel(), lists))), scores.device)
        table = sent[: runs.size].view(-1, 4)
        row, _, start, amount = table.repeat_interleave(table[:, 1], 0, output_size=total).unbind(1)
        item = sent[runs.size :][start + torch.arange(total, device=sent.device)]
        places = row.long() * (items + 1) + item.clamp(max=items)
        scores = torch.nn.functional.pad(scores, (0, 1))  # For the items that another search scores.
        flat = scores.view(-1)
        if listed:
            kept = flat[places[:allowed]]
            scores.index_fill_(0, table[:listed, 0].long(), -torch.inf)
            flat[places[:allowed]] = kept
        added = amount.contiguous().view(torch.float32)
        flat.index_add_(0, places, added.to(scores.dtype))
        flat.index_fill_(0, places.where(added.isinf(), items), -torch.inf)  # Even if the score was a NaN.
    best = scores[:, :items].topk(min(int(requests[:, search.K].max()), items))
    values, found = (part.numpy() for part in download(best.values.float(), best.indices))
    counts = np.minimum((values != -np.inf).sum(1), requests[:, search.K]).tolist()
    return [Ranking(found[row, :count], values[row, :count]) for row, count in enumerate(counts)]


def _runs(
    rows: NDArray[np.int64], spans: NDArray[np.int64], amounts: np.float32 | NDArray[np.float32]
) -> NDArray[np.int32]:
    """Each one's request, length, start, and the bits of what it adds."""
    runs = np.empty((len(rows), 4), np.int32)
    runs[:, 0], runs[:, 1], runs[:, 2] = rows, spans[:, 1] - spans[:, 0], spans[:, 0]
    runs[:, 3] = amounts.view(np.int32)
    return runs
