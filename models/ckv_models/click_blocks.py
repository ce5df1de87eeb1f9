"""How each click model's candidates read a history.

A search sees only what the cache keeps. So search keys and hashes are computed from the cached vectors, and
cost no bytes of their own. SIM's hard search needs each event's category too.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckv_models.blocks import Block, HSTUBlock, Projection
from ckv_models.click_outcomes import HALF_LIVES, Past
from ckv_models.config import ModelConfig

_MASKED = -1e9  # Finite, so that a candidate with nothing to read still gives numbers.
_TIE_BREAK = 2.0**-14  # For each event of age: above rounding, and below any difference that matters.
_ETA_BITS = 64
_SDIM_HASHES, _SDIM_BITS = 16, 3


class LayerKV(NamedTuple):
    """One layer of [batch, n] histories, oldest first, as the cache gives them back."""

    key: Tensor
    value: Tensor
    categories: Tensor | None
    known: Tensor  # [batch, candidates or 1]: how many events precede each candidate. It sees no others.
    past: Past | None = None  # For a model that counts non-clicks.

    def weighted(self, vectors: Tensor) -> Tensor:
        """Outcomes enter as the cache is read, so a key, a value and their code depend on items alone."""
        return vectors * self.past.weights[..., None] if self.past else vectors


class CandidateQuery(NamedTuple):
    """What [batch, m] candidates bring to one layer."""

    query: Tensor  # Already scaled.
    probe: Tensor  # What a search compares with each event.
    gate: Tensor


class ClickBlock(Block):
    def project_query(self, hidden: Tensor, categories: Tensor) -> CandidateQuery:
        raise NotImplementedError

    def attend(self, candidate: CandidateQuery, kv: LayerKV) -> Tensor:
        """[batch, m, width], which is zero for a candidate that finds no event."""
        raise NotImplementedError

    def _project(self, normed: Tensor, part: int) -> Tensor:
        rows = slice(part * self.config.width, (part + 1) * self.config.width)
        return F.linear(normed, self.projection.weight[rows], self.projection.bias[rows])

    def _scores(self, candidate: CandidateQuery, kv: LayerKV) -> Tensor:
        """[heads, batch, m, n]"""
        scores = self._by_head(candidate.query) @ self._by_head(kv.key).mT
        return scores.add_(_by_lag(self.lag_bias(), kv))

    def _mix(self, weights: Tensor, kv: LayerKV) -> Tensor:
        return (weights @ self._by_head(kv.weighted(kv.value))).permute(1, 2, 0, 3).flatten(2)

    def _by_head(self, vectors: Tensor) -> Tensor:
        return vectors.unflatten(-1, (self.config.heads, -1)).permute(2, 0, 1, 3)


class RankingHSTUBlock(HSTUBlock, ClickBlock):
    """A candidate passes through the history's own layers, but leaves no key or value for another to see."""

    def project_query(self, hidden: Tensor, categories: Tensor) -> CandidateQuery:
        normed = self.norm(hidden)
        query, gate = (F.silu(self._project(normed, part)) for part in (0, 3))
        return CandidateQuery(query * self.config.head_size**-0.5, categories, gate)

    def attend(self, candidate: CandidateQuery, kv: LayerKV) -> Tensor:
        return self._mix(F.silu(self._scores(candidate, kv)), kv) / self.config.window


class InterestBlock(ClickBlock):
    """The one layer of a model whose output is the user's interest in the candidate."""

    softmax = True
    time_bias = None

    def finish(self, hidden: Tensor, attended: Tensor, gate: Tensor) -> Tensor:
        return self.output(self.dropout(self.second_norm(attended)))


class SearchBlock(InterestBlock):
    """A search picks the `search_k` best events of the window, and softmax attention runs over those."""

    def __init__(self, config: ModelConfig, layer: int, dropout: float) -> None:
        super().__init__(config, layer, dropout)
        assert config.click
        self._k = config.click.search_k
        self.projection = nn.Linear(config.width, 3 * config.width)
        self.log_slopes = nn.Parameter(torch.linspace(-3.5, -5.0, config.heads))

    def project(self, hidden: Tensor) -> Projection:
        normed, nothing = self.norm(hidden), hidden[..., :0]
        return Projection(nothing, self._project(normed, 1), self._project(normed, 2), nothing)

    def lag_bias(self) -> Tensor:
        return -self._lags()[:, None] * self.log_slopes.exp()

    def project_query(self, hidden: Tensor, categories: Tensor) -> CandidateQuery:
        normed = self.norm(hidden)
        query = self._project(normed, 0) * self.config.head_size**-0.5
        return CandidateQuery(query, self._probe(normed, categories), hidden[..., :0])

    def attend(self, candidate: CandidateQuery, kv: LayerKV) -> Tensor:
        scores = self._scores(candidate, kv)
        passed_over = self.passed_over(candidate, kv, scores.detach())
        found = 1 - passed_over.amin(-1, keepdim=True)
        values = self._by_head(kv.weighted(kv.value))
        attended = scores.add_(passed_over, alpha=_MASKED).softmax(-1) @ values
        return (attended * found).permute(1, 2, 0, 3).flatten(2)

    @torch.no_grad()
    def passed_over(self, candidate: CandidateQuery, kv: LayerKV, scores: Tensor) -> Tensor:
        """[heads or 1, batch, m, n]: 0 for the events that the search picks, and 1 for the rest."""
        merits = self._merits(candidate.probe, kv, scores)
        least = _kth_largest(merits, min(self._k, merits.shape[-1])).clamp(min=_MASKED / 2)
        return merits.lt_(least)

    def _probe(self, normed: Tensor, categories: Tensor) -> Tensor:
        return categories

    def _merits(self, probe: Tensor, kv: LayerKV, scores: Tensor) -> Tensor:
        """A new tensor, which is masked wherever an event may not be picked."""
        raise NotImplementedError

    def _newer_first(self, kv: LayerKV, step: float) -> Tensor:
        return _by_lag(-step * self._lags()[:, None].to(kv.key.dtype), kv)


class HardSIMBlock(SearchBlock):
    """The newest events in the candidate's category."""

    def _merits(self, probe: Tensor, kv: LayerKV, scores: Tensor) -> Tensor:
        assert kv.categories is not None
        differ = (probe.to(scores.dtype)[..., None] - kv.categories.to(scores.dtype)[:, None]).ne_(0)
        return torch.add(self._newer_first(kv, 1.0), differ, alpha=_MASKED)


class SoftSIMBlock(SearchBlock):
    """The events whose keys have the largest product with a second projection of the candidate."""

    def __init__(self, config: ModelConfig, layer: int, dropout: float) -> None:
        super().__init__(config, layer, dropout)
        self.search = nn.Linear(config.width, config.width)

    def _probe(self, normed: Tensor, categories: Tensor) -> Tensor:
        return self.search(normed) * self.config.width**-0.5

    def _merits(self, probe: Tensor, kv: LayerKV, scores: Tensor) -> Tensor:
        return probe @ kv.key.mT + self._newer_first(kv, _TIE_BREAK)

    def mean_merit(self, candidate: CandidateQuery, kv: LayerKV) -> Tensor:
        """[batch, m], over the window. A pick has no gradient, so the search learns from a loss on this."""
        sums = _visible(self.config.window, kv) @ kv.weighted(kv.key)
        return (candidate.probe * sums).sum(-1) / kv.known.clamp(1, self.config.window)


class ETABlock(SearchBlock):
    """The events whose keys' hashes are nearest, by Hamming distance, to that of the candidate's own key."""

    planes: Tensor

    def __init__(self, config: ModelConfig, layer: int, dropout: float) -> None:
        super().__init__(config, layer, dropout)
        self.register_buffer("planes", torch.randn(config.width, _ETA_BITS))

    @torch.no_grad()
    def _probe(self, normed: Tensor, categories: Tensor) -> Tensor:
        return (self._project(normed, 1) @ self.planes).sign_()

    def _merits(self, probe: Tensor, kv: LayerKV, scores: Tensor) -> Tensor:
        agreement = probe @ (kv.key @ self.planes).sign_().mT  # The bits, less twice the distance.
        return agreement + self._newer_first(kv, 1 / self.config.window)


class TWINBlock(SearchBlock):
    """Each head searches by its own attention score, in which an event's age is the cross feature."""

    def _merits(self, probe: Tensor, kv: LayerKV, scores: Tensor) -> Tensor:
        return scores.clone()


class SDIMBlock(InterestBlock):
    """Sums the events that share a bucket with the candidate, over several short hashes.

    It has no K or V, only each event's embedding. The cache keeps the two halves of that in their place.
    """

    planes: Tensor

    def __init__(self, config: ModelConfig, layer: int, dropout: float) -> None:
        super().__init__(config, layer, dropout)
        self.register_buffer("planes", torch.randn(config.width, _SDIM_HASHES * _SDIM_BITS))

    def project(self, hidden: Tensor) -> Projection:
        first, second = self.norm(hidden).chunk(2, dim=-1)
        return Projection(hidden[..., :0], first, second, hidden[..., :0])

    def lag_bias(self) -> Tensor:
        return self.planes.new_zeros(self.config.window, self.config.heads)

    def project_query(self, hidden: Tensor, categories: Tensor) -> CandidateQuery:
        return CandidateQuery(hidden[..., :0], self._buckets(self.norm(hidden)), hidden[..., :0])

    def attend(self, candidate: CandidateQuery, kv: LayerKV) -> Tensor:
        events = torch.cat((kv.key, kv.value), dim=-1)
        collisions = (candidate.probe @ self._buckets(events).mT).mul_(_visible(self.config.window, kv))
        return collisions @ kv.weighted(events) / _SDIM_HASHES

    @torch.no_grad()
    def _buckets(self, vectors: Tensor) -> Tensor:
        """One-hot for each hash, so that a product counts collisions."""
        bits = (vectors @ self.planes).gt_(0).unflatten(-1, (_SDIM_HASHES, _SDIM_BITS))
        bucket = bits @ 2 ** torch.arange(_SDIM_BITS, dtype=bits.dtype, device=bits.device)
        one_hot = torch.eye(2**_SDIM_BITS, dtype=bits.dtype, device=bits.device)
        return F.embedding(bucket.long(), one_hot).flatten(-2)


CLICK_BLOCKS: dict[tuple[str, bool], type[ClickBlock]] = {
    ("sim", True): HardSIMBlock,
    ("sim", False): SoftSIMBlock,
    ("eta", False): ETABlock,
    ("sdim", False): SDIMBlock,
    ("twin", False): TWINBlock,
    ("hstu", False): RankingHSTUBlock,
}
"""By the kind of model, and whether its search is hard."""


def _by_lag(table: Tensor, kv: LayerKV, outside: float = _MASKED) -> Tensor:
    """A [window, columns] table, newest last, laid over each candidate's window: [columns, batch, m, n]."""
    events, known = kv.key.shape[1], kv.known
    starts = events + len(table) - known.flatten()
    line = F.pad(table.T, (events, events), value=outside)
    if known.shape[1] == 1:  # As in serving, which must not wait for a GPU to learn the starts.
        return line.unfold(1, events, 1)[:, starts, None]
    first, last = int(starts.min()), int(starts.max())
    line = line[:, first : last + events]
    return line.unfold(1, events, 1).index_select(1, starts - first).unflatten(1, known.shape)


def _visible(window: int, kv: LayerKV) -> Tensor:
    return _by_lag(kv.key.new_ones(window, 1), kv, outside=0.0)[0]


def recency(window: int, kv: LayerKV) -> Tensor:
    """[half-lives, batch, m, n]: each event's weight by its age, and zero outside the window."""
    ages = torch.arange(window - 1, -1, -1, dtype=kv.key.dtype, device=kv.key.device)
    return _by_lag(0.5 ** torch.stack([ages / life for life in HALF_LIVES], dim=1), kv, outside=0.0)


def _kth_largest(values: Tensor, k: int) -> Tensor:
    if not values.is_cpu:
        return values.topk(k).values[..., -1:]
    # NumPy selects with vector instructions, and torch does not.
    return torch.from_numpy(np.partition(values.numpy(), -k)[..., -k, None])
