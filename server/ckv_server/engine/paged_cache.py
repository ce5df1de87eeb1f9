"""The device memory that holds every user's codes, in pages of a few events each."""

import copy
from array import array
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.cache_layout import CacheLayout, CacheRows
from ckv_models.errors import InputError
from ckv_models.transfers import upload
from ckv_server.engine.readback import Readback


class PageAllocator:
    """Freed pages are reused first, so that on a CPU untouched ones never become resident."""

    def __init__(self, capacity: int, first: int = 0) -> None:
        self.capacity, self._first = capacity, first
        self._freed = array("i")
        self._untouched = first

    @property
    def used(self) -> int:
        return self._untouched - self._first - len(self._freed)

    def take(self, count: int) -> array:
        if count > self.capacity - self.used:
            raise MemoryError("the arena has too few free pages")
        kept = max(0, len(self._freed) - count)
        pages = self._freed[kept:]
        del self._freed[kept:]
        fresh = range(self._untouched, self._untouched + count - len(pages))
        self._untouched = fresh.stop
        pages.extend(fresh)
        return pages

    def give_back(self, pages: array) -> None:
        self._freed.extend(pages)


class PagedKVCache:
    def __init__(
        self, layout: CacheLayout, pages: int, page_size: int, device: torch.device, spare_pages: int = 0
    ) -> None:
        self.layout, self.page_size, self.device = layout, page_size, device
        self.page_bytes = page_size * layout.event_bytes
        self.allocator = PageAllocator(pages)
        self.scratch_page = pages  # Nobody's: the padding rows of a batch write here.
        self._spare_pages = spare_pages
        self._readback: Readback | None = None
        slots, sample = (pages + 1 + spare_pages) * page_size, layout.empty(0, device)
        self._stacked: Tensor | None = None  # All the layers' records, when they have one size.
        try:
            if len({records.shape for records in sample.keys + sample.values}) > 1:
                self.records = layout.empty(slots, device)
            else:
                layers = len(sample.keys)
                self._stacked = sample.keys[0].new_empty(2 * layers, slots, sample.keys[0].shape[1])
                columns = {name: column.new_empty(slots) for name, column in sample.columns.items()}
                self.records = CacheRows([*self._stacked[:layers]], [*self._stacked[layers:]], columns)
        except RuntimeError as error:
            raise InputError(
                f"cannot allocate {pages * self.page_bytes:,} bytes on {device}; lower --cache-bytes"
            ) from error

    def spare(self) -> "PagedKVCache":
        """The same memory, but it hands out the spare pages, which no user has. Keep one at a time."""
        view = copy.copy(self)
        view.allocator = PageAllocator(self._spare_pages, self.scratch_page + 1)
        view._readback = None
        return view

    def write(self, pages: array, records: CacheRows) -> None:
        """Fills the pages from their first slot. On a GPU it does not wait for the copy."""
        self.start_reads()
        slots = upload(torch.from_numpy(self._slots(pages, len(records))), self.device)
        pairs = list(zip(self.records.tensors, records.tensors, strict=True))
        if self._stacked is not None and self._stacked.is_cuda:  # One transfer and one launch for all layers.
            self._stacked.index_copy_(
                1, slots, upload(torch.stack(records.keys + records.values), self.device)
            )
            del pairs[: len(self._stacked)]
        for target, source in pairs:
            if not source.numel():  # The keys of a shared code.
                continue
            if target.is_cpu:  # NumPy moves a record as one element, many times faster than torch does.
                _as_elements(target)[slots.numpy()] = _as_elements(source.contiguous())
            else:
                target.index_copy_(0, slots, upload(source, self.device))

    def read(self, pages: array, count: int) -> CacheRows:
        """A copy, on the host."""
        return self.read_later(pages, count)()

    def read_later(self, pages: array, count: int) -> Callable[[], CacheRows]:
        """The same, without waiting for a GPU. The pages may be given back at once."""
        slots = self._slots(pages, count)
        if self.device.type == "cpu":
            rows = self.records.map(lambda held: held.index_select(0, torch.from_numpy(slots)))
            return lambda: rows
        if self._readback is None or self._readback.started:
            self._readback = Readback(self.records)
        return self._readback.add(slots)

    def start_reads(self) -> None:
        """Whoever writes to `records` calls this first. All that `read_later` owes goes in one copy."""
        if self._readback is not None:
            self._readback.start()
            self._readback = None

    def _slots(self, pages: array, count: int) -> NDArray[np.int64]:
        starts = np.array(pages, np.int64)[:, None] * self.page_size
        return (starts + np.arange(self.page_size)).ravel()[:count]


def _as_elements(records: Tensor) -> np.ndarray:
    rows = records.numpy()
    return rows if rows.ndim == 1 else rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
