"""How codes, pools and pages are laid out in memory. Every backend reads these layouts."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

MAX_STAGES = 4
MAX_POOL_SIZE = 16_384
MAX_PRIVATE = 16
PRIVATE_LIMIT = 127


@dataclass(frozen=True)
class CodeSpec:
    """The code for one K or V vector: `stages` little-endian pool indices, then `private` int8 values."""

    stages: int = 1
    pool_size: int = 256
    private: int = 0

    def __post_init__(self) -> None:
        ranges = {"stages": (0, MAX_STAGES), "pool_size": (2, MAX_POOL_SIZE), "private": (0, MAX_PRIVATE)}
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if type(value) is not int or not low <= value <= high:
                raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
        if not self.nbytes:
            raise ValueError("a code needs at least one stage or one private value")

    @property
    def index_bytes(self) -> int:
        return 1 if self.pool_size <= 256 else 2

    @property
    def nbytes(self) -> int:
        return self.stages * self.index_bytes + self.private

    @property
    def entries(self) -> int:
        """Rows in the codebook: every stage's pool, then one basis row per private value."""
        return self.stages * self.pool_size + self.private

    @property
    def suits_reader(self) -> bool:
        """A `Reader`'s overlaps grow with the square of the pools."""
        return self.entries * (self.entries - self.pool_size) <= 1 << 24

    def suits_gather(self, window: int) -> bool:
        """A vector is one row of a pool with more rows than a query has events to read."""
        return (self.stages, self.private, self.index_bytes) == (1, 0, 2) and self.pool_size > window

    def pack(self, indices: Tensor, private: Tensor) -> Tensor:
        """[n, stages] indices and [n, private] whole numbers, as [n, nbytes] uint8."""
        if self.index_bytes == 2:
            indices = torch.stack((indices & 255, indices >> 8), dim=-1).flatten(-2)
        return torch.cat((indices.to(torch.uint8), private.to(torch.int8).view(torch.uint8)), dim=-1)

    def unpack(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        split = self.stages * self.index_bytes
        indices = codes[..., :split].long()
        if self.index_bytes == 2:
            indices = indices[..., 0::2] | (indices[..., 1::2] << 8)
        return indices, codes[..., split:].view(torch.int8)


@dataclass(frozen=True, eq=False)
class Codebook:
    """What a code refers to. A vector is the sum of its pool rows, plus private values times basis rows."""

    spec: CodeSpec
    rows: Tensor  # [spec.entries, width]
    heads: int

    def __post_init__(self) -> None:
        if len(self.rows) != self.spec.entries or not self.rows.is_contiguous():
            raise ValueError(f"a codebook for {self.spec} needs {self.spec.entries} contiguous rows")

    @cached_property
    def by_head(self) -> Tensor:
        """[heads, entries, head_size]"""
        return self.rows.unflatten(1, (self.heads, -1)).transpose(0, 1).contiguous()

    @cached_property
    def by_head_transposed(self) -> Tensor:
        """[heads, head_size, entries]"""
        return self.by_head.transpose(1, 2).contiguous()


@dataclass(frozen=True)
class Reader:
    """A router and quantiser that needs one matrix product, and never forms a residual.

    x · weightsᵀ + offset gives a reading for each codebook row: every stage's router scores, and then the
    private values, all as if nothing had been subtracted from x. Choosing pool row i subtracts
    `overlaps[i]` from the readings after the first stage's.
    """

    spec: CodeSpec
    weights: Tensor  # [entries, width]
    offset: Tensor  # [entries]
    overlaps: Tensor  # [stages × pool_size, entries − pool_size]


@dataclass(frozen=True)
class Spans:
    """The events each query attends to: `length` of them, from position `start` of its row of `pages`.

    Position p of query r lives in slot `pages[r, p // page_size] * page_size + p % page_size`.
    Kernels do not check bounds, so whoever builds the spans must own the pages.
    """

    pages: Tensor  # [queries, max_pages] int32
    start: Tensor  # [queries] int32
    length: Tensor  # [queries] int32, from 0 to the window
    page_size: int

    def take(self, queries: Tensor | slice) -> "Spans":
        return Spans(self.pages[queries], self.start[queries], self.length[queries], self.page_size)

    def newest(self, window: int) -> "Spans":
        length = self.length.clamp(max=window)
        return Spans(self.pages, self.start + self.length - length, length, self.page_size)

    def slots(self, window: int) -> tuple[Tensor, Tensor]:
        """Each query's slots as [queries, window], newest last, and which of them hold an event.

        The rest repeat the oldest slot, so that nothing reads memory the query does not own.
        """
        offset = torch.arange(window, device=self.pages.device) - (window - self.length[:, None])
        position = self.start[:, None] + offset.clamp(min=0)
        page = self.pages.gather(1, (position // self.page_size).clamp(max=self.pages.shape[1] - 1))
        return page.long() * self.page_size + position % self.page_size, offset >= 0


@dataclass(frozen=True)
class Scoring:
    """How scores become weights: add the biases, then softmax, or SiLU divided by the window.

    Both biases put the newest event last, so a span of n events uses their last n entries.
    """

    softmax: bool
    lag_bias: Tensor  # [window, heads]
    event_bias: Tensor | None = None  # [queries, window]

    @property
    def window(self) -> int:
        return self.lag_bias.shape[0]

    def take(self, queries: Tensor | slice) -> "Scoring":
        event_bias = None if self.event_bias is None else self.event_bias[queries]
        return Scoring(self.softmax, self.lag_bias, event_bias)
