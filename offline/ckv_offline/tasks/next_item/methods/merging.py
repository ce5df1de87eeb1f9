"""Pools that start large, and shrink by merging rows whose predictions are close.

After "Spacetime geometry", which measures between latent points by the Fisher-Rao distance of the
distributions that they stand for. Ours is its local form, with one Fisher matrix for a pool and a scale for
each row, and it follows no geodesic.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ckv_models.config import LayerCode
from ckv_models.sequence import SequenceModel
from ckv_offline.compression.pool_start import LayerSample, StageFit, assign, fit_stage, start_collective
from ckv_offline.data.histories import Histories
from ckv_offline.tasks.next_item.batches import Epoch

_BATCH_EVENTS, _SCORED_ITEMS = 2048, 2048
_NEIGHBOURS, _A_ROUND = 4, 0.1


def merged_start(
    full: SequenceModel,
    codes: tuple[LayerCode, ...],
    sampled: tuple[list[LayerSample], list[LayerSample]],
    factor: float,
    seed: int,
    dropout: float = 0.0,
    fisher: bool = True,
) -> SequenceModel:
    """Each stage starts with `factor` times its rows. Without `fisher`, the distance is Euclidean."""
    fits: list[tuple[StageFit, StageFit]] = [
        (
            partial(_stage, factor, each.key if fisher else None),
            partial(_stage, factor, each.value if fisher else None),
        )
        for each in sampled[1]
    ]
    return start_collective(full, codes, sampled[0], seed, dropout, fits)


@torch.enable_grad()
def sample_gradients(
    model: SequenceModel, histories: Histories, events: int, seed: int
) -> tuple[list[LayerSample], list[LayerSample]]:
    """Keys and values, and gradients in them whose second moments are the predictions' Fisher information."""
    popular = np.argsort(-histories.item_counts(), kind="stable")[:_SCORED_ITEMS]
    items, kept = model.output_head.item_vectors[torch.from_numpy(popular)].detach(), []
    generator, computed = torch.Generator(model.device).manual_seed(seed), list[Tensor]()

    def cache(_: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        computed.extend(each + torch.zeros_like(each, requires_grad=True) for each in (key, value))
        return computed[-2], computed[-1]

    for batch in Epoch(
        histories, model.config.window, _BATCH_EVENTS, np.random.default_rng(seed), model.device
    ):
        computed.clear()
        outputs = model(batch.items, batch.times, batch.target_times, cache=cache)[batch.real]
        drawn = items[(outputs.detach() @ items.T).softmax(1).multinomial(2, True, generator=generator)]
        gradients = torch.autograd.grad(outputs, computed, (drawn[:, 0] - drawn[:, 1]) / 2**0.5)
        kept.append([each.detach()[batch.real].cpu() for each in (*computed, *gradients)])
        if (events := events - len(outputs)) <= 0:
            break
    joined = [torch.cat(parts) for parts in zip(*kept, strict=True)]
    pairs = list(map(LayerSample, joined[0::2], joined[1::2]))
    return pairs[: model.config.layers], pairs[model.config.layers :]


def _stage(
    factor: float, gradients: Tensor | None, vectors: Tensor, size: int, seed: int, catalogue: Tensor | None
) -> Tensor:
    rows = fit_stage(vectors, round(factor * size), seed, catalogue).unique(dim=0)
    if len(rows) <= size + 1:  # One of them pads.
        return fit_stage(vectors, size, seed, catalogue)
    scales = torch.ones(len(vectors)) if gradients is None else gradients.square().sum(1) + 1e-30
    # Half an event more, for the rows that the sample missed.
    weights = assign(vectors, rows).bincount(scales / scales.mean(), len(rows)) + 0.5
    return merge_rows(
        rows, weights, torch.eye(rows.shape[1]) if gradients is None else gradients.T @ gradients, size
    )


def merge_rows(rows: Tensor, weights: Tensor, metric: Tensor, size: int) -> Tensor:
    """Ward's merging, under `metric`. Only neighbours merge, because a vector goes to its nearest row."""
    rows, weights = rows.clone(), weights.clone()
    while len(rows) > size:
        count = min(_NEIGHBOURS + 1, len(rows))
        near = torch.cat([torch.cdist(part, rows).topk(count, largest=False)[1] for part in rows.split(512)])
        pairs = torch.stack((torch.arange(len(rows)).repeat_interleave(count), near.flatten()), 1)
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        gaps = rows[pairs[:, 0]] - rows[pairs[:, 1]]
        costs = (gaps @ metric * gaps).sum(1) / weights[pairs].reciprocal().sum(1)
        untouched, alive = [True] * len(rows), torch.ones(len(rows), dtype=torch.bool)
        for a, b in pairs[costs.argsort()[: min(len(rows) - size, int(_A_ROUND * len(rows)) + 1)]].tolist():
            if untouched[a] and untouched[b]:
                weights[a] += weights[b]
                rows[a] += (rows[b] - rows[a]) * weights[b] / weights[a]
                untouched[a] = untouched[b] = alive[b] = False
        rows, weights = rows[alive], weights[alive]
    return rows
