"""FAISS, and its exact indexes."""

import threading
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.transfers import download

GPU_MAX_K = 2048

Found = tuple[NDArray[np.float32], NDArray[np.int64]]
"""The best scores and rows for each query, best first. A missing result has row −1."""

_FEW_QUERIES = 2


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
    """Exact search on the vectors' device, from any thread."""

    def __init__(self, vectors: Tensor, *, inner_product: bool) -> None:
        faiss, rows = load_faiss(), vectors.detach().cpu().numpy()
        metric = faiss.METRIC_INNER_PRODUCT if inner_product else faiss.METRIC_L2
        self._index = self._for_few = faiss.IndexFlat(rows.shape[1], metric)
        self._index.add(rows)
        self._on_gpu = _GpuIndex(self._index, vectors.device) if vectors.is_cuda else None
        if self._on_gpu:
            del self._index, self._for_few
        elif inner_product and torch.equal(vectors, vectors.half().float()):
            # One or two queries wait on memory, not arithmetic, so they scan an fp16 copy.
            self._for_few = faiss.IndexScalarQuantizer(rows.shape[1], faiss.ScalarQuantizer.QT_fp16, metric)
            self._for_few.add(rows)

    def search(self, queries: Tensor, k: int) -> Found:
        if self._on_gpu:
            scores, rows = download(*self._on_gpu.search(queries, k))
            return scores.numpy(), rows.numpy()
        return (self._for_few if len(queries) <= _FEW_QUERIES else self._index).search(queries.numpy(), k)

    def nearest(self, queries: Tensor) -> Tensor:
        """The best row for each query, which stays on the device. One with a NaN gets row 0."""
        rows = self._on_gpu.search(queries, 1)[1] if self._on_gpu else self.search(queries, 1)[1]
        return torch.as_tensor(rows)[:, 0].clamp(min=0)


class _GpuIndex:
    """It reads and writes torch's memory, in order with torch's default stream."""

    def __init__(self, index: Any, device: torch.device) -> None:
        faiss = load_faiss()
        self._resources = faiss.StandardGpuResources()
        self._resources.setTempMemory(64 << 20)
        self._resources.setPinnedMemory(0)  # Otherwise 256 MiB, which only queries on the host can use.
        self._resources.setDefaultNullStreamAllDevices()
        self._index = faiss.index_cpu_to_gpu(self._resources, device.index, index)
        self._lock = threading.Lock()  # FAISS aborts the process if two threads use one `resources`.

    def search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        faiss, queries = load_faiss(), queries.float().contiguous()
        scores = queries.new_empty(len(queries), k)
        rows = torch.empty_like(scores, dtype=torch.long)
        source, target = (faiss.cast_integer_to_float_ptr(x.data_ptr()) for x in (queries, scores))
        with self._lock:
            self._index.search_c(
                len(queries), source, k, target, faiss.cast_integer_to_idx_t_ptr(rows.data_ptr())
            )
        return scores, rows
