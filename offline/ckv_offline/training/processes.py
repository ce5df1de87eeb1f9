"""Data-parallel training under torchrun. In a single process, nothing here does anything.

Gradients are summed, so the steps are those of one process, but for dropout, sampled negatives and rounding.
A stopped run may resume with another number of processes. CPUs use gloo, and GPUs NCCL.
"""

import atexit
import logging
import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ckv_models.devices import resolve_device

T = TypeVar("T")


def join(device: torch.device) -> torch.device:
    """Meets the other processes, and returns this one's device. Only the leader prints from here on."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return device
    if device.type == "cuda":
        device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    atexit.register(dist.destroy_process_group)
    if not leads():
        logging.disable(logging.WARNING)
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    return device


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def number() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def leads() -> bool:
    """The leader alone reads checkpoints and writes files."""
    return number() == 0


def own_part(length: int) -> slice:
    return slice(length * number() // count(), length * (number() + 1) // count())


def from_leader(value: T) -> T:
    held = [value]
    if count() > 1:
        dist.broadcast_object_list(held)
    return held[0]


def from_all(value: T) -> list[T]:
    held: list[Any] = [value] * count()
    if count() > 1:
        dist.all_gather_object(held, value)
    return held


def copy_from_leader(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            if tensor.numel():
                dist.broadcast(tensor, 0)


def sum_gradients(parameters: list[Tensor]) -> None:
    """In one exchange. A parameter that no process used keeps no gradient."""
    if count() == 1:
        return
    used = parameters[0].new_tensor([p.grad is not None for p in parameters])
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    flat = torch.cat([*(gradient.flatten() for gradient in gradients), used])
    dist.all_reduce(flat)
    *sums, used = flat.split([*(p.numel() for p in parameters), len(used)])
    for parameter, total, users in zip(parameters, sums, used.tolist(), strict=True):
        parameter.grad = total.view_as(parameter) if users else None
