"""One layer's attention for a batch of users with full windows: on codes, and on a full cache."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_kernels import ops
from ckv_kernels.problems import Problem, random_problem
from ckv_loadtest.bench.harness import speedup, time_side_by_side
from ckv_models.config import ModelConfig, choose_codes
from ckv_server.engine.footprint import default_page_size

_USERS = 64  # Calls rotate through at least this many, as a server's do.


def run(config: ModelConfig, batch: int, seconds: float, device: torch.device) -> dict[str, Any]:
    """`speedup` is over torch on a contiguous cache, in its faster dtype, with no bias to add."""
    code, backend = choose_codes(config, "default")[0], ops.fastest_backend(device, torch.float32)
    softmax = config.kind == "sasrec"
    problems = [
        random_problem(
            code.keys,
            code.values,
            [config.window] * batch,
            heads=config.heads,
            head_size=config.head_size,
            window=config.window,
            page_size=default_page_size(config),
            softmax=softmax,
            event_bias=not softmax,
            seed=seed,
            device=device,
        )
        for seed in range(-(-_USERS // batch))
    ]
    books = problems[0].keys, problems[0].values
    on_codes = [(p.query, p.key_codes, p.value_codes, *books, p.spans, p.scoring, backend) for p in problems]
    on_vectors = [(p.query, *p.full_cache(backend), p.spans, p.scoring, backend) for p in problems]
    contenders = {
        "collective": _rotating(ops.attend_codes, on_codes),
        "full_paged_fp16": _rotating(ops.attend_vectors, on_vectors),
    }
    dtypes = (
        (torch.float16, torch.bfloat16)
        if device.type == "cuda"
        else (torch.float32, torch.bfloat16, torch.float16)
    )
    baselines = {
        f"{'sdpa' if softmax else 'matmul'}_{str(dtype).removeprefix('torch.')}": _rotating(
            F.scaled_dot_product_attention if softmax else _silu_attention,
            [_contiguous(problem, dtype, backend) for problem in problems],
        )
        for dtype in dtypes
    }
    timings = time_side_by_side(contenders | baselines, batch, seconds, device)
    return {
        "speedup": speedup(timings, *baselines),
        "speedup_over_full_paged": speedup(timings, "full_paged_fp16"),
        "timings": timings,
    }


def _rotating(function: Callable[..., Tensor], arguments: list[Any]) -> Callable[[], Tensor]:
    turns = cycle(arguments)
    return lambda: function(*next(turns))


def _contiguous(problem: Problem, dtype: torch.dtype, backend: ops.Backend) -> tuple[Tensor, ...]:
    """The query, keys and values as [batch, heads, events, head_size]."""
    slots, _ = problem.spans.slots(problem.scoring.window)
    caches = (
        x[slots].unflatten(2, problem.query.shape[1:]).transpose(1, 2) for x in problem.full_cache(backend)
    )
    return tuple(x.to(dtype).contiguous() for x in (problem.query[:, :, None], *caches))


def _silu_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.silu(query @ key.mT) @ value / key.shape[2]
