"""The sequential recommender: item embeddings, a stack of blocks, and an output head."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckv_models.banded import attend_banded
from ckv_models.blocks import BLOCKS, Block
from ckv_models.config import ModelConfig
from ckv_models.dropout import Dropout
from ckv_models.errors import InputError
from ckv_models.heads import HEADS
from ckv_models.pool import Pool

KVTransform = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Given a layer and its exact keys and values, the keys and values to attend to."""


class SequenceModel(nn.Module):
    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.items, config.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.dropout = Dropout(dropout)
        self.blocks: list[Block] = [self._block(layer, dropout) for layer in range(config.layers)]
        self.layers = nn.ModuleList(self.blocks)
        self.norm = nn.LayerNorm(config.width)
        if config.head_name not in HEADS:
            raise InputError(f"head must be one of {', '.join(HEADS)}, not {config.head!r}")
        self.output_head = HEADS[config.head_name](config, self.embedding)
        if config.types:
            self.type_vectors = nn.Parameter(torch.zeros(config.type_count, config.width))

    def _block(self, layer: int, dropout: float) -> Block:
        return BLOCKS[self.config.kind](self.config.of_layer(layer), layer, dropout)

    @property
    def item_vectors(self) -> Tensor:
        """[items, width]: the input embedding. Scores come from `output_head`."""
        return self.embedding.weight

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def embed(self, items: Tensor) -> Tensor:
        """Of events' numbers, it reads only the item."""
        items = items % self.config.items if self.config.types else items
        return self.dropout(self.embedding(items) * self.config.width**0.5)

    def with_types(self, hidden: Tensor, events: Tensor) -> Tensor:
        """Types join after the first layer's projection, so its keys and values depend on the item alone."""
        if not self.config.types:
            return hidden
        return hidden + F.embedding(events // self.config.items, self.type_vectors) * self.config.width**0.5

    def output_parameters(self) -> dict[str, nn.Parameter]:
        """Those on which nothing cached depends, so that a refresh may train them."""
        last = f"layers.{self.config.layers - 1}."
        after_attention = (f"{last}{name}." for name in ("output", "second_norm", "up", "down"))
        prefixes = ("output_head.", *(() if self.config.click else ("norm.", *after_attention)))
        return {name: each for name, each in self.named_parameters() if name.startswith(prefixes)}

    @torch.no_grad()
    def first_layer(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's exact keys and values, on the model's device. They depend on the item alone."""
        _, key, value, _ = self.blocks[0].project(self.embed(items.to(self.device)))
        return key, value

    @torch.no_grad()
    def round_weights(self) -> Self:
        """Rounds the matrices to values that fp16 holds exactly.

        A server can then read them at half the size, and still compute what evaluation computed.
        """
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                module.weight.copy_(module.weight.half())
            elif isinstance(module, Pool):
                module.round_weights()
        return self

    def as_cached(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values after a round trip through this model's cache format."""
        return self.blocks[layer].as_cached(key, value)

    def fill_cache(self, items: Tensor, times: Tensor, cache: KVTransform, outputs: int) -> None:
        """Gives `cache` each layer's keys and values for all that the last `outputs` events attend to."""
        self(items, times, outputs=outputs, cache=cache)

    def forward(
        self,
        items: Tensor,
        times: Tensor | None = None,
        request_times: Tensor | None = None,
        *,
        valid: Tensor | None = None,
        outputs: int | None = None,
        cache: KVTransform | None = None,
    ) -> Tensor:
        """Encodes [batch, n] histories, and returns [batch, outputs, width] for the last positions.

        `items` are events' numbers, which for plain events are their items. `times` are ticks, and so is
        `request_times`: when each output's prediction is asked for. Only the last layer sees those, because
        its output is the only one never cached. Histories padded on the left need `valid`. Each layer
        computes only the positions that the outputs depend on.
        """
        config = self.config
        outputs = outputs or items.shape[1]
        times = torch.zeros_like(items) if times is None else times
        hidden = self.embed(items)
        for layer, block in enumerate(self.blocks):
            above = config.layers - 1 - layer
            asked = slice(-(outputs + config.reach_above(layer)), None)
            held = slice(-hidden.shape[1], None)
            query, key, value, gate = block.project(hidden)
            hidden = hidden if layer else self.with_types(hidden, items)
            key, value = (cache or self.as_cached)(layer, key, value)
            attended = attend_banded(
                block,
                query[:, asked],
                key,
                value,
                query_times=(times if above or request_times is None else request_times)[:, asked],
                key_times=times[:, held],
                valid=None if valid is None else valid[:, held],
            )
            hidden = block.finish(hidden[:, asked], attended, gate[:, asked])
        return self.norm(hidden)
