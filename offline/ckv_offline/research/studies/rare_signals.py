"""Whether compression keeps what rare events say.

After work on the hardness of diffusion sampling, where a nearly optimal loss hides bad samples. We take only
its moral: plant a signal that the mean hardly weighs, and look for it afterwards.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.sequence import SequenceModel
from ckv_offline.metrics.intervals import Estimate, bootstrap
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Check, Finding
from ckv_offline.research.studies.sampling.ladder import TINY
from ckv_offline.tasks.next_item.ranking import user_vectors

QUESTION = "Do rare events still count?"

LEAST_KEPT = 0.5
_TAIL = 0.02  # The rare items hold this share of the events.
_TRIALS, _EVENTS, _MOST_BACK = 256, 24, 3
_FAINTEST = 1e-5  # The variance in nats that a signal must add to the scores.


def run(context: StudyContext) -> Finding:
    trials = Trials(context, context.rng())
    if trials.strength < _FAINTEST:
        return Finding.inconclusive(
            "The full model takes no notice of rare items.", "There is nothing to lose."
        )
    kept = {name: trials.kept(context.compressed, name) for name in ("rare", "usual")}
    error, lost = trials.mean_error(context.compressed), kept["rare"].high < LEAST_KEPT
    found = f"A rare item keeps {kept['rare']:.0%} of its effect on later predictions"
    remedy = "give the first layer's pools a row for each item in plan.json, or raise --bytes"
    return Finding(
        (
            f"{found}, and a usual one {kept['usual']:.0%}; the check fails clearly below {LEAST_KEPT:.0%}.",
            f"The mean error, a KL of {error:.4f} nats, hardly sees these {len(trials.rare):,} items, "
            f"which hold about {_TAIL:.0%} of the events.",
        ),
        {"kept": kept["rare"], "rare_items": len(trials.rare)},
        {"kept_of_usual_items": kept["usual"], "mean_kl": error},
        Bars(
            "share of the effect",
            [f"{name} items" for name in kept],
            {"kept": [x.value for x in kept.values()]},
        ),
        Check(not lost, f"{found}, at a mean KL of {error:.4f}; {remedy}." if lost else f"{found}."),
    )


class Trials:
    """Real histories, each in two versions that differ in one recent item.

    It is never the newest, so it acts through the cache alone. The history head, which reads items and not
    codes, would hide a loss, and is left out.
    """

    def __init__(self, context: StudyContext, rng: np.random.Generator) -> None:
        log, self._full, self._scored = context.histories, context.full, context.scored_items
        counts = log.item_counts()
        order = np.argsort(counts, kind="stable")[(counts == 0).sum() :]
        self.rare = order[: max(2, int(np.searchsorted(counts[order].cumsum(), _TAIL * counts.sum())))]
        self._users = rng.choice(np.concatenate((context.users["held"], context.users["scoring"])), _TRIALS)
        lengths = np.minimum(log.lengths[self._users], _EVENTS)
        places = (log.ends[self._users, None] + np.arange(-_EVENTS, 0)).clip(0).ravel()
        ends = _EVENTS * np.arange(1, _TRIALS + 1)
        self._log = replace(
            log,
            items=log.items[places],
            times=log.times[places],
            types=None if log.types is None else log.types[places],
            starts=ends - lengths,
            ends=ends,
        )
        self._at = ends - 1 - np.minimum(rng.integers(1, _MOST_BACK + 1, _TRIALS), lengths - 1)
        self._planted = {
            "rare": rng.choice(self.rare, (2, _TRIALS)),
            "usual": rng.choice(len(counts), (2, _TRIALS), p=counts / counts.sum()),
        }
        self._exact = self._scores(self._full)
        self._effects = {name: self._effect(self._full, name) for name in self._planted}
        self.strength = float(self._product(self._effects["rare"], self._effects["rare"]).mean())

    def kept(self, model: SequenceModel, name: str = "rare") -> Estimate:
        """The slope of the model's effect on the full one's, so that unrelated noise counts for nothing."""
        exact, user = self._effects[name], torch.from_numpy(self._users).unique(return_inverse=True)[1]
        sums = (user.bincount(self._product(effect, exact)) for effect in (self._effect(model, name), exact))
        return bootstrap(*sums, statistic=lambda ours, full: ours / (full + TINY))

    def mean_error(self, model: SequenceModel) -> float:
        """The KL from the full model, with nothing planted."""
        return max(0.0, float((self._exact.exp() * (self._exact - self._scores(model))).sum(1).mean()))

    def _effect(self, model: SequenceModel, name: str) -> Tensor:
        change = torch.sub(*(self._scores(model, items) for items in self._planted[name]))
        return change - (self._exact.exp() * change).sum(1, keepdim=True)

    def _product(self, first: Tensor, second: Tensor) -> Tensor:
        return (self._exact.exp() * first * second).sum(1)

    def _scores(self, model: SequenceModel, planted: NDArray | None = None) -> Tensor:
        log = replace(self._log, items=self._log.items.copy())
        if planted is not None:
            log.items[self._at] = planted
        vectors = user_vectors(model, log, log.starts, log.ends, log.times[log.ends - 1])
        return (vectors @ model.output_head.item_vectors[self._scored].T).log_softmax(1)
