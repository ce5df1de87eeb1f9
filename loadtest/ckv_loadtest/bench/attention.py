"""One layer's attention for a batch of users with full windows: on codes, and on a full cache."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_kernels import ops
from ckv_kernels.problems import Problem, random_problem
from ckv_loadtest.bench.harness import Options, as_served, speedup, time_side_by_side
from ckv_models.config import choose_codes
from ckv_server.engine.footprint import default_page_size

_USERS = 64  # Calls rotate through at least this many, as a server's do.


def run(options: Options) -> dict[str, Any]:
    """`speedup` is over torch on a contiguous cache, in its fastest dtype, with no bias to add."""
    batch, backend = options.batch or 32, ops.fastest_backend(options.device, torch.float32)
    problems = [full_windows(options, batch, seed) for seed in range(-(-_USERS // batch))]
    books = problems[0].keys, problems[0].values
    on_codes = [(p.query, p.key_codes, p.value_codes, *books, p.spans, p.scoring, backend) for p in problems]
    on_vectors = [(p.query, *p.full_cache(backend), p.spans, p.scoring, backend) for p in problems]
    contenders = {
        "collective": _rotating(ops.attend_codes, on_codes, options.device),
        "full_paged_fp16": _rotating(ops.attend_vectors, on_vectors, options.device),
    }
    baselines = torch_baselines(problems, [problem.query[:, :, None] for problem in problems], backend)
    timings = time_side_by_side(contenders | baselines, batch, options.seconds, options.device)
    return {
        "batch": batch,
        "speedup": speedup(timings, *baselines),
        "speedup_over_full_paged": speedup(timings, "full_paged_fp16"),
        "timings": timings,
    }


def full_windows(options: Options, users: int, seed: int = 0) -> Problem:
    config = options.config
    code, softmax = choose_codes(config, "default")[-1], config.kind == "sasrec"
    return random_problem(
        code.keys,
        code.values,
        [config.window] * users,
        heads=config.heads,
        head_size=config.head_size,
        window=config.window,
        page_size=default_page_size(config),
        softmax=softmax,
        event_bias=not softmax,
        seed=seed,
        device=options.device,
    )


def torch_baselines(
    problems: list[Problem], queries: list[Tensor], backend: ops.Backend
) -> dict[str, Callable]:
    """SDPA, or plain products for SiLU, in each dtype. Queries are [users, heads, queries, head_size]."""
    device, softmax = queries[0].device, problems[0].scoring.softmax
    caches = [_contiguous(problem, backend) for problem in problems]
    dtypes = [torch.float16, torch.bfloat16] + ([torch.float32] if device.type == "cpu" else [])
    return {
        f"{'sdpa' if softmax else 'matmul'}_{str(dtype).removeprefix('torch.')}": _rotating(
            F.scaled_dot_product_attention if softmax else _silu_attention,
            [
                [x.to(dtype).contiguous() for x in (query, *kv)]
                for query, kv in zip(queries, caches, strict=True)
            ],
            device,
        )
        for dtype in dtypes
    }


def _rotating(
    function: Callable[..., Tensor], arguments: list[Any], device: torch.device
) -> Callable[[], object]:
    turns = cycle([as_served(partial(function, *turn), device) for turn in arguments])
    return lambda: next(turns)()


def _contiguous(problem: Problem, backend: ops.Backend) -> list[Tensor]:
    """Keys and values as [users, heads, events, head_size]."""
    slots, _ = problem.spans.slots(problem.scoring.window)
    return [
        x[slots].unflatten(2, problem.query.shape[1:]).transpose(1, 2) for x in problem.full_cache(backend)
    ]


def _silu_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.silu(query @ key.mT) @ value / key.shape[2]
