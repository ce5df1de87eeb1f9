"""Muon (Jordan et al., 2024): momentum, with each matrix's step made nearly orthogonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_ITERATIONS = 4
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ADAM_RMS = 0.2  # Of AdamW's usual step, so that the two can share a learning rate.


class Muon(torch.optim.Optimizer):
    """For stacks of square matrices of one width, such as Q, K and V in one weight.

    torch's own works in bfloat16, which most CPUs emulate, and takes the matrices one at a time.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        matrices, directions = group["params"], []
        width = matrices[0].shape[1]
        for matrix in matrices:
            if not (state := self.state[matrix]):
                state["momentum"] = torch.zeros_like(matrix)
            momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
            directions.append(matrix.grad.lerp(momentum, _MOMENTUM))
        steps = orthogonalised(torch.cat(directions).view(-1, width, width)).flatten(0, 1)
        for matrix, step in zip(matrices, steps.split([len(each) for each in matrices]), strict=True):
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(step, alpha=-group["lr"] * _ADAM_RMS * width**0.5)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations, which keep the singular vectors and bring the singular values near 1."""
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=_LINEAR)
    return matrices
