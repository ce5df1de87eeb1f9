"""A bundle's ranking quality on held-out events, beside the baselines that keep it honest."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Cases, Histories, leave_one_out
from ckv_offline.data.moments import show_moment
from ckv_offline.data.splits import Holdout, cases_after
from ckv_offline.metrics.comparison import DEFAULT_MAX_DROP, compare
from ckv_offline.metrics.ranks import metrics
from ckv_offline.tasks.next_item.ranking import model_ranks, popularity_ranks

log = logging.getLogger(__name__)


def held_out_cases(bundle: Bundle, histories: Histories) -> Cases:
    """The test cases of the bundle's own split that it can score, in its item numbering."""
    holdout = Holdout.of(bundle)
    return _cases(histories.known_to(bundle.item_index), holdout, _own_cut(holdout), first_events=False)


def own_cases(bundle: Bundle, histories: Histories) -> Cases:
    """Every test case of the bundle's own split, in the log's item numbering, for `Served` to answer."""
    holdout = Holdout.of(bundle)
    return _cases(histories, holdout, _own_cut(holdout), first_events=True)


def evaluate(
    bundle: Bundle,
    histories: Histories,
    device: torch.device,
    k: int = 10,
    *,
    after: int | None = None,
    incumbent: Bundle | None = None,
    max_drop: float = DEFAULT_MAX_DROP,
) -> dict[str, Any]:
    """Tests on the events later than `after`, or else on those that the bundle's training left out.

    The cases depend on the log and not on what a bundle knows, so a bundle pays for each item it lacks.
    """
    holdout = Holdout.of(bundle)
    after = _own_cut(holdout) if after is None else after
    cases = _cases(histories, holdout, after, first_events=True)
    served = Served(bundle, cases, device)
    ranks = served.model_ranks()
    result: dict[str, Any] = {
        "split": "leave-one-out" if after is None else "time",
        "after": None if after is None else show_moment(after),
        "users": len(np.unique(cases.users)),
        "cases": len(cases),
        "include_seen": bundle.rules.include_seen,
        **served.facts("the bundle", after),
        "model": metrics(ranks, k),
        "last_item_only": metrics(served.model_ranks(context=1), k),
        "popularity": metrics(served.popularity_ranks(), k),
    }
    if incumbent:
        if replace(incumbent.rules, include_seen=False) != replace(bundle.rules, include_seen=False):
            log.warning(
                "warning: the bundles' rules differ; both are given the events that the new one counts"
            )
        served = Served(incumbent, cases, device)
        old_ranks = served.model_ranks()
        result["incumbent"] = metrics(old_ranks, k)
        result["comparison"] = {
            **compare(ranks, old_ranks, cases.users, k, max_drop),
            **{f"incumbent_{name}": fact for name, fact in served.facts("the incumbent", after).items()},
        }
        result["passed"] = result["comparison"]["holds"] and not result["trained_on_test"]
    return result


def _own_cut(holdout: Holdout) -> int | None:
    return holdout.until if holdout.kind == "time" else None


def _cases(histories: Histories, holdout: Holdout, after: int | None, first_events: bool) -> Cases:
    if after is None:
        cases = leave_one_out(histories.until(holdout.until), holdout.users).test
        if not len(cases):
            raise InputError("nothing to evaluate: no user in the log has three events")
        return cases
    cases = cases_after(histories, after, holdout.users, first_events)
    if not len(cases):
        last = histories.times.max(initial=0)
        why = f"its last event is at {show_moment(int(last))}" if last else "it has no times"
        raise InputError(f"nothing to evaluate: the log has no event after {show_moment(after)}; {why}")
    return cases


class Served:
    """Answers cases as a server would: unknown items are skipped, and no history means popular items."""

    def __init__(self, bundle: Bundle, cases: Cases, device: torch.device) -> None:
        self._bundle, self._model, self._log = bundle, bundle.model.to(device), cases.histories
        known = np.array([item in bundle.item_index for item in self._log.item_ids])[self._log.items]
        self._scorable = known[cases.targets]
        self._unknown_events = int((~known).sum())
        if not known.any():
            raise InputError(f"nothing to evaluate: model {bundle.version} knows none of the log's items")
        self._cases = Cases(
            self._log.known_to(bundle.item_index),
            cases.users[self._scorable],
            np.cumsum(known)[cases.targets[self._scorable]] - 1,
        )
        self._popular = torch.empty(0, dtype=torch.float64)
        if len(self._cases):
            self._popular = popularity_ranks(bundle.popularity, self._cases, bundle.rules.include_seen)

    def popularity_ranks(self) -> Tensor:
        return self._with_misses(self._popular)

    def model_ranks(self, context: int | None = None) -> Tensor:
        cases, ranks = self._cases, self._popular.clone()
        if (warm := cases.targets > cases.starts).any():
            chosen = Cases(cases.histories, cases.users[warm], cases.targets[warm])
            ranks[torch.from_numpy(warm)] = model_ranks(
                self._model, chosen, self._bundle.rules.include_seen, context
            )
        return self._with_misses(ranks)

    def facts(self, name: str, after: int | None) -> dict[str, Any]:
        if seen := self._may_have_seen(after):
            log.warning(f"warning: {name} {seen}, so its figures may be too high")
        return {
            "model_version": self._bundle.version,
            "unknown_item_events": self._unknown_events,
            "unknown_targets": int((~self._scorable).sum()),
            "trained_on_test": bool(seen),
        }

    def _may_have_seen(self, after: int | None) -> str | None:
        record = self._bundle.training
        if after is not None:
            last = record.get("last_time")
            if last is None:
                return "does not say when its training events end"
            return f"was trained on the test period, up to {show_moment(last)}" if last > after else None
        if record.get("events") != self._log.fingerprint():
            return "was trained on another log, which may have held these last events"
        if Holdout.of(self._bundle).kind == "time" or "warm_start" in record:
            return "was trained on users' last events"
        return None

    def _with_misses(self, ranks: Tensor) -> Tensor:
        whole = torch.full((len(self._scorable),), torch.inf, dtype=torch.float64)
        return whole.masked_scatter(torch.from_numpy(self._scorable), ranks)
