"""A head for logs in which users come back to items: it scores their own past, and what is popular now."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ckv_models.config import ModelConfig
from ckv_models.errors import InputError
from ckv_models.heads.base import OutputHead, Trails
from ckv_models.trail import GAP_BITS, GAP_SECONDS, MAX_ITEMS
from ckv_models.transfers import joined_for, upload

TREND_DAYS = (2.0, 10.0, 45.0, np.inf)
"""The half-lives of an item's popularity."""

_FALLBACK_TREND = 1
_TREND_FLOOR = 0.05
_HIDDEN = 48
_GATHERED_AT_ONCE = 1 << 25  # Bounds the scratch memory of a batch on a GPU.


class Own(NamedTuple):
    """The distinct items of some users' trails, user by user. Some may be newer than the model."""

    sizes: list[int]
    numbers: NDArray[np.int64]  # The items, on the host.
    items: Tensor
    users: Tensor
    features: Tensor


class HistoryHead(OutputHead):
    """Every item has a base score: its product with the user's vector, plus a bias for its recent popularity.

    A small network gives each of the user's own items the odds that it comes next rather than a new one, and
    those odds are added to the base score's. So no score falls below its base, and the best k items are among
    the user's own and the best k by base score.

    An own item that is newer than the model has no popularity, and the mean base score of the user's others.
    """

    trends: Tensor  # [items, half-lives]: events when training ended, as multiples of the mean item's.
    shift: Tensor  # With `scale`, it standardises the network's inputs.
    scale: Tensor
    floors: Tensor

    def __init__(self, config: ModelConfig, embedding: nn.Embedding) -> None:
        from ckv_kernels.cpu.own_items import FEATURES, TYPE_FLOORS

        super().__init__(config, embedding)
        if not config.history or config.output_items > (most := MAX_ITEMS // config.type_count // 2):
            raise InputError(f"the history head needs a history, and at most {most:,} items")
        self._visits, self._types, self._encoded = bool(config.visits), config.type_count, config.items
        of_types = TYPE_FLOORS * self._types if config.types else ()
        floors = [*FEATURES.values(), *of_types, *[_TREND_FLOOR] * len(TREND_DAYS)]
        self.register_buffer("floors", torch.tensor(floors), persistent=False)
        self.register_buffer("trends", torch.ones(config.output_items, len(TREND_DAYS)))
        self.register_buffer("shift", torch.zeros(len(floors)))
        self.register_buffer("scale", torch.full((len(floors),), 0.3))
        self.network = nn.Sequential(nn.Linear(len(floors), _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, 1))
        self.temperature = nn.Parameter(torch.ones(()))
        self.trend_weights = nn.Parameter(torch.zeros(len(TREND_DAYS)))
        # Of the network's odds, the base score's share among the own items, their log number, and 1.
        self.blend = nn.Parameter(torch.tensor([1.0, 0.2, 0.0, 0.0]))

    def search_vectors(self) -> Tensor:
        return torch.column_stack((self.item_vectors, self._bias(self.trends)))

    def search_queries(self, users: Tensor) -> Tensor:
        return torch.column_stack((users * self.temperature, users.new_ones(len(users))))

    def fallback(self, popularity: Tensor) -> Tensor:
        return self.trends[:, _FALLBACK_TREND].float().cpu() * popularity.mean()

    def scores(self, users: Tensor, trails: Trails = ()) -> Tensor:
        scores = torch.addmm(self._bias(self.trends), users * self.temperature, self.item_vectors.T)
        own = self.own(trails)
        places, missing = self._places(own)
        raised = self._raised(own, scores[own.users, places], places, missing)
        if missing is not None:
            scores = F.pad(scores, (0, int(own.numbers.max()) + 1 - len(self.trends)), value=-torch.inf)
        return scores.index_put_((own.users, own.items), raised)

    def own_scores(self, users: Tensor, own: Own) -> Tensor:
        """What `scores` gives the users' own items, without scoring the rest or waiting for a GPU."""
        (places, missing), vectors, users = self._places(own), self.item_vectors, users * self.temperature
        if users.is_cpu:  # A product for each user reads a third as much memory.
            pairs = zip(places.split(own.sizes), users, strict=True)
            products = [vectors.index_select(0, items) @ user for items, user in pairs]
        else:
            step = _GATHERED_AT_ONCE // vectors.shape[1]
            pairs = zip(places.split(step), own.users.split(step), strict=True)
            products = [vectors[items].mul_(users[rows]).sum(1) for items, rows in pairs]
        return self._raised(own, torch.cat(products) + self._bias(self.trends[places]), places, missing)

    def _places(self, own: Own) -> tuple[Tensor, Tensor | None]:
        """Each item's row, and which have none."""
        if own.numbers.max(initial=0) < len(self.trends):
            return own.items, None
        missing = own.items >= len(self.trends)
        return own.items.masked_fill(missing, 0), missing

    def _raised(self, own: Own, base: Tensor, places: Tensor, missing: Tensor | None) -> Tensor:
        users, trends = own.users, self.trends[places]
        if missing is not None:
            trends.masked_fill_(missing[:, None], 0)
            sums, counts = (
                base.new_zeros(len(own.sizes)).index_add_(0, users, each)
                for each in (base * ~missing, (~missing).to(base))
            )
            base = torch.where(missing, (sums / counts.clamp(min=1))[users], base)
        return self.raised(base, self.odds(own.features, trends), users, len(own.sizes))

    def own(self, trails: Trails, unknown: Sequence[NDArray[np.int32]] = ()) -> Own:
        """`unknown` has, for each user, today's numbers for their items that the encoder lacks."""
        from ckv_kernels.cpu.own_items import own_items, own_types

        found = []
        for user, trail in enumerate(trails):
            items = (trail >> GAP_BITS).astype(np.int64)
            if self._types > 1:
                items, types = np.divmod(items, self._types)
            gaps = (trail % 2**GAP_BITS).astype(np.int64)
            distinct, described = own_items(items, gaps, GAP_SECONDS, self._visits)
            if self._types > 1:
                described = np.hstack((described, own_types(items, types, self._types)))
            if unknown and len(unknown[user]):
                later = distinct >= self._encoded
                distinct[later] = unknown[user][distinct[later] - self._encoded]
            found.append((distinct, described.view(np.int32).ravel()))
        sizes, numbers = [len(each) for each, _ in found], np.concatenate([each for each, _ in found])
        pairs = np.concatenate((numbers, np.repeat(np.arange(len(sizes)), sizes)), dtype=np.int32)
        device = self.trends.device
        sent = upload(joined_for(device, [pairs, *(bits for _, bits in found)]), device)
        places, users = sent[: len(pairs)].long().view(2, len(numbers))
        features = sent[len(pairs) :].view(torch.float32).view(-1, len(self.floors) - len(TREND_DAYS))
        return Own(sizes, numbers, places, users, features.to(self.trends.dtype))

    def inputs(self, features: Tensor, trends: Tensor) -> Tensor:
        return torch.cat((features, trends), dim=1).add_(self.floors).log_()

    def odds(self, features: Tensor, trends: Tensor) -> Tensor:
        """Their logarithm."""
        return self.network(self.inputs(features, trends).sub_(self.shift).mul_(self.scale))[:, 0]

    def trend_bias(self, trends: Tensor) -> Tensor:
        return (trends + _TREND_FLOOR).log() @ self.trend_weights

    def raised(self, base: Tensor, odds: Tensor, users: Tensor, user_count: int | None = None) -> Tensor:
        """The final scores of all the own items of users 0, 1 and so on."""
        totals = segment_logsumexp(base, users, user_count)
        sizes = users.new_zeros(len(totals)).index_add_(0, users, torch.ones_like(users))
        total, count = totals[users], sizes.to(base.dtype).log()[users]
        blend = self.blend
        return torch.logaddexp(
            base, total + blend[0] * odds + blend[1] * (base - total) + blend[2] * count + blend[3]
        )

    def _bias(self, trends: Tensor) -> Tensor:
        """Summed in float64 and rounded as the item vectors are, so that every search finds the same."""
        exact = (trends.double() + _TREND_FLOOR).log() @ self.trend_weights.double()
        return exact.half().to(trends.dtype)


def segment_logsumexp(values: Tensor, segments: Tensor, count: int | None = None) -> Tensor:
    """`segments` rise from 0 without a gap. Given their `count`, it does not wait for a GPU."""
    empty = values.new_zeros(count or int(segments[-1]) + 1)
    peak = empty.scatter_reduce(0, segments, values.detach(), "amax", include_self=False)
    return empty.index_add(0, segments, (values - peak[segments]).exp()).log() + peak
