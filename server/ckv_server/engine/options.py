"""The engine's settings."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from ckv_kernels.ops import Backend


@dataclass(frozen=True)
class EngineOptions:
    cache_bytes: int = 1 << 30  # The pools, the arena's pages in use, and each user's bookkeeping.
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    attention: Literal["auto", "codes", "expand"] = "auto"
    search: Literal["auto", "faiss"] = "auto"  # With "faiss", it routes single new events too.

    # For tests and benchmarks.
    page_size: int | None = None
    dtype: torch.dtype = torch.float32
    backend: Backend | None = None  # Naming one runs the step operator by operator, in torch.
