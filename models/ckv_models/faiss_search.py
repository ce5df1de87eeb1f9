"""Exact FAISS indexes over torch tensors, on the tensors' device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

GPU_MAX_K = 2048


@cache
def load_faiss() -> Any:
    """The FAISS module, or None on a machine without it."""
    try:
        import faiss
    except ImportError:
        return None
    # Below this many query values FAISS scans the index once per query, and skips its matrix product.
    faiss.cvar.distance_compute_blas_threshold = 512
    faiss.cvar.distance_compute_blas_database_bs = 256  # Blocks that stay in the L2 cache.
    return faiss


def faiss_serves(vectors: Tensor) -> bool:
    """FAISS computes in float32, and reaches a GPU only in its faiss-gpu build."""
    faiss = load_faiss()
    return bool(faiss) and vectors.dtype == torch.float32 and (vectors.is_cpu or faiss.get_num_gpus() > 0)


class FlatIndex:
    """On a GPU an index must be used by one thread at a time."""

    def __init__(self, vectors: Tensor, *, inner_product: bool) -> None:
        faiss = load_faiss()
        metric = faiss.METRIC_INNER_PRODUCT if inner_product else faiss.METRIC_L2
        self._index = faiss.IndexFlat(vectors.shape[1], metric)
        self._index.add(vectors.detach().cpu().numpy())
        self.max_k = len(vectors)
        if vectors.is_cuda:
            self._resources = faiss.StandardGpuResources()
            self._resources.setTempMemory(32 << 20)
            self._index = faiss.index_cpu_to_gpu(self._resources, vectors.device.index, self._index)
            self.max_k = min(self.max_k, GPU_MAX_K)

    def search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The best k scores and rows for each query, on the host. A missing result has row -1."""
        scores, rows = self._index.search(queries.cpu().numpy(), k)
        return torch.from_numpy(scores), torch.from_numpy(rows)
