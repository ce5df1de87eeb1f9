"""Attention over whole histories, in which each event sees only the last `window` events."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_models.blocks import Block
from ckv_models.clock import gap_buckets


def attend_banded(
    block: Block,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_times: Tensor,
    key_times: Tensor,
    valid: Tensor | None,
) -> Tensor:
    """`query` is [batch, m, width] and belongs to the last m of the n positions of `key` and `value`.

    Queries go in tiles, so that time and memory grow with n × window and not with n².
    """
    config = block.config
    query, key, value = (x.unflatten(-1, (config.heads, -1)).transpose(1, 2) for x in (query, key, value))
    skipped = key.shape[2] - query.shape[2]
    lag_bias = block.lag_bias()
    tile = min(max(config.window // 2, 64), 256)
    outputs = []
    for first in range(0, query.shape[2], tile):
        rows = slice(first, min(first + tile, query.shape[2]))
        columns = slice(max(0, skipped + first - config.window + 1), skipped + rows.stop)
        bias = _band(lag_bias, rows.stop - rows.start, columns.stop - columns.start)
        if block.time_bias is not None:
            gaps = gap_buckets(query_times[:, rows, None], key_times[:, None, columns], config.time_buckets)
            bias = bias + block.time_bias.gather(0, gaps.flatten()).view(gaps.shape)[:, None]
        if valid is not None:
            bias = bias + _masked(bias.dtype) * (~valid[:, None, None, columns]).to(bias.dtype)
        outputs.append(_attend(block, query[:, :, rows], key[:, :, columns], value[:, :, columns], bias))
    return torch.cat(outputs, dim=2).transpose(1, 2).flatten(2)


def _masked(dtype: torch.dtype) -> float:
    """Finite even when two masks add up, so that a padding row gives numbers and SiLU gives zero."""
    return max(-1e9, torch.finfo(dtype).min / 4)


def _band(lag_bias: Tensor, rows: int, columns: int) -> Tensor:
    """[1, heads, rows, columns]: the lag bias slid along the diagonal, masked outside the window."""
    line = F.pad(lag_bias.T, (rows - 1, rows - 1), value=_masked(lag_bias.dtype))
    return line[:, -(rows + columns - 1) :].unfold(1, columns, 1).flip(1).contiguous()[None]


def _attend(block: Block, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    if block.softmax and not bias.requires_grad:  # The fused kernel gives no gradient for the slopes.
        return F.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=1.0)
    scores = (query @ key.mT).add_(bias)
    return scores.softmax(-1) @ value if block.softmax else F.silu(scores) @ value / block.config.window
