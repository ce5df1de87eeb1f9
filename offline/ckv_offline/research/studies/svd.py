"""Whether users' keys and values share a subspace, and whether what is left over is each user's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_kernels.layout import CodeSpec
from ckv_offline.compression.plan import describe, describe_codes
from ckv_offline.metrics.intervals import SHUFFLES, bootstrap
from ckv_offline.research.studies.context import StudyContext, codes_of
from ckv_offline.research.studies.estimators.allocation import cheapest
from ckv_offline.research.studies.finding import Finding, Lines, Setting, listed, spread
from ckv_offline.research.studies.sampling.ladder import TINY
from ckv_offline.research.studies.sampling.trace import Slot

QUESTION = "How much is shared across users?"

_POOL_SIZES = (64, 256, 1024)
_MOST_PRIVATE = 4
_SHARED = 0.5  # Of the way from chance to identical subspaces.


def run(context: StudyContext) -> Finding:
    sizes = sorted({min(size, context.options.max_pool) for size in _POOL_SIZES})
    specs = [
        CodeSpec(1, size, p) for size in sizes for p in range(min(_MOST_PRIVATE, context.config.width) + 1)
    ]
    errors = [{spec: context.ladders[slot].error(spec) for spec in specs} for slot in context.slots]
    figures, control, curves = {}, {}, {}
    for slot, error in zip(context.slots, errors, strict=True):
        figures[str(slot)], control[str(slot)], shares = _study(context, slot)
        figures[str(slot)]["pool_error"] = {describe(spec): value for spec, value in error.items()}
        curves[str(slot)] = (range(1, len(shares) + 1), shares.tolist())

    def across(name: str, form: str = ".0%", source: dict[str, Any] = figures) -> str:
        return spread((found[name] for found in source.values()), form)

    unshared = [name for name, found in figures.items() if not found["shared"]]
    own = [name for name, found in figures.items() if found["residual_is_more_personal"]]
    codes = codes_of(cheapest(errors, context.budget, 1)[0])
    small = CodeSpec(1, min(256, context.options.max_pool))
    pooled = (
        f"one pool of {small.pool_size} rows keeps {spread(1 - error[small] for error in errors)} of the "
        "variance of users it was not fitted to"
    )
    return Finding(
        (
            f"{across('rank_90', 'd')} of {context.config.width} directions hold 90% of the variance, "
            "two groups "
            f"of users overlap in their leading ones by {across('overlap', '.2f')} where chance gives "
            f"{across('chance_overlap', '.2f', control)}, and the item alone explains "
            f"{across('item_share')}.",
            f"Who the user is explains {across('user_share_leading')} of the leading directions and "
            f"{across('user_share_residual')} of the rest, so the residual is "
            f"{'the more personal part in ' + listed(own) if own else 'not the more personal part'}.",
        ),
        figures,
        control,
        Lines("directions", "share of variance", dict(curves)),
        Setting(
            f"Use the one-stage codes with the least squared error: {'; then '.join(describe_codes(codes))}.",
            context.plan.with_codes(codes),
        ),
        verdict=f"Users show no shared subspace in {listed(unshared)}; {pooled}."
        if unshared
        else f"The cache is shareable: users have the same leading directions, and {pooled}.",
    )


def spectrum(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Variances from the largest, and their directions as columns."""
    variances, directions = torch.linalg.eigh((centred.T @ centred).double() / len(centred))
    return variances.flip(0).clamp(min=0).float(), directions.flip(1).float()


def cumulative_shares(variances: Tensor) -> Tensor:
    return (variances.cumsum(0) + TINY) / (variances.sum() + TINY)


def overlap(first: Tensor, second: Tensor, rank: int) -> float:
    """1 if two bases' leading directions span one subspace, and rank / width if they are unrelated."""
    return float((first[:, :rank].T @ second[:, :rank]).square().sum()) / rank


def group_means(centred: Tensor, group: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each group of two or more: an unbiased ‖mean‖², the mean of ‖x‖², and its size.

    Products of different events leave out the noise that makes every small group's mean look its own.
    """
    sizes = group.bincount()
    sums = centred.new_zeros(len(sizes), centred.shape[1]).index_add_(0, group, centred)[sizes > 1]
    squares, sizes = group.bincount(centred.square().sum(1))[sizes > 1], sizes[sizes > 1]
    return (sums.square().sum(1) - squares) / (sizes * (sizes - 1)), squares / sizes, sizes


def group_share(centred: Tensor, group: Tensor) -> float:
    """The share of the variance that groups explain, over events."""
    between, total, sizes = group_means(centred, group)
    return float((between * sizes).sum() / ((total * sizes).sum() + TINY))


def mean_cosine(vectors: Tensor, user: Tensor) -> float:
    """Between different users' mean vectors. A common offset alone brings it near 1."""
    means = F.normalize(vectors.new_zeros(int(user.max()) + 1, vectors.shape[1]).index_add_(0, user, vectors))
    return float((means.sum(0).square().sum() - means.square().sum()) / (len(means) * (len(means) - 1)))


def _study(context: StudyContext, slot: Slot) -> tuple[dict[str, Any], dict[str, Any], Tensor]:
    fitting, held, user, width = (
        context.fitting[slot],
        context.held[slot],
        context.held.user,
        context.config.width,
    )
    variances, directions = spectrum(fitting - fitting.mean(0))
    shares = cumulative_shares(variances)
    rank = int((shares < 0.9).sum()) + 1
    compared, centred = max(1, min(rank, width // 2)), held - held.mean(0)
    shared, chance = overlap(directions, spectrum(centred)[1], compared), compared / width
    leading, residual = (centred @ directions).split([rank, width - rank], dim=1)
    columns = (*group_means(leading, user)[:2], *group_means(residual, user)[:2])
    columns = columns if len(columns[0]) else (torch.zeros(1),) * 4
    gap = bootstrap(*columns, statistic=lambda a, b, c, d: c / (d + TINY) - a / (b + TINY))

    generator = torch.Generator().manual_seed(context.seed)
    shuffles = [user[torch.randperm(len(user), generator=generator)] for _ in range(SHUFFLES)]
    # Raw vectors in their own basis, offset included. Cosines are comparable only in equal dimensions.
    leading_raw, residual_raw, *_ = (held @ spectrum(fitting)[1]).split(compared, dim=1)
    raw = {"leading": leading_raw, "residual": residual_raw}
    figures = {
        "rank_90": rank,
        "overlap": shared,
        "shared": shared - chance > _SHARED * (1 - chance),
        "item_share": group_share(centred, context.held.item.unique(return_inverse=True)[1]),
        "user_share_leading": float(columns[0].sum() / (columns[1].sum() + TINY)),
        "user_share_residual": float(columns[2].sum() / (columns[3].sum() + TINY)),
        "residual_is_more_personal": gap.low > 0 and float(shares[rank - 1]) < 0.9999,
        "cosine": {name: mean_cosine(part, user) for name, part in raw.items()},
    }
    control = {
        "chance_overlap": chance,
        "user_share_residual_less_leading": gap,
        "user_share_shuffled": max(group_share(centred, users) for users in shuffles),
        "cosine_shuffled": {name: mean_cosine(part, shuffles[0]) for name, part in raw.items()},
    }
    return figures, control, shares
