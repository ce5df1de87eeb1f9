"""What a step on a GPU asks of the host, timed on any machine by leaving out what the device would do."""

import statistics
from time import perf_counter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ckv_loadtest.bench.harness import K, Options, collective
from ckv_loadtest.bench.residents import Residents
from ckv_server.engine.exact import Selection
from ckv_server.engine.graph_forward import BUCKETS, GraphForward

_CPU = torch.device("cpu")


class _StagingOnly(GraphForward):
    outputs = torch.zeros(BUCKETS[-1], 1)

    def _run(self, bucket: int) -> Tensor:
        return self.outputs


def run(options: Options) -> dict[str, Any]:
    """From a batch's updates and filters to its rankings. Launching the device's work is not in it.

    The figures are means, since users need a page or more memory only now and then, and here all at once.
    """
    batch, config = options.batch or 256, collective(options.config)
    residents = Residents(config, max(options.users or 0, 4 * batch))
    engine, pages = residents.engine, residents.engine.most_pages
    engine.forward = _StagingOnly(cast(Any, None), engine.kv_cache, pages, config.uses_time)
    found = np.zeros((batch, K), np.float32), np.zeros((batch, K), np.int64)
    engine.advance(residents.updates(1)[0])
    steps: list[float] = []
    selections, end = [], perf_counter() + options.seconds
    while perf_counter() < end or not steps:
        updates, filters = residents.updates(batch)
        began = perf_counter()
        engine.advance(updates)
        stepped = perf_counter()
        Selection(filters, _CPU).rankings(*found)
        steps.append(1000 * (stepped - began))
        selections.append(1000 * (perf_counter() - stepped))
    users, filtering = statistics.fmean(steps), statistics.fmean(selections)
    return {"batch": batch, "host_ms": users + filtering, "bookkeeping_ms": users, "filters_ms": filtering}
