"""The device memory that holds every user's codes, in pages of a few events each."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from ckv_models.config import ModelConfig
from ckv_models.errors import InputError


@dataclass(frozen=True)
class Records:
    """Rows of per-event data: a code or an fp16 vector for each layer, and times if the model uses them."""

    keys: list[Tensor]
    values: list[Tensor]
    times: Tensor | None

    @classmethod
    def empty(cls, config: ModelConfig, rows: int, device: torch.device) -> "Records":
        def layers(side: str) -> list[Tensor]:
            if config.codes is None:
                shapes, dtype = [config.width] * config.layers, torch.float16
            else:
                shapes, dtype = [getattr(code, side).nbytes for code in config.codes], torch.uint8
            return [torch.empty(rows, columns, dtype=dtype, device=device) for columns in shapes]

        times = torch.empty(rows, dtype=torch.int32, device=device) if config.uses_time else None
        return cls(layers("keys"), layers("values"), times)

    def __len__(self) -> int:
        return len(self.keys[0])

    @property
    def tensors(self) -> list[Tensor]:
        return self.keys + self.values + ([] if self.times is None else [self.times])


def event_bytes(config: ModelConfig) -> int:
    return sum(tensor.nbytes for tensor in Records.empty(config, 1, torch.device("cpu")).tensors)


class PageAllocator:
    """Freed pages are reused first, so that on a CPU untouched ones never become resident."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._freed = array("i")
        self._untouched = 0

    @property
    def used(self) -> int:
        return self._untouched - len(self._freed)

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


class Arena:
    def __init__(self, config: ModelConfig, pages: int, page_size: int, device: torch.device) -> None:
        self.page_size, self.device = page_size, device
        self.page_bytes = page_size * event_bytes(config)
        self.allocator = PageAllocator(pages)
        try:
            self.records = Records.empty(config, pages * page_size, device)
        except RuntimeError as error:
            raise InputError(
                f"cannot allocate {pages * self.page_bytes:,} bytes on {device}; lower --cache-bytes"
            ) from error

    def _slots(self, pages: array, count: int) -> Tensor:
        starts = torch.tensor(pages, dtype=torch.long)[:, None] * self.page_size
        return (starts + torch.arange(self.page_size)).flatten()[:count].to(self.device)

    def write(self, pages: array, records: Records) -> None:
        """Fills the pages from their first slot."""
        slots = self._slots(pages, len(records))
        for target, source in zip(self.records.tensors, records.tensors, strict=True):
            target.index_copy_(0, slots, source.to(self.device))

    def read(self, pages: array, count: int) -> Records:
        """A copy, on the host."""
        slots, held = self._slots(pages, count), self.records
        keys, values = ([x.index_select(0, slots).cpu() for x in side] for side in (held.keys, held.values))
        return Records(keys, values, None if held.times is None else held.times[slots].cpu())
