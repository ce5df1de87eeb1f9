"""The click model: a user's history, a context and a candidate item in, the odds of a click out.

A logit starts from the item's and the context's effects in a logistic regression. Tallies then say how much
more the user clicked than an average user would have. A small network adds a correction from those, the
context, the candidate and what it read from the history.
"""

from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckv_models.banded import attend_banded
from ckv_models.blocks import Block
from ckv_models.click_blocks import CLICK_BLOCKS, CandidateQuery, ClickBlock, LayerKV, recency
from ckv_models.click_outcomes import TALLIES, Outcome, Past, tallies
from ckv_models.config import BY_ID, ModelConfig
from ckv_models.dropout import Dropout
from ckv_models.errors import InputError
from ckv_models.sequence import KVTransform, SequenceModel

_WIDE_SCALE = 0.25  # So that one step of its many weights moves a logit only a little.

Attend = Callable[[int, CandidateQuery], Tensor]
"""Given a layer and the candidates' query, what they read from the history."""


class ClickModel(SequenceModel):
    """The history reaches a prediction only through the cache, so no other branch can hide damage to it."""

    categories: Tensor  # [items]. 0 is no category.
    prior: Tensor  # [items]: the logit of each item's click rate.
    effects: Tensor  # [items]: the same for an average user and context, in a model that knows of either.
    tracked: Tensor  # [items]: whether a non-click on it enters a history.
    tracked_share: Tensor  # Of the clicks that are expected in training, those on such items.
    mean_effect: Tensor  # Over the impressions in training.

    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__(config, dropout)
        assert config.click
        width, hidden = config.width, max(config.width // 2, 16)
        self.category_embedding = nn.Embedding(config.click.categories + 1, width)
        nn.init.normal_(self.category_embedding.weight, std=0.02)
        self.register_buffer("categories", torch.zeros(config.items, dtype=torch.long))
        self.register_buffer("prior", torch.zeros(config.items))
        self.wide, last = nn.Linear(3 * width, 1, bias=False), nn.Linear(hidden, 1)
        for weight in (self.wide.weight, last.weight):
            nn.init.zeros_(weight)
        self.head = nn.Sequential(nn.Linear(3 * width, hidden), nn.ReLU(), Dropout(dropout), last)
        if config.non_clicks or config.context:
            self.register_buffer("effects", torch.zeros(config.items))
        if config.non_clicks:
            self.register_buffer("tracked", torch.ones(config.items, dtype=torch.bool))
            self.register_buffer("tracked_share", torch.ones(1))
            self.register_buffer("mean_effect", torch.zeros(1))
            # Column 0 of this and of the context's table adds to the logit, and the others to the head.
            self.tally_weights = nn.Parameter(torch.zeros(TALLIES, 1 + hidden))
        self._context_rows = {pair: row for row, pair in enumerate(config.context or (), 1)}
        if config.context:
            self.context_table = nn.Parameter(torch.zeros(1 + len(config.context), 1 + hidden))

    def _block(self, layer: int, dropout: float) -> Block:
        config = self.config
        return CLICK_BLOCKS[config.kind, bool(config.click and config.click.hard_search)](
            config, layer, dropout
        )

    @property
    def readers(self) -> list[ClickBlock]:
        return cast(list[ClickBlock], self.blocks)

    @property
    def by_id(self) -> bool:
        return BY_ID in (self.config.codes or ())

    @property
    def base(self) -> Tensor:
        """[items]: the logits that the head corrects."""
        return self.effects if self.config.non_clicks or self.config.context else self.prior

    def context_row(self, column: str, value: str) -> int:
        """Row 0 is for an absent or unknown value, and has no effect."""
        return self._context_rows.get((column, value), 0)

    def embed(self, items: Tensor) -> Tensor:
        """Of items, or of events by their numbers."""
        items = items % self.config.items
        vectors = self.embedding(items) + self.category_embedding(self.categories[items])
        return vectors * self.config.width**0.5

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("this needs a next-item model, and the bundle holds a click model")

    def prefill(
        self, items: Tensor, known: Tensor, cache: KVTransform | None = None, *, by_item: bool = True
    ) -> list[LayerKV]:
        """Each layer's keys and values for [batch, n] histories, padded on the right.

        The first layer's depend on the item alone, so with `by_item` they are computed, and given to
        `cache`, once for each distinct item.
        """
        cache, no_times = cache or self.as_cached, torch.zeros_like(items)
        past = self.past(items)
        items = past.items if past else items
        categories = self.categories[items]
        distinct, places = items.unique(return_inverse=True) if by_item else (None, None)
        hidden = self.embed(items if distinct is None else distinct[None])
        layers = []
        for layer, block in enumerate(self.blocks):
            query, key, value, gate = block.project(hidden)
            by_id = layer == 0 and self.by_id
            key, value = (self._as_fp16(key), self._as_fp16(value)) if by_id else cache(layer, key, value)
            spread = places if layer == 0 else None
            key, value = _spread(key, spread), _spread(value, spread)
            layers.append(LayerKV(key, value, categories, known, past))
            if block is not self.blocks[-1]:
                query, gate, hidden = (_spread(part, spread) for part in (query, gate, hidden))
                attended = attend_banded(
                    block, query, key, value, query_times=no_times, key_times=no_times, valid=None
                )
                hidden = block.finish(hidden, attended, gate)
        return layers

    def past(self, numbers: Tensor) -> Past | None:
        if not self.config.non_clicks:
            return None
        items, outcomes = numbers % self.config.items, numbers // self.config.items
        stands_for = (self.tracked[items] & (outcomes != Outcome.UNLABELLED)) / self.tracked_share
        return Past(items, self.categories[items], outcomes, self.effects[items], stands_for)

    def tallies(self, candidates: Tensor, first: LayerKV) -> Tensor:
        assert first.past
        ages = recency(self.config.window, first)
        return tallies(first.past, ages, candidates, self.categories[candidates], self.mean_effect)

    def from_ids(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's keys and values, as a full cache would give them back."""
        key, value = self.first_layer(items)
        return self._as_fp16(key), self._as_fp16(value)

    def _as_fp16(self, vectors: Tensor) -> Tensor:
        return vectors if self.training else vectors.half().to(vectors.dtype)

    def fill_cache(self, items: Tensor, times: Tensor, cache: KVTransform, outputs: int) -> None:
        self.prefill(items, items.new_tensor([[items.shape[1]]]), cache, by_item=False)

    def predict(
        self, candidates: Tensor, attend: Attend, first: LayerKV | None = None, context: Tensor | None = None
    ) -> Tensor:
        """Logits for [batch, m] candidates, none of which affects another.

        `first` is the history's first layer, and `context` is [batch, m or 1, columns] of `context_row`s.
        """
        own = hidden = self.embed(candidates)
        categories = self.categories[candidates]
        for layer, block in enumerate(self.readers):
            query = block.project_query(hidden, categories)
            hidden = block.finish(hidden, attend(layer, query), query.gate)
        own = self.norm(own)
        features = torch.cat((own, hidden, own * hidden), dim=-1)
        sums = torch.cat((self.wide(features) * _WIDE_SCALE, self.head[0](features)), dim=-1)
        if first and first.past:
            sums = sums + self.tallies(candidates, first) @ self.tally_weights
        if self.config.context and context is not None:
            sums = sums + F.embedding(context, self.context_table, padding_idx=0).sum(-2)
        return self.base[candidates] + (self.head[1:](sums[..., 1:])[..., 0] + sums[..., 0])

    def logits(self, candidates: Tensor, layers: list[LayerKV], context: Tensor | None = None) -> Tensor:
        return self.predict(
            candidates, lambda n, query: self.readers[n].attend(query, layers[n]), layers[0], context
        )


def new_model(config: ModelConfig, dropout: float = 0.0) -> SequenceModel:
    return (ClickModel if config.click else SequenceModel)(config, dropout)


def _spread(by_item: Tensor, places: Tensor | None) -> Tensor:
    return by_item if places is None else F.embedding(places, by_item[0])
