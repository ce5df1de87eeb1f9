"""The approximate index of a large catalogue.

A bundle keeps it as plain tensors, and never in FAISS's own format, in which a file could ask for anything.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckv_models.faiss_search import Found, load_faiss

_BITS = 4
_ITEMS_AT_ONCE = 1 << 16


class IndexData(NamedTuple):
    centroids: Tensor  # [lists, width]
    codebooks: Tensor  # [parts, 16, width / parts]
    lists: Tensor  # [items] int32
    codes: Tensor  # [items, parts / 2] uint8

    def tensors(self) -> dict[str, Tensor]:
        return {f"index.{name}": tensor for name, tensor in self._asdict().items()}

    @classmethod
    def take(cls, tensors: dict[str, Tensor], items: int, width: int, lists: int) -> "IndexData | None":
        """Removes it from a bundle's tensors, if it is among them."""
        if not {*(names := [f"index.{name}" for name in cls._fields])} <= tensors.keys():
            return None
        data, parts = cls(*map(tensors.pop, names)), _parts(width)
        expected = [
            ((lists, width), torch.float32),
            ((parts, 2**_BITS, width // parts), torch.float32),
            ((items,), torch.int32),
            ((items, (parts + 1) // 2), torch.uint8),
        ]
        if [(tensor.shape, tensor.dtype) for tensor in data] != expected or not (
            data.centroids.isfinite().all()
            and data.codebooks.isfinite().all()
            and 0 <= data.lists.min() <= data.lists.max() < lists
        ):
            raise ValueError("the item index has the wrong shape, type or values")
        return data


@dataclass(frozen=True)
class SearchPlan:
    """How to search a large catalogue approximately, as calibrated when its bundle was made."""

    lists: int  # Clusters of items.
    probes: int  # Clusters that a query scans.
    refine: int  # Candidates that are scored exactly, for each item wanted.
    recall: float  # Of the exact top 100, on the users that it was calibrated with.
    data: IndexData | None = field(default=None, compare=False, repr=False)  # A version 1 bundle has none.

    def __post_init__(self) -> None:
        counts = self.lists, self.probes, self.refine
        if any(type(count) is not int for count in counts) or not (
            0 < self.probes <= self.lists and 0 < self.refine <= 64
        ):
            raise ValueError(f"{self} is out of range")

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "data"}


def train_index(vectors: Tensor, lists: int) -> IndexData:
    rows, width = vectors.detach().numpy(), vectors.shape[1]
    faiss = load_faiss()
    index = faiss.index_factory(width, f"IVF{lists},PQ{_parts(width)}x{_BITS}fsr", faiss.METRIC_INNER_PRODUCT)
    index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 64, 1
    index.train(rows)
    coded = np.concatenate([index.sa_encode(part.numpy()) for part in vectors.detach().split(_ITEMS_AT_ONCE)])
    size = index.coarse_code_size()  # Each code starts with its list's number, low byte first.
    arrays = (
        index.quantizer.reconstruct_n(0, lists),
        faiss.vector_to_array(index.pq.centroids).reshape(_parts(width), 2**_BITS, -1),
        np.pad(coded[:, :size], ((0, 0), (0, 4 - size))).view("<i4")[:, 0],
        coded[:, size:].copy(),
    )
    return IndexData(*map(torch.from_numpy, arrays))


def _parts(width: int) -> int:
    return width if width % 2 else width // 2


class ApproximateIndex:
    """Inverted lists of 4-bit product codes pick candidates on the CPU. The scores returned are exact."""

    def __init__(self, vectors: Tensor, data: IndexData) -> None:
        faiss, self._vectors = load_faiss(), vectors.detach().numpy()
        (lists, width), metric = data.centroids.shape, faiss.METRIC_INNER_PRODUCT
        self._centroids = faiss.IndexFlatIP(width)  # The index refers to it, and does not own it.
        self._centroids.add(data.centroids.numpy())
        self._plain = plain = faiss.IndexIVFPQ(self._centroids, width, lists, _parts(width), _BITS, metric)
        faiss.copy_array_to_vector(data.codebooks.flatten().numpy(), plain.pq.centroids)
        plain.is_trained = True
        numbers = data.lists.numpy().astype("<i4")[:, None].view(np.uint8)[:, : plain.coarse_code_size()]
        plain.add_sa_codes(np.hstack((numbers, data.codes.numpy())))
        self._index = faiss.IndexIVFPQFastScan(plain)
        plain.reset()  # Its codes have been copied.

    def search(self, queries: Tensor, k: int, plan: SearchPlan) -> Found:
        from ckv_kernels.cpu.select import rescore

        rows = queries.contiguous().numpy()
        self._index.nprobe = plan.probes
        _, items = self._index.search(rows, max(k, 100) * plan.refine)
        scores = rescore(rows, self._vectors, items)
        order = np.argsort(-scores, axis=1)[:, :k]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(items, order, 1)
