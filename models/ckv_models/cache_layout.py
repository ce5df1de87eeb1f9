"""What a cache keeps for each event: every layer's keys and values, and named columns beside them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckv_models.config import ModelConfig

SPARE_EVENTS = 16
"""How many events a late one may precede without a rebuild. That many are kept beyond the window."""

TIME = "time"


class Column(NamedTuple):
    dtype: Callable[[ModelConfig], torch.dtype | None]  # None for a model that does without it.
    values: Callable[[Any, Tensor, Tensor], Tensor]  # Given the model, and events' items and ticks.


COLUMNS = {
    TIME: Column(lambda config: torch.int32 if config.uses_time else None, lambda model, items, ticks: ticks),
    "category": Column(
        lambda config: (None, torch.uint8, torch.int16)[config.category_bytes],
        lambda model, items, ticks: model.categories[items],
    ),
    "number": Column(  # Two bytes hold it without a sign.
        lambda config: {2: torch.int16, 4: torch.int32}.get(config.number_bytes),
        lambda model, items, ticks: items,
    ),
}
"""In the order in which saved codes hold them."""


@dataclass(frozen=True)
class CacheRows:
    """A row for each event. A layer's is a code, or an fp16 vector in a full cache."""

    keys: list[Tensor]  # No bytes wide where they share the values' code.
    values: list[Tensor]
    columns: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.keys[0])

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.keys, *self.values, *self.columns.values()]

    def layer(self, number: int) -> tuple[Tensor, Tensor]:
        """The rows to read a layer's keys from, and its values."""
        keys, values = self.keys[number], self.values[number]
        return keys if keys.shape[1] else values, values

    def map(self, change: Callable[[Tensor], Tensor]) -> "CacheRows":
        columns = {name: change(column) for name, column in self.columns.items()}
        return CacheRows([*map(change, self.keys)], [*map(change, self.values)], columns)


class CacheLayout:
    def __init__(self, config: ModelConfig) -> None:
        self.window = config.window
        self.kept_events = config.window - 1 + SPARE_EVENTS
        self.needed_events = config.receptive_field - 1 + SPARE_EVENTS  # To encode those afresh.
        self.history = config.history or 0  # The events of a user's trail, which is kept on the host.
        self.columns = {name: dtype for name, column in COLUMNS.items() if (dtype := column.dtype(config))}
        self._dtype = torch.uint8 if config.codes else torch.float16
        full = [(config.kv_width, config.kv_width)] * config.layers
        self._widths = [(code.key_bytes, code.values.nbytes) for code in config.codes or ()] or full
        self.event_bytes = sum(tensor.nbytes for tensor in self.empty(1).tensors)

    @property
    def name(self) -> str:
        """Tells apart the layouts that one bundle may have in different releases."""
        return "/".join([str(self.kept_events), *(n for n in self.columns if n not in (TIME, "category"))])

    def empty(self, rows: int, device: torch.device | str = "cpu") -> CacheRows:
        keys, values = (
            [torch.empty(rows, width, dtype=self._dtype, device=device) for width in side]
            for side in zip(*self._widths, strict=True)
        )
        columns = {name: torch.empty(rows, dtype=kind, device=device) for name, kind in self.columns.items()}
        return CacheRows(keys, values, columns)

    def column_values(self, model: Any, items: Tensor, ticks: Tensor) -> dict[str, Tensor]:
        return {n: COLUMNS[n].values(model, items, ticks).to(dtype) for n, dtype in self.columns.items()}
