"""The paper's pool, whose router is a linear layer with weights of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckv_kernels.layout import CodeSpec, Reader
from ckv_models.pool import Pool, Router


class LinearPool(Pool):
    """It has one stage, and its private values are read from the vector, not from a residual."""

    def __init__(self, spec: CodeSpec, width: int) -> None:
        super().__init__(spec, width)
        self.router = nn.Linear(width, spec.pool_size)
        self.step.fill_(2.0**-4)  # Training from scratch must find room for its private values within ±8.

    def route(self, stage: int, vectors: Tensor) -> Tensor:
        return self.router(vectors).argmax(1)

    def private_values(self, vectors: Tensor) -> Tensor:
        """Rounded, with gradients passed straight through."""
        private = self._private(vectors)
        return private.round().detach() + (private - private.detach())

    def parts(self, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        flat = vectors.flatten(0, -2).detach()
        index = self.route(0, flat)
        return index[:, None], F.embedding(index, self.rows[0]), self.private_values(flat)

    def encode(self, vectors: Tensor, router: Router | None = None) -> Tensor:
        """It has no use for a `router` that finds the nearest row."""
        indices, _, private = self.parts(vectors)
        return self.spec.pack(indices, private)

    @torch.no_grad()
    def reader(self, projection: tuple[Tensor, Tensor] | None = None) -> Reader:
        weights = torch.cat((self.router.weight, self.encoder / self.step[:, None])).double()
        offset = F.pad(self.router.bias.double(), (0, self.spec.private))
        if projection:
            weights, offset = weights @ projection[0].double(), offset + weights @ projection[1].double()
        overlaps = self.rows.new_zeros(self.spec.pool_size, self.spec.private)
        return Reader(self.spec, weights.to(self.rows.dtype), offset.to(self.rows.dtype), overlaps)
