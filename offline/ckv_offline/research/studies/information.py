"""How much the model's output says about the next item, with the full cache and the compressed one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_offline.metrics.intervals import event_mean
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.estimators.infobridge import infobridge
from ckv_offline.research.studies.estimators.infonce import infonce_anchor
from ckv_offline.research.studies.estimators.networks import Pairs
from ckv_offline.research.studies.finding import Bars, Check, Finding, NoChange
from ckv_offline.research.studies.sampling.ladder import TINY

QUESTION = "How much information survives compression?"

_SIZE = 8  # The dimension that the self-test validates.
_NOISE = 0.3  # Added to the next item's coordinates, whose variance is 1, so that they have a density.
_NULLS = 3
_FOLDS = 5
_AGREEMENT = 0.2
_FLOOR = 0.05  # Nats that a neural estimate of nothing may show.
_MOST_LOST = 0.05
_SHOWN = 0.005  # Nats that change a figure in the report.
_REMEDY = "Raise --bytes, or distil with ckv compress and study the result with --compressed."


def run(context: StudyContext) -> Finding:
    train, test = _pairs(context)
    each = infonce_anchor(train, test, context.seed)
    full, compressed, last_item = (event_mean(values, test.user) for values in each[:3])
    lost, null = event_mean(each[0] - each[1], test.user), float(each[3:].mean(1).max())
    train, test = (Pairs(x[:4], y[:4], user) for x, y, user in (train, test))  # One null is enough here.
    bridged = infobridge(train, test, context.seed).mean(1).tolist()
    agree = all(
        abs(max(ours.value, 0) - theirs) <= max(_AGREEMENT * max(ours.value, theirs), _FLOOR)
        for ours, theirs in zip((full, compressed), bridged, strict=False)
    )
    allowed = _MOST_LOST * full.value
    passed = None
    if full.low <= max(null, 0) + _FLOOR:
        reading = "That is too close to shuffled data to judge compression by."
    elif lost.low > _AGREEMENT * full.value and bridged[1] < (1 - _AGREEMENT) * bridged[0]:
        passed = False
        reading = f"InfoBridge finds {bridged[0]:.2f} and {bridged[1]:.2f}, so both see over 20% lost."
    elif -lost.value > allowed or (lost.high < 0 and -lost.value > _SHOWN):
        reading = (
            "Compression cannot add information, so the estimate is off, or distillation has trained the "
            "model further. It judges nothing; go by NDCG."
        )
    elif not agree:
        reading = (
            f"InfoBridge finds {bridged[0]:.2f} and {bridged[1]:.2f}, over 20% apart, so neither is trusted."
        )
    else:
        passed = lost.low <= allowed
        reading = (
            f"InfoBridge agrees ({bridged[0]:.2f} and {bridged[1]:.2f}), and the loss of {lost:.3f} nats is "
            f"{'not clearly' if passed else 'clearly'} over the gate of {_MOST_LOST:.0%}."
        )
    kept = "the same within noise" if passed and lost.value < 0 else f"{compressed.value:.2f}"
    headline = (
        f"The output holds {full.value:.2f} nats about the next item with the full cache, "
        f"{kept} with the compressed one, and {last_item.value:.2f} from the last item alone."
    )
    return Finding(
        (headline, reading),
        figures={
            "infonce_nats": {"full": full, "compressed": compressed, "last_item_only": last_item},
            "infobridge_nats": dict(zip(("full", "compressed", "last_item_only"), bridged, strict=False)),
            "estimators_agree": agree,
        },
        control={"lost_nats": lost, "shuffled_nats": {"infonce": null, "infobridge": bridged[3]}},
        plot=Bars(
            "nats",
            ["full", "compressed", "last item only", "shuffled"],
            {"InfoNCE-anchor": [full.value, compressed.value, last_item.value, null], "InfoBridge": bridged},
        ),
        outcome=NoChange(reading, inconclusive=True) if passed is None else _check(passed),
        verdict=None if passed is None else headline,
    )


def _check(passed: bool) -> Check:
    lost = f"{_MOST_LOST:.0%} of the information about the next item"
    return Check(
        passed, f"Compression does not clearly lose {lost}." if passed else f"Over {lost} is lost. {_REMEDY}"
    )


def _pairs(context: StudyContext) -> tuple[Pairs, Pairs]:
    """y is the next item's leading coordinates, and x their linear prediction from each model's output."""
    generator, held, scoring = torch.Generator().manual_seed(context.seed), context.held, context.scoring

    def joined(first: Tensor, second: Tensor) -> Tensor:
        return torch.cat((first[held.predicts], second[scoring.predicts]))

    split, user = int(held.predicts.sum()), joined(held.user, scoring.user)
    items, inverse = joined(held.item, scoring.item).unique(return_inverse=True)
    outputs = [
        joined(held.output, scoring.output),
        joined(context.compressed_held.output, context.compressed_scoring.output),
        context.full(items[:, None])[inverse, 0],
    ]
    y = context.full.output_head.item_vectors[joined(held.next_item, scoring.next_item)]
    y = y - y.mean(0)
    y = _standard(y @ torch.linalg.eigh(y.T @ y).eigenvectors[:, -_SIZE:])
    y = _standard(y + _NOISE * torch.randn(y.shape, generator=generator))
    xs = [_predict(_standard(output), y, user[:split]) for output in outputs]
    xs += [xs[0][torch.randperm(len(y), generator=generator)] for _ in range(_NULLS)]
    pairs = Pairs(torch.stack(xs), y.expand(len(xs), -1, -1), user)
    return pairs.take(torch.arange(split)), pairs.take(torch.arange(split, len(y)))


def _predict(x: Tensor, y: Tensor, held_user: Tensor) -> Tensor:
    """Ridge regression on the held users, who come first. No user is predicted by a fit that saw them."""
    folds = F.pad(held_user % _FOLDS, (0, len(x) - len(held_user)), value=_FOLDS)
    predicted = torch.empty_like(y)
    for fold in range(_FOLDS + 1):
        used = (folds != fold) & (folds != _FOLDS)
        gram = x[used].T @ x[used] + 0.01 * used.sum() * torch.eye(x.shape[1])
        predicted[folds == fold] = x[folds == fold] @ torch.linalg.solve(gram, x[used].T @ y[used])
    return _standard(predicted)


def _standard(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / (x.std(0) + TINY)
