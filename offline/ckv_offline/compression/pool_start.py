"""The pool that distillation starts from: k-means stages, then the residual's leading directions."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ckv_kernels.layout import MAX_POOL_SIZE
from ckv_models.click_model import new_model
from ckv_models.config import BY_ID, LayerCode
from ckv_models.faiss_search import load_faiss
from ckv_models.pool import PRIVATE_LIMIT, Pool, nearest
from ckv_models.progress import progress
from ckv_models.sequence import SequenceModel

_SMALL_POOL = 256
_SCORES = 1 << 19
_SWEEPS = 4
_PRIVATE_HEADROOM = 1.2  # Private values drift in distillation; int8 has precision to spare.


StageFit = Callable[[Tensor, int, int, Tensor | None], Tensor]
"""A stand-in for `fit_stage`."""


@dataclass(frozen=True)
class LayerSample:
    """Each is [events, width], on the host."""

    key: Tensor
    value: Tensor


@torch.no_grad()
def start_collective(
    full: SequenceModel,
    codes: tuple[LayerCode, ...],
    samples: list[LayerSample],
    seed: int,
    dropout: float = 0.0,
    fits: list[tuple[StageFit, StageFit]] | None = None,
) -> SequenceModel:
    """A copy of `full` whose keys and values go through pools fitted to `samples`, by each layer's `fits`."""
    model = new_model(replace(full.config, codes=codes), dropout).eval()
    model.load_state_dict(full.state_dict(), strict=False)
    catalogue = catalogue_vectors(full)
    for layer, (block, sample) in enumerate(
        zip(progress("fitting pools", model.blocks), samples, strict=True)
    ):
        assert isinstance(block.keys, Pool) and isinstance(block.values, Pool)
        if codes[layer] == BY_ID:
            continue
        item_keys, item_values = catalogue if catalogue and layer == 0 else (None, None)
        fit_keys, fit_values = fits[layer] if fits else (None, None)
        fit_pool(block.values, sample.value, seed, item_values, fit_values)
        if block.shares_code:
            fit_shared_keys(block.keys, block.values, sample, catalogue if layer == 0 else None)
        else:
            fit_pool(block.keys, sample.key, seed, item_keys, fit_keys)
    return model.to(full.device)


@torch.no_grad()
def catalogue_vectors(full: SequenceModel) -> tuple[Tensor, Tensor] | None:
    """The first layer's key and value for every item, if a pool could hold them all."""
    if full.config.items > MAX_POOL_SIZE:
        return None
    keys, values = full.first_layer(torch.arange(full.config.items))
    return keys.cpu(), values.cpu()


@torch.no_grad()
def fit_pool(
    pool: Pool, vectors: Tensor, seed: int, catalogue: Tensor | None = None, fit: StageFit | None = None
) -> None:
    residual = vectors
    for stage, rows in enumerate(pool.rows):
        rows.copy_((fit or fit_stage)(residual, len(rows), seed, None if stage else catalogue))
        residual = residual - rows[assign(residual, rows)]
    if pool.spec.private:
        set_private(pool, *fit_private(residual, vectors, pool.spec.private))


@torch.no_grad()
def fit_shared_keys(
    keys: Pool, values: Pool, sample: LayerSample, catalogue: tuple[Tensor, Tensor] | None
) -> None:
    """Fits the keys' pool by least squares to the code of `values`, which is already fitted.

    Each sweep moves every row by the mean error of the keys that use it.
    `catalogue` has a first layer's key and value for every item, so that rare items get rows too.
    """
    key, value = sample.key, sample.value
    if catalogue:
        key, value = torch.cat((key, catalogue[0])), torch.cat((value, catalogue[1]))
    indices, _, private = values.parts(value)
    residual = key.clone()
    keys.rows.zero_()
    for _ in range(_SWEEPS if keys.spec.stages > 1 else 1):
        for rows, index in zip(keys.rows, indices.T, strict=True):
            counts = torch.bincount(index, minlength=len(rows)).clamp(min=1)
            change = torch.zeros_like(rows).index_add_(0, index, residual) / counts[:, None]
            rows += change
            residual -= change[index]
    keys.step.copy_(values.step)
    if keys.spec.private:
        amounts = private * keys.step
        ridge = 1e-3 * len(amounts) * keys.step.square().diag()
        keys.basis.copy_(torch.linalg.solve(amounts.T @ amounts + ridge, amounts.T @ residual))


def fit_stage(vectors: Tensor, size: int, seed: int, catalogue: Tensor | None = None) -> Tensor:
    """One stage's rows. A large pool with room for the `catalogue` is the catalogue, and so is exact."""
    if catalogue is not None and size > _SMALL_POOL and size >= len(catalogue):
        return _padded(catalogue, size)
    return _kmeans(vectors, size, seed)


def fit_private(residual: Tensor, vectors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The residual's leading directions, and an int8 step for each."""
    directions = torch.linalg.eigh(residual.T @ residual).eigenvectors.flip(1)[:, :count].T
    reach = (residual @ directions.T).abs().amax(0).clamp(min=0.05 * vectors.square().mean().sqrt() + 1e-6)
    return directions, private_steps(reach)


def private_steps(reach: Tensor) -> Tensor:
    """The powers of two at which int8 holds values of that size."""
    return 2 ** (reach * _PRIVATE_HEADROOM / PRIVATE_LIMIT).log2().ceil()


@torch.no_grad()
def set_private(pool: Pool, directions: Tensor, steps: Tensor) -> None:
    pool.encoder.copy_(directions[: pool.spec.private])
    pool.basis.copy_(directions[: pool.spec.private])
    pool.step.copy_(steps[: pool.spec.private])


def assign(vectors: Tensor, rows: Tensor) -> Tensor:
    """`nearest`, in pieces whose scores stay in the CPU's cache."""
    return torch.cat([nearest(part, rows) for part in vectors.split(max(256, _SCORES // len(rows)))])


def _padded(rows: Tensor, size: int) -> Tensor:
    spare = rows.new_zeros(size - len(rows), rows.shape[1])
    spare[:, 0] = 4 * rows.norm(dim=1).max() + 1  # Out of reach, so that no vector sits on a tie.
    return torch.cat((rows, spare))


def _kmeans(vectors: Tensor, size: int, seed: int) -> Tensor:
    # A large pool has few vectors to a row, so it settles sooner, and it needs finer fingerprints.
    iterations, decimals = (20, 3) if size <= _SMALL_POOL else (6, 4)
    # A first layer's vectors repeat with their items. Starting from distinct ones wastes no row.
    fingerprints = (vectors @ torch.linspace(1, 2, vectors.shape[1])).round(decimals=decimals)
    order = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(seed))
    values, groups = fingerprints[order].unique(return_inverse=True)
    first = torch.full((len(values),), len(order)).scatter_reduce(0, groups, torch.arange(len(order)), "amin")
    distinct = vectors[order[first.sort().values]]
    if len(distinct) <= size:
        return _padded(distinct, size)
    kmeans = load_faiss().Kmeans(
        vectors.shape[1], size, niter=iterations, seed=seed % 2**31, min_points_per_centroid=1
    )
    kmeans.train(vectors.numpy(), init_centroids=distinct[:size].numpy())
    return torch.from_numpy(kmeans.centroids)
