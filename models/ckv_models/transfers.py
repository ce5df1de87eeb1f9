"""Copies between the host and a GPU that do not make the host wait, or make it wait once."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    # torch keeps a pinned block out of reuse until the copy that reads it has run.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def joined_for(device: torch.device, arrays: list[NDArray[np.int32]]) -> Tensor:
    """End to end, where `upload` need not copy them again."""
    joined = torch.empty(sum(map(len, arrays)), dtype=torch.int32, pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=joined.numpy())
    return joined


class Download:
    """Tensors on their way to the host, in one copy. They may be overwritten as soon as it is made."""

    def __init__(self, *tensors: Tensor) -> None:
        self._kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        self._order = sorted(range(len(tensors)), key=lambda n: -tensors[n].itemsize)  # Keeps each aligned.
        packed = torch.cat([tensors[n].flatten().view(torch.uint8) for n in self._order])
        self._bytes = torch.empty(len(packed), dtype=torch.uint8, pin_memory=True)
        self._bytes.copy_(packed, non_blocking=True)
        self._done = torch.cuda.current_stream(packed.device).record_event()

    def wait(self) -> list[Tensor]:
        self._done.synchronize()
        arrived, start = {}, 0
        for n in self._order:
            shape, dtype = self._kinds[n]
            stop = start + shape.numel() * dtype.itemsize
            arrived[n], start = self._bytes[start:stop].view(dtype).view(shape), stop
        return [arrived[n] for n in range(len(arrived))]


def download(*tensors: Tensor) -> list[Tensor]:
    return Download(*tensors).wait() if tensors[0].is_cuda else [*tensors]
