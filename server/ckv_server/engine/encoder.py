"""Encodes a whole history at once: the slow path, for a user whose codes are not resident."""

from array import array
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ckv_kernels.ops import Backend
from ckv_models.click_model import ClickModel
from ckv_models.clock import ticks
from ckv_models.kv_formats import Pair, format_of
from ckv_models.sequence import SequenceModel
from ckv_server.engine.paged_cache import CacheRows
from ckv_server.engine.state import SPARE_EVENTS, Snapshot, Token


class HistoryEncoder:
    """Touches neither the arena nor the cache, so it may run on a thread of its own."""

    def __init__(self, model: SequenceModel, backend: Backend) -> None:
        self._model = model
        self._formats = [format_of(block, backend, faiss=True) for block in model.blocks]
        self.kept_events = model.config.window - 1 + SPARE_EVENTS
        self.needed_events = model.config.receptive_field - 1 + SPARE_EVENTS

    @torch.inference_mode()
    def __call__(self, history_version: Hashable, tokens: Sequence[Token], seen: Iterable[int]) -> Snapshot:
        """`tokens` are in time order, and include the last `needed_events` if there are that many."""
        tokens = tokens[-self.needed_events :]
        records = (
            self._records(tokens) if tokens else CacheRows.empty(self._model.config, 0, torch.device("cpu"))
        )
        return Snapshot(
            history_version, records, list(tokens[-SPARE_EVENTS - 1 :]), array("i", sorted(set(seen)))
        )

    def _records(self, tokens: Sequence[Token]) -> CacheRows:
        keys, values = [], []

        def cache(layer: int, key: Tensor, value: Tensor) -> Pair:
            key, value = self._formats[layer].encode(key[0], value[0])
            keys.append(key[-self.kept_events :].cpu())
            values.append(value[-self.kept_events :].cpu())
            key, value = self._formats[layer].decode(key, value)
            return key[None], value[None]

        columns = np.array(tokens, dtype=np.int64).T
        times, device = torch.from_numpy(ticks(columns[0])), self._model.item_vectors.device
        items = torch.from_numpy(columns[1]).to(device)
        if isinstance(self._model, ClickModel):
            self._model.prefill(items[None], items.new_tensor([[len(items)]]), cache, by_item=False)
            categories = self._model.category_records(items[-self.kept_events :]).cpu()
            return CacheRows(keys, values, None, categories if self._model.config.category_bytes else None)
        self._model(items[None], times.to(device)[None], outputs=SPARE_EVENTS, cache=cache)
        return CacheRows(keys, values, times[-self.kept_events :] if self._model.config.uses_time else None)
