"""Small networks, one for each of several problems, that train side by side in one set of tensors."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Pairs(NamedTuple):
    """Samples of (x, y) for several problems. Each user's samples are together."""

    x: Tensor  # [problems, samples, dimensions], on about unit scale.
    y: Tensor
    user: Tensor  # [samples]

    def take(self, samples: Tensor) -> "Pairs":
        return Pairs(self.x[:, samples], self.y[:, samples], self.user[samples])


class Networks:
    """All start from the same weights, so that differences between problems are not luck."""

    def __init__(self, problems: int, sizes: Sequence[int], generator: torch.Generator) -> None:
        self.weights = [
            (torch.randn(inputs, outputs, generator=generator) * inputs**-0.5).repeat(problems, 1, 1)
            for inputs, outputs in pairwise(sizes)
        ]
        self.weights[-1] *= 0.1
        self.biases = [torch.zeros(problems, 1, outputs) for outputs in sizes[1:]]
        self.parameters = [tensor.requires_grad_() for tensor in self.weights + self.biases]

    def __call__(self, x: Tensor) -> Tensor:
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, F.silu(x) if layer else x, weight)
        return x


def steps_for(train: Pairs) -> int:
    """About ten passes. More would learn a small sample by heart."""
    return min(max(len(train.user) // 12, 200), 800)


def minimise(loss: Callable[[], Tensor], parameters: list[Tensor], steps: int, rate: float) -> Iterator[int]:
    """Adam with a rate that falls to zero, which averages away the last steps' noise. Yields each step."""
    optimizer = torch.optim.Adam(parameters, rate, betas=(0.9, 0.99), fused=True)
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = rate * min(step / 20, 1 - (step - 1) / steps)
        with torch.enable_grad():
            loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step
