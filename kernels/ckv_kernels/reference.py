"""The kernels in plain torch: slow, readable, and what the other backends are tested against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_kernels.layout import Codebook, CodeSpec, Scoring, Spans


def expand(codes: Tensor, slots: Tensor, book: Codebook) -> Tensor:
    spec = book.spec
    indices, private = spec.unpack(codes[slots])
    pooled = book.rows[indices + _stage_offsets(spec, codes.device)].sum(-2)
    # concat(private, pooled) · [basis; I], without multiplying by the identity.
    return pooled + private.to(pooled.dtype) @ book.rows[spec.stages * spec.pool_size :]


def weigh_entries(
    table: Tensor,
    key_codes: Tensor,
    value_codes: Tensor,
    key_spec: CodeSpec,
    value_spec: CodeSpec,
    spans: Spans,
    scoring: Scoring,
) -> Tensor:
    slots, valid = spans.slots(scoring.window)
    entries, amounts = _terms(key_codes[slots] * valid[..., None], key_spec, table)
    scores = (table.gather(2, entries) * amounts).unflatten(2, (scoring.window, -1)).sum(-1)
    weights = _weights(scores, valid, scoring)

    entries, amounts = _terms(value_codes[slots] * valid[..., None], value_spec, table)
    weights = weights.repeat_interleave(value_spec.stages + value_spec.private, dim=2) * amounts
    return table.new_zeros(*table.shape[:2], value_spec.entries).scatter_add_(2, entries, weights)


def attend_vectors(query: Tensor, keys: Tensor, values: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    slots, valid = spans.slots(scoring.window)
    keys, values = (torch.where(valid[..., None], x[slots], 0).to(query.dtype) for x in (keys, values))
    return attend_gathered(query, keys, values, valid, scoring)


def attend_gathered(query: Tensor, keys: Tensor, values: Tensor, valid: Tensor, scoring: Scoring) -> Tensor:
    """Attention of [queries, heads, head_size] on [queries, window, width] keys and values."""
    keys, values = (x.unflatten(2, query.shape[1:]) for x in (keys, values))
    weights = _weights(torch.einsum("qhd,qthd->hqt", query, keys), valid, scoring)
    return torch.einsum("hqt,qthd->qhd", weights, values)


def _stage_offsets(spec: CodeSpec, device: torch.device) -> Tensor:
    return torch.arange(spec.stages, device=device) * spec.pool_size


def _terms(codes: Tensor, spec: CodeSpec, table: Tensor) -> tuple[Tensor, Tensor]:
    """Each code as a weighted sum of codebook rows: which rows, and how much of each."""
    indices, private = spec.unpack(codes)
    basis = torch.arange(spec.entries - spec.private, spec.entries, device=codes.device)
    entries = torch.cat((indices + _stage_offsets(spec, codes.device), basis.expand_as(private)), dim=-1)
    amounts = torch.cat((torch.ones_like(indices), private), dim=-1)
    return entries.flatten(1).expand(len(table), -1, -1), amounts.flatten(1).to(table.dtype)


def _weights(scores: Tensor, valid: Tensor, scoring: Scoring) -> Tensor:
    """[heads, queries, window] scores as weights, which are zero where there is no event."""
    scores = scores + scoring.lag_bias.T[:, None]
    if scoring.event_bias is not None:
        scores = scores + scoring.event_bias
    if scoring.softmax:
        return torch.where(valid, scores.masked_fill(~valid, -torch.inf).softmax(-1), 0)
    return torch.where(valid, F.silu(scores) / scoring.window, 0)
