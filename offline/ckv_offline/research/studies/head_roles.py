"""What each head's scores say about how two events are related, before and after compression."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.stats import entropy
from torch import Tensor

from ckv_offline.metrics.intervals import SHUFFLES
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Check, Finding, NoChange, Outcome, listed, more_bytes
from ckv_offline.research.studies.sampling.trace import Trace

QUESTION = "Do the heads keep their roles?"

_PAIRS = 20_000
_GRID = 512
_LEAST_PAIRS = 30
_CLASSES = 16
_SESSION_SECONDS = 1800
_LEAST_SHARE = 0.01
_MOST_LOST = 0.5


def run(context: StudyContext) -> Finding:
    trace, rng = context.held, context.rng()
    later, earlier, other = _pairs(trace, min(context.config.windows or [context.config.window]), rng)
    strata = (later - earlier).log2().long().numpy()  # Recency mimics every relation, so lags are kept apart.
    classes = context.item_classes(trace.item, _CLASSES)
    relations = {
        "same item": trace.item[later] == trace.item[earlier],
        "same class": classes[later] == classes[earlier],
        "same session": trace.time[later].long() - trace.time[earlier] < _SESSION_SECONDS,
    }
    full, ours = (
        _scores(context, source, later, earlier, other) for source in (trace, context.compressed_held)
    )
    figures, control, best = {}, {}, {}
    for name, related in relations.items():
        labels = related.numpy()
        if min(labels.sum(), (~labels).sum()) < _LEAST_PAIRS:
            continue
        before, after = (
            {head: explained(s, labels, strata) for head, s in found.items()} for found in (full, ours)
        )
        head = max(before, key=before.__getitem__)
        null = max(explained(_shuffled(full[head], strata, rng), labels, strata) for _ in range(SHUFFLES))
        figures[name], control[name] = (
            {"full": before, "compressed": after, "best_head": head},
            {"shuffled": null},
        )
        best[f"{name}, {head}"] = {"full": before[head], "compressed": after[head], "shuffled": null}
    if not best:
        return Finding.inconclusive(
            "No relation between events is common enough to test.", "Study a larger sample."
        )
    roles = {name: s for name, s in best.items() if s["full"] > max(_LEAST_SHARE, 2 * s["shuffled"])}
    damaged = [name for name, s in roles.items() if s["compressed"] < (1 - _MOST_LOST) * s["full"]]
    told = [
        f"{s['full']:.1%} before compression and {s['compressed']:.1%} after ({name})"
        for name, s in roles.items()
    ]
    outcome: Outcome = Check(True, "The heads keep their roles.")
    if not roles:
        outcome = NoChange("No head has a role to lose.", inconclusive=True)
    elif damaged:
        layers = (int(name.split()[-3]) for name in damaged)
        outcome = Check(False, f"Roles are damaged ({'; '.join(damaged)}): {more_bytes(layers, 'keys')}.")
    return Finding(
        (
            f"The best head's scores explain this much of a relation between two events: {listed(told)}."
            if roles
            else "No head's scores tell a relation between two events from shuffled scores.",
            f"Pairs are compared at like distances, and a role that loses over {_MOST_LOST:.0%} counts as "
            "damaged.",
        ),
        figures,
        control,
        Bars.of(
            "share of the relation's entropy",
            best,
            {name: name for name in ("full", "compressed", "shuffled")},
        ),
        outcome,
    )


def score_bits(scores: NDArray, labels: NDArray[np.bool_]) -> float:
    """The mutual information of a score and a label, from a Gaussian kernel density for each label."""
    edges = np.linspace(scores.min() - 1e-6, scores.max() + 1e-6, _GRID + 1, dtype=np.float64)
    parts = scores[labels], scores[~labels]
    # One bandwidth for both labels: two would make the same distribution look like two.
    within = np.sqrt(sum(part.var() * len(part) for part in parts) / len(scores))
    bandwidth = max(within * min(map(len, parts)) ** -0.2 / (edges[1] - edges[0] + 1e-12), 0.5)
    joint = np.stack(
        [gaussian_filter1d(np.histogram(part, edges)[0].astype(float), bandwidth) for part in parts]
    )
    return float(
        entropy(joint.sum(0), base=2) + entropy(joint.sum(1), base=2) - entropy(joint.ravel(), base=2)
    )


def explained(scores: NDArray, labels: NDArray[np.bool_], strata: NDArray) -> float:
    """The share of the label's entropy that the score explains, within strata."""
    found, possible = 0.0, 1e-9
    for stratum in np.unique(strata):
        inside = strata == stratum
        counts = np.bincount(labels[inside], minlength=2)
        if counts.min() >= 5:
            found += inside.sum() * score_bits(scores[inside].astype(np.float64), labels[inside])
            possible += inside.sum() * entropy(counts, base=2)
    return float(found / possible)


def _pairs(trace: Trace, window: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """A query's row, the row of an earlier event in its window, and eight more such rows."""
    reach = (torch.arange(len(trace.user)) - torch.searchsorted(trace.user, trace.user)).clamp(max=window - 1)
    able = reach.nonzero()[:, 0]
    later = able[rng.integers(len(able), size=min(_PAIRS, len(able)))] if len(able) else able
    rows = later[:, None] - 1 - (torch.from_numpy(rng.random((len(later), 9))) * reach[later, None]).long()
    return later, rows[:, 0], rows[:, 1:]


def _scores(
    context: StudyContext, trace: Trace, later: Tensor, earlier: Tensor, other: Tensor
) -> dict[str, NDArray]:
    """Content scores without biases, measured from the query's typical score, which softmax ignores."""
    scores = {}
    for layer in range(context.config.layers):
        key = trace[layer, "key"]
        products = trace[layer, "query"][later] * (
            key[earlier] - sum(key[rows] for rows in other.T) / len(other.T)
        )
        for head, part in enumerate(products.chunk(context.config.heads, 1)):
            scores[f"layer {layer + 1} head {head + 1}"] = part.sum(1).numpy()
    return scores


def _shuffled(scores: NDArray, strata: NDArray, rng: np.random.Generator) -> NDArray:
    moved = np.empty_like(scores)
    moved[np.argsort(strata, kind="stable")] = scores[np.lexsort((rng.random(len(scores)), strata))]
    return moved
