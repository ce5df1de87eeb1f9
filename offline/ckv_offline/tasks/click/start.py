"""A click model's starting weights.

One bit of label an impression teaches random embeddings very slowly. So they start from a factorisation of
the training period, and the layers start by averaging the events that resemble the candidate.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.click_model import ClickModel
from ckv_offline.data.histories import Histories
from ckv_offline.data.impressions import Impressions

_SMOOTHING = 10  # An item starts as if it had this many more impressions, at the log's own click rate.
_CLICK_RANK, _SURPRISE_RANK = 16, 8
_SCALE = 0.05
_LIKENESS = 0.35  # Of queries and keys. It leaves attention broad.


@torch.no_grad()
def start(model: ClickModel, training: Impressions, clicks: Histories) -> None:
    """`clicks` are those of the training period. It draws from torch's generator."""
    items, width = model.embedding.weight.shape
    shown, rates = _click_rates(training, items)
    model.prior.copy_(torch.from_numpy(rates).logit())

    users, met = np.repeat(np.arange(len(clicks.starts)), clicks.lengths), clicks.items[clicks.positions()]
    surprise = training.clicked - rates[training.items]
    traits = torch.stack((model.prior, torch.from_numpy(np.log1p(shown)).float()), dim=1)
    features = (
        _factors(users, met, np.ones(len(met)), items, _CLICK_RANK, 0.5),
        _factors(training.users, training.items, surprise, items, _SURPRISE_RANK, 0.25),
        (traits - traits.mean(0)) / (traits.std(0, correction=0) + 1e-6),
    )
    vectors = model.embedding.weight.mul_(0.25)
    for feature, share in zip(features, (1, 1, 0.6), strict=True):
        mixed = feature @ torch.randn(feature.shape[1], width)
        vectors += mixed * (share * _SCALE / (mixed.std() + 1e-9))
    vectors -= torch.from_numpy(shown / shown.sum()).float() @ vectors
    model.category_embedding.weight.mul_(0.25)

    for block in model.blocks:
        block.output.weight.copy_(torch.eye(width))
        block.output.bias.zero_()
        if hasattr(block, "projection"):
            for part, weight in enumerate(block.projection.weight.split(width)):
                weight.copy_(torch.eye(width) * (_LIKENESS if part < 2 else 1))


def update_prior(model: ClickModel, training: Impressions, inherited: int) -> None:
    """For a warm start. Those of the first `inherited` items that the log has lost keep their click rates."""
    shown, rates = _click_rates(training, model.config.items)
    fresh = torch.from_numpy((shown > 0) | (np.arange(len(shown)) >= inherited))
    model.prior[fresh] = torch.from_numpy(rates).logit().float()[fresh]


def _click_rates(training: Impressions, items: int) -> tuple[NDArray, NDArray]:
    """How often each item was shown, and its smoothed rate."""
    shown, clicked = (np.bincount(training.items, weights, items) for weights in (None, training.clicked))
    return shown, (clicked + _SMOOTHING * training.clicked.mean()) / (shown + _SMOOTHING)


def _factors(
    users: NDArray, items: NDArray, values: NDArray, count: int, rank: int, damping: float
) -> Tensor:
    """[count, rank] from a user-item matrix, in which heavy users and popular items are damped."""
    activity = np.bincount(users)[users] * (np.bincount(items)[items] + _SMOOTHING)
    places = torch.from_numpy(np.stack((users, items)).astype(np.int64))
    shape = int(users.max()) + 1, count
    entries = torch.from_numpy(values / activity**damping).float()
    matrix = torch.sparse_coo_tensor(places, entries, shape, check_invariants=False).coalesce()
    _, strengths, directions = torch.svd_lowrank(matrix, min(2 * rank, *shape), niter=3)
    return (directions * strengths)[:, :rank]
