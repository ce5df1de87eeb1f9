"""Whether a study's setting enters the plan: both plans are compressed, and compared on validation cases."""

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckv_models.sequence import SequenceModel
from ckv_offline.compression.plan import Plan
from ckv_offline.data.histories import Cases, Histories
from ckv_offline.metrics.intervals import Estimate, event_mean
from ckv_offline.metrics.ranks import gains
from ckv_offline.pipeline import compress
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Setting
from ckv_offline.tasks.next_item.ranking import ranks_of, trails_of, user_vectors, widened
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings

SLACK = 0.005  # Nats of KL that a smaller plan may add.
_LESS_KL = 0.05
_FEWER_ROWS = 0.1
_MOST_CASES = 5000
_DISTILLED_SAMPLES = 2


class Scores(NamedTuple):
    """Each validation case's."""

    ndcg: Tensor  # NDCG@10 as served, with any history head.
    kl: Tensor  # From the full model, of the transformer alone: a head's repeats would hide the cache.


@dataclass(frozen=True)
class Decision:
    kept: bool
    reason: str
    figures: dict[str, Any]


class Validation:
    """`log` is whole, as `ckv compress` reads it."""

    def __init__(self, context: StudyContext, log: Histories, cases: Cases) -> None:
        self._context, self._log = context, log
        self.cases = cases.take(cases.groups % -(-len(cases.firsts) // _MOST_CASES) == 0)
        self.users = torch.from_numpy(self.cases.users[self.cases.firsts])
        self._vectors: dict[SequenceModel, Tensor] = {}
        self._scores: dict[SequenceModel, Scores] = {}
        self._students: dict[str, SequenceModel] = {}
        self._unchanged: set[SequenceModel] = set()  # Students whose start no epoch improved on.

    def decide(self, setting: Setting) -> Decision:
        """Adopts the setting's plan if it is kept."""
        context, plan, before = self._context, setting.plan, self._context.plan
        distilled = bool(plan.settings or before.settings)
        if plan.nbytes > context.budget:
            return Decision(
                False, f"it takes {plan.nbytes} bytes an event, and the budget is {context.budget}", {}
            )
        if distilled and context.config.outputs:
            return Decision(False, "that needs a trial of distillation, which a refresh cannot have", {})
        smaller = plan.nbytes < before.nbytes or (
            plan.nbytes == before.nbytes and plan.pool_rows <= (1 - _FEWER_ROWS) * before.pool_rows
        )
        # To save bytes, a plan may give up what earlier settings gained, but no more than that.
        trades = context.options.fewest_bytes and plan.nbytes < min(before.nbytes, context.default.nbytes)
        rival = before.with_codes(context.default.codes) if trades else before
        model = self.model(plan, distilled)
        ours, theirs = self.scores(model), self.scores(self.model(rival, distilled))
        counted = self.users >= 0 if setting.users is None else torch.from_numpy(setting.users)[self.users]
        if not counted.any():
            return Decision(False, "no validation case is left to judge it by", {})
        ndcg, kl = (
            event_mean((a - b)[counted], self.users[counted]) for a, b in zip(ours, theirs, strict=True)
        )
        kept, why = agrees(ndcg, kl, float(theirs.kl[counted].mean()), smaller, setting.needs_gain)
        if kept and model in self._unchanged and setting.needs_gain and not smaller:
            kept, why = False, "no epoch with it improved on the start"
        if kept:
            context.adopt(plan, model)
        other = "the default code" if rival == context.default else "the plan so far"
        return Decision(
            kept,
            f"{why}: NDCG@10 {ndcg:+.4f} and KL {kl.value:+.4f} nats, at {plan.nbytes} bytes an event "
            f"against {rival.nbytes} for {other}",
            {"bytes": plan.nbytes, "rival_bytes": rival.nbytes, "distilled": distilled}
            | {"ndcg@10_change": ndcg, "kl_change": kl},
        )

    def model(self, plan: Plan, distilled: bool) -> SequenceModel:
        """Codes alone are compared at their k-means start. Other settings act in distillation."""
        if not distilled:
            return self._context.start(plan.codes)
        if (key := json.dumps([repr(plan.codes), plan.settings], sort_keys=True)) not in self._students:
            self._students[key] = self._distil(plan)
        return self._students[key]

    def scores(self, model: SequenceModel) -> Scores:
        if model not in self._scores:
            self._scores[model] = Scores(self._ndcg(model), self._kl(model))
        return self._scores[model]

    def _distil(self, plan: Plan) -> SequenceModel:
        context = self._context
        share = min(1.0, _DISTILLED_SAMPLES * context.options.sample / int(context.histories.lengths.sum()))
        settings = plan.applied(Settings(seed=context.seed, methods=Methods(user_share=share)))
        with torch.enable_grad():
            full = replace(context.bundle, model=context.full)
            student = compress(full, self._log, settings, torch.device("cpu"))
        if not student.training["collective"]["best_epoch"]:
            self._unchanged.add(student.model)
        return student.model

    def _user_vectors(self, model: SequenceModel) -> Tensor:
        if model not in self._vectors:
            cases, asked = self.cases, self.cases.firsts
            times = cases.histories.times[cases.targets[asked]]
            self._vectors[model] = user_vectors(
                model, cases.histories, cases.starts[asked], cases.ends[asked], times
            )
        return self._vectors[model]

    def _ndcg(self, model: SequenceModel) -> Tensor:
        cases, vectors = self.cases, self._user_vectors(model)
        log, starts, ends = cases.histories, cases.starts[cases.firsts], cases.ends[cases.firsts]

        def scores(some: slice) -> Tensor:
            trails = trails_of(model, log, starts[some], ends[some])
            return widened(model.output_head.scores(vectors[some], trails), log)

        return gains(
            ranks_of(scores, cases, self._context.bundle.rules.include_seen).served, 10, cases.groups
        )

    def _kl(self, model: SequenceModel) -> Tensor:
        def predictions(of: SequenceModel) -> Any:
            items = of.output_head.item_vectors[self._context.scored_items]
            return ((part @ items.T).log_softmax(1) for part in self._user_vectors(of).split(256))

        pairs = zip(predictions(self._context.full), predictions(model), strict=True)
        return torch.cat([(full.exp() * (full - ours)).sum(1) for full, ours in pairs]).double()


def agrees(
    ndcg: Estimate, kl: Estimate, rival_kl: float, smaller: bool, needs_gain: bool
) -> tuple[bool, str]:
    """Given the changes from the rival. NDCG@10 alone is too noisy to tell two good codes apart."""
    if ndcg.high < 0:
        return False, "it ranks worse"
    if smaller and kl.value <= SLACK:
        return True, "it is smaller, and as good"
    if kl.high < 0 and -kl.value > _LESS_KL * rival_kl:
        return True, "it is closer to the full model"
    if ndcg.low > 0:
        return True, "it ranks better"
    if not needs_gain:
        return True, "it ranks no worse"
    return False, "it strays further from the full model" if kl.low > 0 else "it gains nothing clear"
