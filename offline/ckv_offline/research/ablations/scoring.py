"""Each user's figures, from an outcome's saved vectors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ckv_offline.metrics.ranks import gains
from ckv_offline.research.ablations.context import AblationContext, Outcome
from ckv_offline.tasks.next_item.ranking import case_parts, target_ranks

_K = 10
_BISECTIONS = 8


@dataclass(frozen=True)
class Scores:
    ndcg: Tensor  # NDCG@10, for each user.
    divergence: Tensor  # KL from the teacher over all items, in nats, for each user.
    coverage: float  # The share of items that are in somebody's top ten.


def score(context: AblationContext, outcome: Outcome, part: str, discount: float = 0.0) -> Scores:
    """`discount` times an item's log popularity is taken from its score."""
    cases, offsets = context.cases[part], discount * (context.full.popularity + 1).log()
    ranks, divergences, shown = [], [], []
    for rows in case_parts(cases):
        ours, exact = (o.vectors[part][rows] @ o.vectors["items"].T for o in (outcome, context.teacher))
        ours, exact = (ours - offsets).log_softmax(1), exact.log_softmax(1)
        divergences.append((exact.exp() * (exact - ours)).sum(1))
        ranks.append(target_ranks(ours, cases, rows, context.full.rules.include_seen))
        shown.append(ours.topk(min(_K, ours.shape[1])).indices.flatten())
    rank, user = torch.cat(ranks), torch.from_numpy(cases.users).unique(return_inverse=True)[1]
    ndcg, divergence = (
        user.bincount(x.double()) / user.bincount() for x in (gains(rank, _K), torch.cat(divergences))
    )
    return Scores(ndcg, divergence, len(torch.cat(shown).unique()) / len(offsets))


def mean_scores(each: list[Scores]) -> Scores:
    return Scores(
        torch.stack([scores.ndcg for scores in each]).mean(0),
        torch.stack([scores.divergence for scores in each]).mean(0),
        sum(scores.coverage for scores in each) / len(each),
    )


def discount_for(context: AblationContext, outcome: Outcome, coverage: float) -> float:
    """About the least discount, from 0 to 1, that gives `outcome` that coverage on validation."""
    low, high = 0.0, 1.0
    if score(context, outcome, "validation").coverage >= coverage:
        return low
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        enough = score(context, outcome, "validation", middle).coverage >= coverage
        low, high = (low, middle) if enough else (middle, high)
    return high
