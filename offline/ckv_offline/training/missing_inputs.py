"""Training with inputs withheld, so that the model copes without them. After SMSN."""

import torch
from torch import Tensor


def withheld(inputs: Tensor, rate: float) -> Tensor:
    """Zeroes that share of the rows of `inputs`, whole. The rest keep their scale, as they do when served."""
    if not rate:
        return inputs
    lost = torch.rand(len(inputs), device=inputs.device) < rate
    return inputs.masked_fill(lost.view(-1, *[1] * (inputs.ndim - 1)), 0)
