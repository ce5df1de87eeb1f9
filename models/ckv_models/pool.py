"""The learned pool that replaces one layer's keys or values, and the router that indexes it."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckv_kernels.layout import PRIVATE_LIMIT, Codebook, CodeSpec, Reader

_CPU_SCORES = 1 << 20

Router = Callable[[int, Tensor], Tensor]
"""Given a stage and [n, width] vectors, the index of each one's nearest pool row."""


def nearest(vectors: Tensor, rows: Tensor) -> Tensor:
    """argmax of x·c − ‖c‖²/2, by matrix products whose results fit a CPU's cache."""
    offsets = -0.5 * rows.square().sum(1)
    if not vectors.is_cpu:
        return torch.addmm(offsets, vectors, rows.T).argmax(1)
    parts = vectors.split(_CPU_SCORES // len(rows))
    # NumPy's argmax uses vector instructions, and torch's does not.
    best = [torch.addmm(offsets, part, rows.T).detach().numpy().argmax(1) for part in parts]
    return torch.from_numpy(np.concatenate(best))


class Pool(nn.Module):
    """vector ≈ Σ rows[stage, index[stage]] + private · step · basis, with `private` in int8."""

    step: Tensor

    def __init__(self, spec: CodeSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.rows = nn.Parameter(torch.randn(spec.stages, spec.pool_size, width) * 0.1)
        self.encoder = nn.Parameter(torch.randn(spec.private, width) * width**-0.5)
        self.basis = nn.Parameter(self.encoder.detach().clone())
        self.register_buffer("step", torch.full((spec.private,), 2.0**-6))

    def route(self, stage: int, vectors: Tensor) -> Tensor:
        return nearest(vectors, self.rows[stage])

    def _indices(self, vectors: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Every stage's index, and the sum of the rows they pick."""
        indices = vectors.new_empty(len(vectors), self.spec.stages, dtype=torch.long)
        pooled = torch.zeros_like(vectors)
        for stage in range(self.spec.stages):
            with torch.no_grad():
                index = router(stage, vectors - pooled)
            indices[:, stage] = index
            pooled = pooled + F.embedding(index, self.rows[stage])
        return indices, pooled

    def _private(self, residual: Tensor) -> Tensor:
        return (F.linear(residual, self.encoder) / self.step).clamp(-PRIVATE_LIMIT, PRIVATE_LIMIT)

    def encode(self, vectors: Tensor, router: Router | None = None) -> Tensor:
        """[n, width] vectors as [n, spec.nbytes] uint8 codes."""
        indices, pooled = self._indices(vectors, router or self.route)
        return self.spec.pack(indices, self._private(vectors - pooled).round())

    def parts(self, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A row for each vector: its indices, the sum of their pool rows, and its rounded private values."""
        flat = vectors.flatten(0, -2).detach()
        indices, pooled = self._indices(flat, self.route)
        private = self._private(flat - pooled)
        return indices, pooled, private.round().detach() + (private - private.detach())

    def forward(self, vectors: Tensor) -> Tensor:
        """The vectors as the server sees them after storing their codes, differentiable in the pool."""
        _, pooled, private = self.parts(vectors)
        return (pooled + (private * self.step) @ self.basis).view(vectors.shape)

    @torch.no_grad()
    def round_weights(self) -> None:
        """Makes the codebook exact in fp16, given that each step is a power of two."""
        self.rows.copy_(self.rows.half())
        self.basis.copy_((self.step[:, None] * self.basis).half() / self.step[:, None])

    @torch.no_grad()
    def reader(self, projection: tuple[Tensor, Tensor] | None = None) -> Reader:
        """Given the weight and bias that produce this pool's vectors, it reads their input instead."""
        rows = self.rows.flatten(0, 1).double()
        weights = torch.cat((rows, self.encoder.double() / self.step[:, None]))
        offset = F.pad(-0.5 * rows.square().sum(1), (0, self.spec.private))
        overlaps = rows @ weights[self.spec.pool_size :].T
        if projection:
            weights, offset = weights @ projection[0].double(), offset + weights @ projection[1].double()
        return Reader(self.spec, *(tensor.to(self.rows.dtype) for tensor in (weights, offset, overlaps)))

    def codebook(self, heads: int) -> Codebook:
        rows = torch.cat((self.rows.flatten(0, 1), self.step[:, None] * self.basis))
        return Codebook(self.spec, rows.detach(), heads)


class HalfPrecision(nn.Module):
    """The full cache's counterpart to `Pool`: a vector's code is the vector itself, in fp16."""

    def encode(self, vectors: Tensor, router: Router | None = None) -> Tensor:
        return vectors.half()

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors if self.training else vectors.half().to(vectors.dtype)
