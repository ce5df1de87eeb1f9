"""The pool that distillation starts from: k-means stages, then the residual's leading directions."""

from dataclasses import replace

import torch
from torch import Tensor

from ckv_models.config import LayerCode
from ckv_models.faiss_search import load_faiss
from ckv_models.pool import PRIVATE_LIMIT, Pool, nearest
from ckv_models.sequence import SequenceModel
from ckv_offline.activations import LayerSample

_ITERATIONS = 20
_PRIVATE_HEADROOM = 1.2  # Private values drift in distillation; int8 has precision to spare.


@torch.no_grad()
def start_collective(
    full: SequenceModel,
    codes: tuple[LayerCode, ...],
    samples: list[LayerSample],
    seed: int,
    dropout: float = 0.0,
) -> SequenceModel:
    """A copy of `full` whose keys and values go through pools fitted to `samples`."""
    model = SequenceModel(replace(full.config, codes=codes), dropout).eval()
    model.load_state_dict(full.state_dict(), strict=False)
    for block, sample in zip(model.blocks, samples, strict=True):
        for pool, vectors in ((block.keys, sample.key), (block.values, sample.value)):
            assert isinstance(pool, Pool)
            fit_pool(pool, vectors, seed)
    return model.to(full.item_vectors.device)


@torch.no_grad()
def fit_pool(pool: Pool, vectors: Tensor, seed: int) -> None:
    residual = vectors
    for rows in pool.rows:
        rows.copy_(_kmeans(residual, len(rows), seed))
        residual = residual - rows[nearest(residual, rows)]
    if pool.spec.private:
        directions = torch.linalg.eigh(residual.T @ residual).eigenvectors.flip(1)[:, : pool.spec.private].T
        pool.encoder.copy_(directions)
        pool.basis.copy_(directions)
        reach = (
            (residual @ directions.T).abs().amax(0).clamp(min=0.05 * vectors.square().mean().sqrt() + 1e-6)
        )
        pool.step.copy_(2 ** (reach * _PRIVATE_HEADROOM / PRIVATE_LIMIT).log2().ceil())


def _kmeans(vectors: Tensor, size: int, seed: int) -> Tensor:
    # A first layer's vectors repeat with their items. Starting from distinct ones wastes no row.
    fingerprints = (vectors @ torch.linspace(1, 2, vectors.shape[1])).round(decimals=3)
    order = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(seed))
    values, groups = fingerprints[order].unique(return_inverse=True)
    first = torch.full((len(values),), len(order)).scatter_reduce(0, groups, torch.arange(len(order)), "amin")
    distinct = vectors[order[first.sort().values]]
    if len(distinct) <= size:
        spare = vectors.new_zeros(size - len(distinct), vectors.shape[1])
        spare[:, 0] = 4 * vectors.norm(dim=1).max() + 1  # Out of reach, so that no vector sits on a tie.
        return torch.cat((distinct, spare))
    kmeans = load_faiss().Kmeans(
        vectors.shape[1], size, niter=_ITERATIONS, seed=seed % 2**31, min_points_per_centroid=1
    )
    kmeans.train(vectors.numpy(), init_centroids=distinct[:size].numpy())
    return torch.from_numpy(kmeans.centroids)
