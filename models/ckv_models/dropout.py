"""Dropout that draws its CPU masks sixteen bits at a time."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """torch draws a double for every element on a CPU, which took an eighth of a training step."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        words = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: input.numel()].view(input.shape).to(input.dtype)
        return input * draws.ge_(self.p * 2**16 - 2**15).mul_(1 / (1 - self.p))
