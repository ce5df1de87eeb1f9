"""A click model's pass over several users' windows and candidates. It never waits for the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_kernels import ops
from ckv_kernels.layout import Scoring, Spans
from ckv_models.cache_layout import CacheRows
from ckv_models.click_blocks import CandidateQuery, LayerKV
from ckv_models.click_model import Attend, ClickModel
from ckv_models.config import ModelConfig
from ckv_models.kv_formats import format_of
from ckv_models.pool import Pool
from ckv_server.engine.click_forward import Windows, numbers_in

_Reading = tuple[Attend, LayerKV | None]
"""What `ClickModel.predict` needs of the histories."""

_VECTORS_OF_A_CANDIDATE = 4


class ClickScorer:
    def __init__(self, model: ClickModel, backend: ops.Backend, attention: str) -> None:
        self._model, self._backend, config = model, backend, model.config
        self._formats = [format_of(block, backend, faiss=False) for block in model.blocks]
        self._on_codes = [
            (
                block.keys.codebook(config.heads),
                block.values.codebook(config.heads),
                Scoring(block.softmax, block.lag_bias().contiguous()),
            )
            for block in model.blocks
            if isinstance(block.keys, Pool) and isinstance(block.values, Pool)
            if _attends_on_codes(config, attention)
        ]
        # Outside Numba's kernel, each candidate that attends on codes has a score for each row of the pools.
        self._pool_rows = _pool_rows(config) if self._on_codes and backend != "numba" else 0
        self._typical = torch.tensor(config.hold.items if config.hold else (), device=model.device).long()

    def scratch(self, candidates: int, events: int) -> int:
        """About how many numbers a pass computes at a time for one user."""
        config = self._model.config
        expanded = 0 if self._on_codes else 2 * config.layers * config.kv_width * events
        return expanded + candidates * self._per_candidate(events)

    def _per_candidate(self, events: int) -> int:
        config = self._model.config
        return config.heads * max(events, self._pool_rows) + _VECTORS_OF_A_CANDIDATE * config.width

    def probabilities(
        self, windows: Windows | None, candidates: Tensor, context: Tensor, *, hold: bool, most: int
    ) -> Tensor:
        """For [users, m] candidates and [users, columns] context rows. No windows means no histories.

        The candidates are taken in parts, whose scratch is about `most` numbers.
        """
        model, (users, count) = self._model, candidates.shape
        given = context[:, None] if model.config.context else None
        if windows is None:
            return self._logits(candidates, (self._read_nothing, None), given, 0, most).sigmoid()
        reader = self._reader(windows)
        if not hold:
            return self._logits(candidates, reader(windows.lengths), given, windows.events, most).sigmoid()
        typical = self._typical.expand(users, -1)
        if given is not None:  # The typical items share the candidates' pass, but not their context.
            given = F.pad(given.expand(-1, count, -1), (0, 0, 0, typical.shape[1]))
        both = torch.cat((candidates, typical), dim=1)
        logits = self._logits(both, reader(windows.lengths), given, windows.events, most)
        before = model.predict(typical, *reader(windows.lengths - windows.held))
        shifts = (before - logits[:, count:]).mean(1) * (windows.held > 0)
        return (logits[:, :count] + shifts[:, None]).sigmoid()

    def _logits(
        self, candidates: Tensor, reading: _Reading, context: Tensor | None, events: int, most: int
    ) -> Tensor:
        users, count = candidates.shape
        if count <= (step := max(16, most // (users * self._per_candidate(events)))):
            return self._model.predict(candidates, *reading, context)
        parts = []
        for first in range(0, count, step):
            part = slice(first, first + step)
            own = context[:, part] if context is not None and context.shape[1] > 1 else context
            parts.append(self._model.predict(candidates[:, part], *reading, own))
        return torch.cat(parts, dim=1)

    def _reader(self, windows: Windows) -> Callable[[Tensor], _Reading]:
        """It is given how many of each user's events to read."""
        if self._on_codes:
            return lambda known: (
                partial(self._read_codes, windows.records, self._spans(windows, known)),
                None,
            )
        model, records, shape = self._model, windows.records, (len(windows.lengths), windows.events)
        columns = {name: column.view(shape) for name, column in records.columns.items()}
        past = model.past(numbers_in(columns["number"])) if "number" in columns else None
        categories = past.categories if past else columns.get("category")
        expanded = [
            model.from_ids(past.items)
            if past and model.by_id and n == 0
            else [side.unflatten(0, shape) for side in kv.decode(records.keys[n], records.values[n])]
            for n, kv in enumerate(self._formats)
        ]

        def reader(known: Tensor) -> _Reading:
            layers = [LayerKV(key, value, categories, known[:, None], past) for key, value in expanded]
            return lambda layer, query: model.readers[layer].attend(query, layers[layer]), layers[0]

        return reader

    def _spans(self, windows: Windows, known: Tensor) -> Spans:
        """Each user's rows are one page."""
        pages = torch.arange(len(known), dtype=torch.int32, device=known.device)[:, None]
        length = known.clamp(max=self._model.config.window)
        return Spans(pages, known - length, length, windows.events)

    def _read_codes(self, records: CacheRows, spans: Spans, layer: int, candidates: CandidateQuery) -> Tensor:
        keys, values, scoring = self._on_codes[layer]
        query = candidates.query.unflatten(2, (self._model.config.heads, -1))
        (users, count), cache = query.shape[:2], (*records.layer(layer), keys, values)
        if self._backend == "numba" and users == 1:
            attended = ops.attend_candidates(query[0], *cache, spans, scoring, "numba")
        elif self._backend == "numba":  # Its kernel reads one user's codes once for all their candidates.
            each = ((query[user], spans.take(slice(user, user + 1))) for user in range(users))
            attended = torch.cat(
                [ops.attend_candidates(own, *cache, at, scoring, "numba") for own, at in each]
            )
        else:
            spans = spans.take(torch.arange(users * count, device=query.device) // count)
            attended = ops.attend_codes(query.flatten(0, 1), *cache, spans, scoring, self._backend)
        return attended.reshape(candidates.query.shape)

    def _read_nothing(self, layer: int, candidates: CandidateQuery) -> Tensor:
        return self._model.prior.new_zeros(*candidates.query.shape[:2], self._model.config.width)


def _pool_rows(config: ModelConfig) -> int:
    return max((code.keys.entries + code.values.entries for code in config.codes or ()), default=0)


def _attends_on_codes(config: ModelConfig, attention: str) -> bool:
    """A search needs the vectors, and so does weighing events by their outcomes.

    Otherwise each candidate reads the pools or the window: the smaller.
    """
    if config.kind != "hstu" or config.non_clicks or attention == "expand":
        return False
    return attention == "codes" or _pool_rows(config) < 2 * config.window
