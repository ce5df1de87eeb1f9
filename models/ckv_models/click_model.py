"""The click model: a user's earlier clicks and a candidate item in, the odds of a click out."""

from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckv_models.banded import attend_banded
from ckv_models.blocks import Block
from ckv_models.click_blocks import CLICK_BLOCKS, CandidateQuery, ClickBlock, LayerKV
from ckv_models.config import ModelConfig
from ckv_models.dropout import Dropout
from ckv_models.errors import InputError
from ckv_models.sequence import KVTransform, SequenceModel

_WIDE_SCALE = 0.25  # So that one step of its many weights moves a logit only a little.

Attend = Callable[[int, CandidateQuery], Tensor]
"""Given a layer and the candidates' query, what they read from the history."""


class ClickModel(SequenceModel):
    """The history reaches a prediction only through the cache, so no other branch can hide damage to it."""

    categories: Tensor  # [items]. 0 is no category.
    prior: Tensor  # [items]: the logit of each item's click rate, which the head corrects.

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

    def _block(self, layer: int, dropout: float) -> Block:
        config = self.config
        return CLICK_BLOCKS[config.kind, config.category_bytes > 0](config, layer, dropout)

    @property
    def readers(self) -> list[ClickBlock]:
        return cast(list[ClickBlock], self.blocks)

    def embed(self, items: Tensor) -> Tensor:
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
        categories = self.categories[items] if self.config.category_bytes else None
        distinct, places = items.unique(return_inverse=True) if by_item else (None, None)
        hidden = self.embed(items if distinct is None else distinct[None])
        layers = []
        for layer, block in enumerate(self.blocks):
            query, key, value, gate = block.project(hidden)
            key, value = cache(layer, key, value)
            spread = places if layer == 0 else None
            key, value = _spread(key, spread), _spread(value, spread)
            layers.append(LayerKV(key, value, categories, known))
            if block is not self.blocks[-1]:
                query, gate, hidden = (_spread(part, spread) for part in (query, gate, hidden))
                attended = attend_banded(
                    block, query, key, value, query_times=no_times, key_times=no_times, valid=None
                )
                hidden = block.finish(hidden, attended, gate)
        return layers

    def fill_cache(self, items: Tensor, times: Tensor, cache: KVTransform, outputs: int) -> None:
        self.prefill(items, items.new_tensor([[items.shape[1]]]), cache, by_item=False)

    def predict(self, candidates: Tensor, attend: Attend) -> Tensor:
        """Logits for [batch, m] candidates, none of which affects another."""
        own = hidden = self.embed(candidates)
        categories = self.categories[candidates]
        for layer, block in enumerate(self.readers):
            query = block.project_query(hidden, categories)
            hidden = block.finish(hidden, attend(layer, query), query.gate)
        own = self.norm(own)
        features = torch.cat((own, hidden, own * hidden), dim=-1)
        return self.prior[candidates] + (self.head(features) + self.wide(features) * _WIDE_SCALE)[..., 0]

    def logits(self, candidates: Tensor, layers: list[LayerKV]) -> Tensor:
        return self.predict(candidates, lambda n, query: self.readers[n].attend(query, layers[n]))


def new_model(config: ModelConfig, dropout: float = 0.0) -> SequenceModel:
    return (ClickModel if config.click else SequenceModel)(config, dropout)


def _spread(by_item: Tensor, places: Tensor | None) -> Tensor:
    return by_item if places is None else F.embedding(places, by_item[0])
