"""A click model's starting weights.

One bit of label an impression teaches random embeddings very slowly. So they start from a factorisation of
who was shown what, and the layers start by averaging the events that resemble the candidate. The labels are
kept out of that, click rates included: on a sparse log the model would learn to read them back.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import sparse, special
from torch import Tensor

from ckv_models.click_model import ClickModel
from ckv_offline.data.histories import Histories
from ckv_offline.data.impressions import Impressions
from ckv_offline.tasks.click.context import context_rows
from ckv_offline.tasks.click.pieces import Pieces
from ckv_offline.tasks.click.regression import Regression

_SMOOTHING = 10  # An item starts as if it had this many more impressions, at the log's own click rate.
_RANK = 16
_TRAIT_SCALE = 0.5  # Of what a trait may add to an effect, beside what the item itself may.
_NON_CLICKS_PER_CLICK = 3
_TALLIED_IMPRESSIONS, _NEWTON_STEPS = 200_000, 12
_SCALE = 0.05
_LIKENESS = 0.35  # Of queries and keys. It leaves attention broad.


@torch.no_grad()
def start(model: ClickModel, training: Impressions, events: Histories) -> None:
    """`events` are those of the training period. It draws from torch's generator."""
    items, width = model.embedding.weight.shape
    shown = np.bincount(training.items, minlength=items)
    measure_rates(model, training)

    users, met = np.repeat(np.arange(len(events.starts)), events.lengths), events.items[events.positions()]
    exposure = torch.from_numpy(np.log1p(shown)).float()[:, None]
    features = _factors(users, met, items), (exposure - exposure.mean()) / (exposure.std(correction=0) + 1e-6)
    vectors = model.embedding.weight.mul_(0.25)
    for feature, share in zip(features, (1, 0.6), strict=True):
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
    if model.config.non_clicks:
        _fit_tallies(model.eval(), training)


@torch.no_grad()
def measure_rates(model: ClickModel, training: Impressions, inherited: int = 0) -> None:
    """In a warm start, those of the first `inherited` items that the log has lost keep their click rates."""
    shown, rates = _click_rates(training, model.config.items)
    fresh = torch.from_numpy((shown > 0) | (np.arange(len(shown)) >= inherited))
    model.prior[fresh] = torch.from_numpy(rates).logit().float()[fresh]
    if model.config.non_clicks:
        model.tracked.copy_(torch.from_numpy(_tracked(model.prior.numpy(), training, model.config.window)))
    if not (model.config.non_clicks or model.config.context):
        return
    rows = context_rows(model, training)
    fitted = Regression.tuned(training, rows.T, _traits(model, training, rows))
    level = fitted.intercept
    for column, effects in zip(rows.T, fitted.context, strict=True):
        # Centred, so that a request without this column is answered as for an average value.
        level += (mean := effects[column].mean())
        present = np.setdiff1d(column, [0])
        model.context_table[present, 0] = torch.from_numpy(effects[present] - mean).float()
    model.effects[fresh] = torch.from_numpy(level + fitted.items).float()[fresh]
    if model.config.non_clicks:
        model.mean_effect.fill_(level + fitted.items[training.items].mean())
        expected = model.effects.sigmoid() * torch.from_numpy(shown)
        model.tracked_share.fill_(expected[model.tracked].sum() / expected.sum())


def _traits(model: ClickModel, training: Impressions, rows: NDArray) -> sparse.csr_array:
    """What hints at an item's effect before its own clicks do: how often it is shown, in how inviting a
    context, and its category."""
    items, overall = model.config.items, training.clicked.mean()
    inviting = np.zeros(len(training))
    for column in rows.T:
        rates = (np.bincount(column, training.clicked) + _SMOOTHING * overall) / (
            np.bincount(column) + _SMOOTHING
        )
        inviting += special.logit(rates)[column]
    shown, total = (np.bincount(training.items, x, items) for x in (None, inviting - inviting.mean()))
    numbers = np.stack((np.log1p(shown), total / (shown + _SMOOTHING)), axis=1)
    met = numbers[training.items]
    numbers = (numbers - met.mean(0)) / (met.std(0) + 1e-3)
    categories = model.categories.numpy()
    kinds = sparse.csr_array((1.0 * (categories > 0), (np.arange(items), categories)))
    return _TRAIT_SCALE * sparse.hstack((sparse.csr_array(numbers), kinds), format="csr")


def _fit_tallies(model: ClickModel, training: Impressions) -> None:
    """By logistic regression, since how much users differ depends on the log, and the layers may overfit
    before these few weights have settled."""
    parts = []
    for batch in Pieces(training, model, 2048, np.random.default_rng(0), _TALLIED_IMPRESSIONS):
        layers = model.prefill(batch.history, batch.known)
        found = (
            model.tallies(batch.candidates, layers[0]),
            model.logits(batch.candidates, layers, batch.context),
        )
        parts.append([x[batch.real].double() for x in (*found, batch.clicked)])
    tallies, offsets, labels = (torch.cat(part) for part in zip(*parts, strict=True))
    features = F.pad(tallies, (0, 1), value=1)
    weights = features.new_zeros(features.shape[1])
    for _ in range(_NEWTON_STEPS):
        chances = (offsets + features @ weights).sigmoid()
        curvature = (features.T * chances * (1 - chances)) @ features + torch.eye(len(weights))
        step = torch.linalg.solve(curvature, features.T @ (labels - chances) - weights)
        weights += step / step.abs().max().clamp(min=1)
    model.tally_weights[:, 0] = weights[:-1]
    model.head[-1].get_parameter("bias").add_(weights[-1])


def _tracked(prior: NDArray, training: Impressions, window: int) -> NDArray[np.bool_]:
    """Where clicks are rare and histories long, non-clicks would push the clicks out of the window.

    Then only the most telling are kept: those on the items that others click most.
    """
    # A history that is served is about twice as long as the mean one in training.
    fitting = len(training) * window / max(1.0, 2 * training.history_lengths.mean())
    most = max(_NON_CLICKS_PER_CLICK * training.clicked.sum(), fitting - training.clicked.sum())
    order = np.argsort(-prior, kind="stable")
    non_clicks = np.bincount(training.items[~training.clicked], minlength=len(prior))[order]
    tracked = np.empty(len(prior), bool)
    tracked[order] = np.cumsum(non_clicks) - non_clicks <= most
    return tracked


def _click_rates(training: Impressions, items: int) -> tuple[NDArray, NDArray]:
    """How often each item was shown, and its smoothed rate."""
    shown, clicked = (np.bincount(training.items, weights, items) for weights in (None, training.clicked))
    return shown, (clicked + _SMOOTHING * training.clicked.mean()) / (shown + _SMOOTHING)


def _factors(users: NDArray, items: NDArray, count: int) -> Tensor:
    """[count, rank] from a user-item matrix, in which heavy users and popular items are damped."""
    activity = np.bincount(users)[users] * (np.bincount(items)[items] + _SMOOTHING)
    places = torch.from_numpy(np.stack((users, items)).astype(np.int64))
    shape = int(users.max()) + 1, count
    entries = torch.from_numpy(activity**-0.5).float()
    matrix = torch.sparse_coo_tensor(places, entries, shape, check_invariants=False).coalesce()
    _, strengths, directions = torch.svd_lowrank(matrix, min(2 * _RANK, *shape), niter=3)
    return (directions * strengths)[:, :_RANK]
