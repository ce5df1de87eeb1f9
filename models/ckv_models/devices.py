"""Choosing the device and the number of CPU threads."""

import ctypes
import gc
import platform

import torch

from ckv_models.errors import InputError
from ckv_models.faiss_search import load_faiss


def resolve_device(name: str) -> torch.device:
    """`auto` is the GPU when there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (name != "cuda" and not index.isdecimal())):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name} was asked for, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index or 0))


def use_threads(threads: int | None) -> None:
    """Sets up the calling thread for numeric work. OpenMP keeps these settings for each thread."""
    # Recency slopes push old events' weights into the denormal range, where CPUs are many times slower.
    torch.set_flush_denormal(True)
    if threads is None:
        return
    torch.set_num_threads(threads)
    if faiss := load_faiss():
        faiss.omp_set_num_threads(threads)


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each large tensor, only to fault the next one in page by page.

    That costs a training step about a fifth of its time. It suits batch jobs, not servers.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)


def prepare(device: str, threads: int | None) -> torch.device:
    use_threads(threads)
    return resolve_device(device)


def release_cached_memory(device: torch.device) -> None:
    """Call it between dropping a large arena and making any tensor that will last.

    torch keeps a freed block for reuse, and can no longer give it back once a tensor has been cut from it.
    """
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
