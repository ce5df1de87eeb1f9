"""What the benchmarks share: shapes, fair timing, and a record of the machine."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ckv_models.bundle import Bundle
from ckv_models.config import ModelConfig, choose_codes
from ckv_models.errors import InputError
from ckv_models.sequence import SequenceModel
from ckv_models.synthetic import random_bundle

if TYPE_CHECKING:
    from ckv_offline.data.histories import Histories

SHAPES = {
    "reference": ModelConfig(items=10_000, width=256, layers=4, heads=4, window=2048),
    "default": ModelConfig(items=3706),
}
K = 100

_ROUNDS = 7


@dataclass(frozen=True)
class Options:
    config: ModelConfig  # With a full cache; `collective` gives its counterpart.
    device: torch.device
    batch: int | None = None  # None, here and below, takes each benchmark's own default.
    users: int | None = None
    seconds: float = 3.0
    rectools_python: Path | None = None
    vllm_python: Path | None = None
    trained: tuple[Bundle, "Histories"] | None = None  # In place of synthetic weights and histories.
    release_python: Path | None = None

    def twins(self) -> dict[str, Bundle]:
        """The same weights, with each kind of cache."""
        if not self.trained:
            return {"collective": random_bundle(collective(self.config)), "full": random_bundle(self.config)}
        bundle = self.trained[0]
        full = SequenceModel(self.config).eval().requires_grad_(False)
        full.load_state_dict(bundle.model.state_dict(), strict=False)
        return {"collective": bundle, "full": replace(bundle, model=full)}


def collective(config: ModelConfig) -> ModelConfig:
    return replace(config, codes=choose_codes(config, "default"))


def time_side_by_side(
    contenders: Mapping[str, Callable[[], object]],
    per: int | Mapping[str, int],
    seconds: float,
    device: torch.device,
) -> dict[str, dict[str, float]]:
    """Microseconds for each of a call's `per` requests: the median, and the quartiles.

    Contenders take turns for about `seconds` each in all, so that a noisy spell hits them alike.
    """

    def timed(call: Callable[[], object]) -> float:
        began = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - began

    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():  # Compilation, and first touches of memory.
        timed(call)
    for _ in range(_ROUNDS):
        for name, call in contenders.items():
            spent = 0.0
            while spent < seconds / _ROUNDS:
                samples[name].append(timed(call))
                spent += samples[name][-1]
    requests = per if isinstance(per, Mapping) else dict.fromkeys(contenders, per)
    keys = ("p25_us", "median_us", "p75_us")
    return {
        name: {
            key: value * 1e6 / requests[name]
            for key, value in zip(keys, statistics.quantiles(times), strict=True)
        }
        for name, times in samples.items()
    }


def as_served(call: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """On a GPU, the call as a CUDA graph, so that no contender is timed on Python's cost to launch it."""
    if device.type != "cuda":
        return call
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()

    def replay(inputs: object = call) -> None:  # The graph does not keep the tensors that it reads alive.
        graph.replay()

    return replay


def speedup(timings: dict[str, dict[str, float]], *baselines: str) -> float:
    """Ours against the fastest of the baselines."""
    return min(timings[name]["median_us"] for name in baselines) / timings["collective"]["median_us"]


def machine(device: torch.device) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.machine(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "numba": version("numba"),
    }


def resident_bytes() -> int:
    """This process's resident memory."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError as error:
        raise InputError("this benchmark reads /proc, so it needs Linux") from error
