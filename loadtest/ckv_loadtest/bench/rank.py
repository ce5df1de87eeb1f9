"""One layer's attention for many candidates that each attend to one user's whole window."""

from functools import partial
from typing import Any

import torch

from ckv_kernels import ops
from ckv_loadtest.bench.attention import full_windows, torch_baselines
from ckv_loadtest.bench.harness import Options, as_served, speedup, time_side_by_side

_CANDIDATES = 256


def run(options: Options) -> dict[str, Any]:
    """The full cache reads K and V once for all the candidates, so here it is bound by arithmetic."""
    candidates, device = options.batch or _CANDIDATES, options.device
    backend, user = ops.fastest_backend(device, torch.float32), full_windows(options, 1)
    query = torch.randn(candidates, *user.query.shape[1:], device=device) * options.config.head_size**-0.5
    caches = user.key_codes, user.value_codes, user.keys, user.values
    ours = as_served(
        partial(ops.attend_candidates, query, *caches, user.spans, user.scoring, backend), device
    )
    baselines = torch_baselines([user], [query.transpose(0, 1)[None]], backend)
    timings = time_side_by_side({"collective": ours} | baselines, 1, options.seconds, device)
    return {"candidates": candidates, "speedup": speedup(timings, *baselines), "timings": timings}
