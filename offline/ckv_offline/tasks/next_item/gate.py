"""The check that a compressed model still ranks nearly as well as the full one."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_offline.data.histories import Histories
from ckv_offline.data.splits import split_of
from ckv_offline.tasks.next_item.ranking import model_ranks

_DEVIATIONS = 2.0


@dataclass(frozen=True)
class Gate:
    status: Literal["passed", "uncertain", "failed"]
    ndcg: float
    full_ndcg: float
    min_quality: float

    @property
    def message(self) -> str:
        measured = f"validation NDCG@10 is {self.ndcg:.4f}, against {self.full_ndcg:.4f} with the full cache"
        required = f"the required {100 * self.min_quality:g}%"
        if self.status == "passed":
            return f"{measured}: at least {required}"
        short = f"{measured}: {self.ndcg / self.full_ndcg:.1%}, below {required}"
        return (
            short
            if self.status == "failed"
            else f"{short}, but too few users differ to tell that from chance"
        )


def check_quality(
    full: Bundle, compressed: Bundle, histories: Histories, device: torch.device, share: float
) -> Gate:
    """`compressed` is what `compress` made of `full` and `histories`."""
    record = compressed.training["collective"]
    ours, theirs = record["validation"]["ndcg@10"], record["full_validation"]["ndcg@10"]
    if ours >= share * theirs:
        return Gate("passed", ours, theirs, share)
    cases = split_of(full, histories).validation
    ranks, full_ranks = (
        model_ranks(b.model.to(device), cases, full.rules.include_seen) for b in (compressed, full)
    )
    return Gate("failed" if clearly_below(ranks, full_ranks, share) else "uncertain", ours, theirs, share)


def clearly_below(ranks: Tensor, full_ranks: Tensor, share: float) -> bool:
    """A paired test on each user's NDCG@10. A model exactly at `share` fails it about one time in forty.

    The spread is measured about zero and not about the mean, so four users or fewer can never fail it.
    """
    ours, theirs = ((r < 10) / torch.log2(r.double() + 2) for r in (ranks, full_ranks))
    margins = ours - share * theirs
    return bool(margins.sum() < -_DEVIATIONS * margins.norm())
