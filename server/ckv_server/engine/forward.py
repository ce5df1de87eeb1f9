"""Choosing among the forward passes, which all compute the same."""

from ckv_kernels.ops import Backend
from ckv_models.config import ModelConfig
from ckv_models.sequence import SequenceModel
from ckv_server.engine.batch import Forward
from ckv_server.engine.graph_forward import GraphForward
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.torch_forward import TorchForward

# Tables cost a product with every codebook row, and expansion a slower gather for every event.
_ROWS_PER_EVENT_TO_EXPAND = 32


def choose_forward(
    model: SequenceModel,
    kv_cache: PagedKVCache,
    options: EngineOptions,
    backend: Backend,
    most_pages: int,
    earlier: Forward | None = None,
) -> Forward:
    """`earlier` has the same encoder and the same memory."""
    config, faiss = model.config, options.search == "faiss"
    expand = options.attention == "expand" or (options.attention == "auto" and _pools_are_large(config))
    # The paper's pipeline and click models run operator by operator.
    fuses = not (faiss or expand or model.output_head.attends)
    if fuses and backend == "numba" and not options.backend:
        from ckv_server.engine import cpu_forward

        if cpu_forward.suits(config):
            return cpu_forward.CpuForward(model, kv_cache, earlier)
    forward = TorchForward(model, kv_cache, backend, faiss=faiss, expand=expand)
    if fuses and backend == "triton":
        return GraphForward(forward, kv_cache, most_pages, config.uses_time)
    return forward


def _pools_are_large(config: ModelConfig) -> bool:
    """Layers that the fused step gathers by itself do not count."""
    rows = sum(
        code.keys.entries + code.values.entries
        for code in config.codes or ()
        if not (code.keys.suits_gather(config.window) and code.values.suits_gather(config.window))
    )
    return rows / config.layers > max(4096, _ROWS_PER_EVENT_TO_EXPAND * config.window)
