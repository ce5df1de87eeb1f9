"""Whether a few events with large hidden states draw far more than their share of attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_models.clock import gap_buckets
from ckv_offline.metrics.intervals import Estimate, bootstrap
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Check, Finding, listed, spread
from ckv_offline.research.studies.sampling.ladder import TINY

QUESTION = "Do a few sink events draw the attention?"

_QUANTILE = 0.99
_QUERIES = 4000
_LIFT = 3
_LEAST_SINKS = 20
_FLAT = 0.01  # Vectors that vary less have nothing to lose.
_MOST_ERROR = 0.5  # Of the variance of K or V.


def run(context: StudyContext) -> Finding:
    trace, figures, control = context.held, {}, {}
    generator = torch.Generator().manual_seed(context.seed)
    queries = torch.randperm(len(trace.item), generator=generator)[:_QUERIES]
    for layer in range(context.config.layers):
        norms = trace[layer, "norm"]
        sinks = norms >= norms.quantile(_QUANTILE)
        if not _LEAST_SINKS <= sinks.sum() <= len(sinks) / 2:
            continue
        marks = torch.stack((sinks, sinks[torch.randperm(len(sinks), generator=generator)])).float()
        drawn, due = torch.cat([_shares(context, layer, part, marks) for part in queries.split(64)], dim=2)
        found, null = (lift(drawn[i], due[i], trace.user[queries]) for i in range(2))
        errors = torch.maximum(*(_coding_errors(context, layer, side) for side in ("key", "value")))
        figures[f"layer {layer + 1}"] = {
            "lift": found.value,
            "null": null.value,
            "sink_error": float(errors[sinks].mean()),
            "other_error": float(errors[~sinks].mean()),
        }
        control[f"layer {layer + 1}"] = {"lift": found, "random_events": null}
    if not figures:
        return Finding.inconclusive("Too few events stand out by their norm.", "Study a larger sample.")
    heavy = [name for name, found in control.items() if found["lift"].low > _LIFT]
    lost = [n for n in heavy if figures[n]["sink_error"] > max(_MOST_ERROR, 2 * figures[n]["other_error"])]
    fine = f"The sinks of {listed(heavy)} are coded well enough." if heavy else "No event is a sink."
    return Finding(
        (
            "The 1% of events with the largest hidden states draw "
            f"{spread((found['lift'] for found in figures.values()), '.1f')} times their share of attention, "
            f"and random events {spread((found['null'] for found in figures.values()), '.1f')} times.",
            f"A lift over {_LIFT} marks sinks, whose coding error would reach every prediction.",
        ),
        figures,
        control,
        Bars.of("attention share over event share", figures, {"lift": "largest 1%", "null": "random 1%"}),
        Check(
            not lost,
            f"The sinks of {listed(lost)} are badly coded: raise that pool_size in plan.json."
            if lost
            else fine,
        ),
    )


def _coding_errors(context: StudyContext, layer: int, side: str) -> Tensor:
    return context.compressed_held[layer, f"{side}_error"] / (context.held[layer, side].var(0).sum() + _FLAT)


def lift(drawn: Tensor, due: Tensor, user: Tensor) -> Estimate:
    """For each query, the marked events' share of its attention and their share of its window."""
    user = user.unique(return_inverse=True)[1]
    return bootstrap(user.bincount(drawn), user.bincount(due) + TINY, statistic=torch.div)


def attention_shares(scores: Tensor, softmax: bool) -> Tensor:
    """HSTU's weights have signs and no fixed sum, so their sizes are normalised."""
    return scores.softmax(-1) if softmax else F.normalize(F.silu(scores).abs(), p=1, dim=-1)


def _shares(context: StudyContext, layer: int, queries: Tensor, marks: Tensor) -> Tensor:
    """[2, marks, queries]: of the attention, averaged over heads, and of the events."""
    trace, block, config = context.held, context.full.blocks[layer], context.config
    window = min(config.of_layer(layer).window, context.span)
    rows = queries[:, None] + torch.arange(1 - window, 1)
    seen = (rows >= 0) & (trace.user[rows.clamp_(min=0)] == trace.user[queries, None])
    query, key = (
        x.unflatten(-1, (config.heads, -1))
        for x in (trace[layer, "query"][queries], trace[layer, "key"][rows])
    )
    scores = torch.einsum("qhd,qwhd->qhw", query, key) + block.lag_bias()[-window:].T
    if block.time_bias is not None:
        asked = trace.next_time if layer == config.layers - 1 else trace.time
        scores += block.time_bias[gap_buckets(asked[queries, None], trace.time[rows], config.time_buckets)][
            :, None
        ]
    weights = attention_shares(scores.masked_fill(~seen[:, None], -1e9), block.softmax).mean(1)
    return torch.stack(
        [(marks[:, rows] * share).sum(2) for share in (weights, seen / seen.sum(1, keepdim=True))]
    )
