"""Choosing the users to distil on: those whose gradients are informative and do not conflict. After SPICE."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Histories
from ckv_offline.data.lengths import group_by_length
from ckv_offline.tasks.next_item.batches import Pieces, TrainingBatch
from ckv_offline.tasks.next_item.objectives import Distillation
from ckv_offline.training.methods import Methods
from ckv_offline.training.processes import from_leader

_SKETCH = 128
_CONFLICT = 0.1
_BLOCK_USERS = 2000  # Greedy choice is quadratic, so it works on this many at a time.
_BATCH_EVENTS = 2048


def chosen_users(
    model: SequenceModel, objective: Distillation, train: Histories, methods: Methods, seed: int
) -> Histories:
    """`train`, with the histories of all but `user_share` of the users emptied."""
    if methods.user_share == 1:
        return train
    users = np.random.default_rng(seed).permutation(np.flatnonzero(train.lengths >= 2))
    ends = train.starts.copy()
    for block in np.array_split(users, math.ceil(len(users) / _BLOCK_USERS)):
        count = max(1, round(methods.user_share * len(block)))
        if methods.user_choice == "spice":
            gradients = pool_gradients(model, objective, train, block, seed).double()
            block = block[select(gradients / (gradients.square().sum(1).mean().sqrt() + 1e-30), count)]
        ends[block[:count]] = train.ends[block[:count]]
    return replace(train, ends=from_leader(ends))


def select(gradients: Tensor, count: int, conflict: float = _CONFLICT) -> list[int]:
    """Greedily raises ln det(I + Σ ggᵀ), less a penalty for pointing against the mean of those chosen."""
    solved, total = gradients.clone(), torch.zeros_like(gradients[0])  # Each row times the inverse matrix.
    directions = F.normalize(gradients, dim=1)
    chosen: list[int] = []
    for _ in range(count):
        leverage = (solved * gradients).sum(1)
        scores = leverage.log1p() - conflict * (-directions @ F.normalize(total, dim=0)).clamp(min=0)
        scores[chosen] = -torch.inf
        chosen.append(best := int(scores.argmax()))
        solved -= torch.outer(solved @ gradients[best], solved[best] / (1 + leverage[best]))
        total += gradients[best]
    return chosen


def pool_gradients(
    model: SequenceModel, objective: Distillation, train: Histories, users: NDArray[np.int64], seed: int
) -> Tensor:
    """[users, 128]: a random projection of the pool rows' gradient, for each user's newest window.

    A row's gradient is the sum over the events that use it. So one backward pass to the cached vectors
    serves a whole batch of users, and no user's full gradient is ever held.
    """
    device, width = model.device, model.config.width
    torch.manual_seed(seed)
    pools = [module for module in model.modules() if isinstance(module, Pool)]
    signs = {pool: torch.randn_like(pool.rows).sign() for pool in pools}
    projection = torch.randn(width, _SKETCH, device=device) / _SKETCH**0.5
    lengths = np.minimum(train.lengths[users] - 1, model.config.window)
    sketches, pieces = torch.zeros(len(users), _SKETCH), Pieces(train, device)
    for group in group_by_length(lengths, _BATCH_EVENTS):
        batch = pieces.at(train.ends[users[group]] - 1 - lengths[group], lengths[group])
        sketches[group] = (_signed_gradients(model, objective, batch, signs) @ projection).cpu()
    return sketches


def _signed_gradients(
    model: SequenceModel, objective: Distillation, batch: TrainingBatch, signs: dict[Pool, Tensor]
) -> Tensor:
    leaves: list[Tensor] = []
    patterns: list[Tensor] = []

    @torch.no_grad()
    def stored(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        block = model.blocks[layer]
        routed = (block.values, value) if block.shares_code else (block.keys, key), (block.values, value)
        for pool, (router, exact) in zip((block.keys, block.values), routed, strict=True):
            assert isinstance(pool, Pool) and isinstance(router, Pool)
            indices, pooled, private = router.parts(exact)
            stages = torch.arange(pool.spec.stages, device=indices.device)
            patterns.append(signs[pool][stages, indices].sum(1).view(exact.shape) * batch.real[..., None])
            if pool is not router:
                pooled = pool.rows[stages, indices].sum(1)
            leaves.append((pooled + (private * pool.step) @ pool.basis).view(exact.shape).requires_grad_())
        return leaves[-2], leaves[-1]

    gradients = torch.autograd.grad(objective(model, batch, stored), leaves)
    total = torch.stack([(g * p).sum(1) for g, p in zip(gradients, patterns, strict=True)]).sum(0)
    return total * len(batch.targets) / batch.real.sum(1, keepdim=True)
