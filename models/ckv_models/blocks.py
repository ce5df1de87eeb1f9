"""The SASRec and HSTU layers, each split around its attention so that any cache can sit between."""

from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckv_models.config import ModelConfig
from ckv_models.dropout import Dropout
from ckv_models.linear_pool import LinearPool
from ckv_models.pool import HalfPrecision, Pool
from ckv_models.shared_code import shared_round_trip

_EXACT_LAGS = 16
_LAG_BUCKETS_PER_DOUBLING = 4


class Projection(NamedTuple):
    query: Tensor  # Already scaled.
    key: Tensor
    value: Tensor
    gate: Tensor  # HSTU's U. SASRec's has no columns.


class Block(nn.Module):
    softmax: ClassVar[bool]
    keys: Pool | HalfPrecision
    values: Pool | HalfPrecision
    projection: nn.Linear
    time_bias: Tensor | None

    def __init__(self, config: ModelConfig, layer: int, dropout: float) -> None:
        super().__init__()
        self.config = config
        self.dropout = Dropout(dropout)
        self.norm = nn.LayerNorm(config.width)
        self.second_norm = nn.LayerNorm(config.width)
        self.output = nn.Linear(config.width, config.width)
        code = config.codes[layer] if config.codes else None
        pool = LinearPool if code and code.router == "linear" else Pool
        self.keys = pool(code.keys, config.kv_width) if code else HalfPrecision()
        self.values = pool(code.values, config.kv_width) if code else HalfPrecision()
        self.shares_code = bool(code and code.shared)

    def as_cached(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.shares_code and isinstance(self.keys, Pool) and isinstance(self.values, Pool):
            return shared_round_trip(self.keys, self.values, value)
        return self.keys(key), self.values(value)

    def project(self, hidden: Tensor) -> Projection:
        raise NotImplementedError

    def finish(self, hidden: Tensor, attended: Tensor, gate: Tensor) -> Tensor:
        raise NotImplementedError

    def lag_bias(self) -> Tensor:
        """[window, heads], with the newest event last."""
        raise NotImplementedError

    def _lags(self) -> Tensor:
        return torch.arange(self.config.window - 1, -1, -1, device=self.norm.weight.device)


class SASRecBlock(Block):
    """Pre-norm softmax attention with learned recency slopes (ALiBi), then a feed-forward layer."""

    softmax = True

    def __init__(self, config: ModelConfig, layer: int, dropout: float) -> None:
        super().__init__(config, layer, dropout)
        self.projection = nn.Linear(config.width, 3 * config.width)
        self.up = nn.Linear(config.width, config.width)
        self.down = nn.Linear(config.width, config.width)
        self.log_slopes = nn.Parameter(torch.linspace(-1.5, -4.0, config.heads))
        self.time_bias = None

    def project(self, hidden: Tensor) -> Projection:
        query, key, value = self.projection(self.norm(hidden)).chunk(3, dim=-1)
        return Projection(query * self.config.head_size**-0.5, key, value, hidden[..., :0])

    def finish(self, hidden: Tensor, attended: Tensor, gate: Tensor) -> Tensor:
        hidden = hidden + self.dropout(self.output(attended))
        return hidden + self.dropout(self.down(F.relu(self.up(self.second_norm(hidden)))))

    def lag_bias(self) -> Tensor:
        return -self._lags()[:, None] * self.log_slopes.exp()


class HSTUBlock(Block):
    """SiLU attention with position and time biases, gated, with no feed-forward layer."""

    softmax = False

    def __init__(self, config: ModelConfig, layer: int, dropout: float) -> None:
        super().__init__(config, layer, dropout)
        self.projection = nn.Linear(config.width, 4 * config.width)
        buckets = int(_lag_buckets(self._lags()).max()) + 1
        self.position_bias = nn.Parameter(torch.linspace(1.5, -0.5, buckets)[:, None].repeat(1, config.heads))
        self.time_bias = nn.Parameter(torch.zeros(config.time_buckets)) if config.uses_time else None

    def project(self, hidden: Tensor) -> Projection:
        query, key, value, gate = F.silu(self.projection(self.norm(hidden))).chunk(4, dim=-1)
        return Projection(query * self.config.head_size**-0.5, key, value, gate)

    def finish(self, hidden: Tensor, attended: Tensor, gate: Tensor) -> Tensor:
        return hidden + self.output(self.dropout(gate * self.second_norm(attended)))

    def lag_bias(self) -> Tensor:
        return self.position_bias[_lag_buckets(self._lags())]


def _lag_buckets(lags: Tensor) -> Tensor:
    """Recent lags have a bucket each; older ones share buckets that widen geometrically."""
    doublings = torch.log2(lags.double().clamp(min=_EXACT_LAGS) / _EXACT_LAGS)
    return lags.clamp(max=_EXACT_LAGS) + (doublings * _LAG_BUCKETS_PER_DOUBLING + 1e-9).long()


BLOCKS: dict[str, type[Block]] = {"sasrec": SASRecBlock, "hstu": HSTUBlock}
