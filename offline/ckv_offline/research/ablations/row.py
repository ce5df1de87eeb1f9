"""One line of the table: a method beside its control."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ckv_offline.metrics.seeds import MARGIN
from ckv_offline.research.ablations.context import AblationContext, Outcome
from ckv_offline.research.ablations.scoring import mean_scores, score
from ckv_offline.research.ablations.verdict import Contrast, verdict


@dataclass(frozen=True)
class Row:
    method: str
    control: str
    code: str
    aim_name: str
    aim: Contrast
    quality_name: str
    quality: Contrast
    divergence: Contrast | None
    verdict: str
    test: Contrast | None  # Of `quality`.
    facts: dict[str, Any] = field(default_factory=dict)


def contrasts(
    context: AblationContext,
    ours: Outcome,
    controls: Sequence[Outcome],
    part: str = "validation",
    discount: float = 0.0,
) -> tuple[Contrast, Contrast]:
    """Of NDCG@10 and of KL. Several controls are averaged, user by user."""
    mine, theirs = (
        score(context, ours, part),
        mean_scores([score(context, c, part, discount) for c in controls]),
    )
    return (
        Contrast.paired(mine.ndcg, theirs.ndcg, lower_is_better=False),
        Contrast.paired(mine.divergence, theirs.divergence, lower_is_better=True),
    )


def ranking_row(
    context: AblationContext,
    names: tuple[str, str, str],
    ours: Outcome,
    *controls: Outcome,
    aim: tuple[str, Contrast] | None = None,
    margin: float = MARGIN,
    **facts: Any,
) -> Row:
    """`names` are the method's, the control's and the code's. The aim is a lower KL, unless one is given."""
    quality, divergence = contrasts(context, ours, controls)
    aim = aim or ("KL", divergence)
    test = contrasts(context, ours, controls, "test")[0] if len(context.cases["test"]) else None
    facts |= {"ours": ours.facts, "control": controls[0].facts}
    return Row(
        *names,
        *aim,
        "NDCG@10",
        quality,
        divergence,
        verdict(aim[1], quality, divergence, margin),
        test,
        facts,
    )
