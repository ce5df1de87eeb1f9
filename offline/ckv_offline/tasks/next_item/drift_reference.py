"""Measuring the distribution of users' vectors on the training events, for the server's drift metric.

That metric is the Gaussian case of the information-estimation metric.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.drift import DriftReference
from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Histories
from ckv_offline.data.splits import split_of
from ckv_offline.tasks.next_item.batches import Epoch
from ckv_offline.tasks.next_item.ranking import user_vectors

_USERS, _LONGEST_SPAN, _BATCH_EVENTS = 512, 512, 4096
_DIRECTIONS, _IGNORED_DIRECTIONS = 64, 10
_VARIANCE_FLOOR = 1e-4  # Of the mean square of a coordinate.

_GROUP_USERS, _GROUP_EVENTS = 192, 24
_SHORT_HISTORIES = (1, 3, 8)
_RECENT_SHARES = (1.0, 0.25, 0.05)
_WAITS = (0, 3600, 10**9)  # Seconds from the last event to the request.


def with_drift_reference(bundle: Bundle, histories: Histories) -> Bundle:
    """`histories` is the log that `bundle` was trained on."""
    return replace(bundle, drift=drift_reference(bundle.model.eval(), split_of(bundle, histories).train))


@torch.no_grad()
def drift_reference(model: SequenceModel, train: Histories) -> DriftReference:
    """Whitens the leading principal directions, less those along which healthy traffic varies."""
    rng = np.random.default_rng(0)
    users = rng.permutation(np.flatnonzero(train.lengths > 1))
    mean, covariance = _moments(model, train, users[:_USERS], rng)
    variances, axes = torch.linalg.eigh(covariance)
    kept = max(1, min(_DIRECTIONS, model.config.width // 2, len(users) // 4))
    floor = _VARIANCE_FLOOR * float((covariance.diag() + mean.square()).mean())
    whitening = axes[:, -kept:] / variances[-kept:].clamp(min=floor).sqrt()

    usual = torch.stack(list(_healthy_means(model, train, users, rng))) - mean
    _, _, by_size = torch.linalg.svd(usual @ whitening)
    ignored = min(_IGNORED_DIRECTIONS, kept // 4, len(usual))
    return DriftReference(mean.float(), (whitening @ by_size[ignored:].T).float())


def _moments(
    model: SequenceModel, train: Histories, users: NDArray[np.intp], rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Over every event of a random span of each history. Users weigh the same, as they do in the server."""
    longest, width = min(model.config.window, _LONGEST_SPAN), model.config.width
    starts, ends = _random_spans(train, users, longest + 1, rng)
    spans = replace(train, starts=starts, ends=ends, targets=())
    mean, square = torch.zeros(width, dtype=torch.float64), torch.zeros(width, width, dtype=torch.float64)
    for batch in Epoch(spans, longest, _BATCH_EVENTS, rng, model.device):
        vectors = model(batch.items, batch.times, batch.target_times)[batch.real].double().cpu()
        counts = batch.real.sum(1).cpu()
        weighted = vectors / (len(users) * counts.repeat_interleave(counts))[:, None]
        mean += weighted.sum(0)
        square += weighted.T @ vectors
    return mean, square - mean.outer(mean)


def _healthy_means(
    model: SequenceModel, train: Histories, users: NDArray[np.intp], rng: np.random.Generator
) -> Iterator[Tensor]:
    """The mean vector of each kind of traffic that retraining would do nothing about.

    These are short histories, the users who were active when the log ends, and users who return late.
    """

    def mean(starts: NDArray[np.int64], ends: NDArray[np.int64], wait: int = 0) -> Tensor:
        asked = train.times[ends - 1] + wait * 10**6
        return user_vectors(model, train, starts, ends, asked).double().mean(0).cpu()

    def newest(group: NDArray[np.intp], wait: int = 0) -> Tensor:
        ends = train.ends[group]
        return mean(np.maximum(train.starts[group], ends - _GROUP_EVENTS), ends, wait)

    some = users[:_GROUP_USERS]
    for length in _SHORT_HISTORIES:
        yield mean(train.starts[some], np.minimum(train.starts[some] + length, train.ends[some]))
        yield mean(*_random_spans(train, some, length, rng))
    by_recency = users[np.argsort(-train.times[train.ends[users] - 1], kind="stable")]
    for share in _RECENT_SHARES:
        recent = by_recency[: max(_GROUP_USERS // 3, int(share * len(users)))]
        yield newest(rng.permutation(recent)[:_GROUP_USERS])
    for wait in _WAITS if model.config.uses_time else ():
        yield newest(some, wait)


def _random_spans(
    train: Histories, users: NDArray[np.intp], longest: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    lengths = np.minimum(train.lengths[users], longest)
    starts = train.starts[users] + rng.integers(train.lengths[users] - lengths + 1)
    return starts, starts + lengths
