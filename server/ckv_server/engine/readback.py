"""Reads several users' codes off a GPU in one copy, which nobody waits for until they need the codes."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray

from ckv_models.cache_layout import CacheRows
from ckv_models.transfers import Download, upload


class Readback:
    def __init__(self, records: CacheRows) -> None:
        self._records, self._count = records, 0
        self._slots: list[NDArray[np.int64]] = []
        self._download: Download | None = None

    @property
    def started(self) -> bool:
        return self._download is not None

    def add(self, slots: NDArray[np.int64]) -> Callable[[], CacheRows]:
        """Only until it has started."""
        self._slots.append(slots)
        self._count += len(slots)
        return partial(self._rows, slice(self._count - len(slots), self._count))

    def start(self) -> Download:
        """The slots may be overwritten after this, since the device does its work in order."""
        if self._download is None:
            held = self._records.tensors
            slots = upload(torch.from_numpy(np.concatenate(self._slots)), held[0].device)
            self._download = Download(*(tensor.index_select(0, slots) for tensor in held))
        return self._download

    @cached_property
    def _arrived(self) -> CacheRows:
        records, rows = self._records, iter(self.start().wait())
        keys, values = [next(rows) for _ in records.keys], [next(rows) for _ in records.values]
        return CacheRows(keys, values, dict(zip(records.columns, rows, strict=True)))

    def _rows(self, part: slice) -> CacheRows:
        return self._arrived.map(lambda tensor: tensor[part])
