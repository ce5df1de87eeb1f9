"""The device memory that holds every user's codes, in pages of a few events each."""

import copy
from array import array

import numpy as np
import torch
from torch import Tensor

from ckv_models.cache_layout import CacheLayout, CacheRows
from ckv_models.errors import InputError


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
        return view

    def write(self, pages: array, records: CacheRows) -> None:
        """Fills the pages from their first slot. On a GPU it does not wait for the copy."""
        slots = self._slots(pages, len(records))
        pairs = list(zip(self.records.tensors, records.tensors, strict=True))
        if self._stacked is not None and self._stacked.is_cuda:  # One transfer and one launch for all layers.
            self._stacked.index_copy_(1, slots, self._upload(torch.stack(records.keys + records.values)))
            del pairs[: len(self._stacked)]
        for target, source in pairs:
            if not source.numel():  # The keys of a shared code.
                continue
            if target.is_cpu:  # NumPy moves a record as one element, many times faster than torch does.
                _as_elements(target)[slots.numpy()] = _as_elements(source.contiguous())
            else:
                target.index_copy_(0, slots, self._upload(source))

    def read(self, pages: array, count: int) -> CacheRows:
        """A copy, on the host."""
        slots = self._slots(pages, count)
        return self.records.map(lambda held: held.index_select(0, slots).cpu())

    def _slots(self, pages: array, count: int) -> Tensor:
        starts = np.array(pages, np.int64)[:, None] * self.page_size
        return self._upload(torch.from_numpy((starts + np.arange(self.page_size)).ravel()[:count]))

    def _upload(self, tensor: Tensor) -> Tensor:
        # torch keeps a pinned block out of reuse until the copy that reads it has run.
        return (
            tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
        )


def _as_elements(records: Tensor) -> np.ndarray:
    rows = records.numpy()
    return rows if rows.ndim == 1 else rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
