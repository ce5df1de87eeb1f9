"""A bundle's ranking quality on held-out events, beside the baselines that keep it honest."""

import logging
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Cases, Histories
from ckv_offline.data.moments import show_moment
from ckv_offline.data.splits import VALIDATION_CASES, Holdout, cases_after, leave_one_out
from ckv_offline.data.visits import Ties
from ckv_offline.files.frames import Source
from ckv_offline.metrics.comparison import DEFAULT_MAX_DROP, compare
from ckv_offline.metrics.ranks import metrics
from ckv_offline.tasks.next_item import counting
from ckv_offline.tasks.next_item.outside import Outside, outside_ranks
from ckv_offline.tasks.next_item.ranking import Ranks
from ckv_offline.tasks.next_item.served import Served

log = logging.getLogger(__name__)

_LENGTHS = (0, 1, 10, 50, 200, 1000, np.inf)


def held_out_cases(bundle: Bundle, histories: Histories) -> Cases:
    """The test cases of the bundle's own split that it can score, in its item numbering."""
    holdout = Holdout.of(bundle)
    return _cases(histories.read_by(bundle), holdout, _own_cut(holdout), first_events=False)


def own_cases(bundle: Bundle, histories: Histories) -> Cases:
    """Every test case of the bundle's own split, in the log's item numbering, for `Served` to answer."""
    holdout = Holdout.of(bundle)
    histories = _ordered(_with_targets(histories, bundle), bundle, False)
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
    visits: bool = False,
    against: Source | None = None,
) -> dict[str, Any]:
    """Tests on the events later than `after`, or else on those that the bundle's training left out.

    The cases depend on the log and not on what a bundle knows, so a bundle pays for each item it lacks. They
    are visits if either bundle predicts visits, or if `visits` asks for it.
    """
    holdout, include_seen = Holdout.of(bundle), bundle.rules.include_seen
    after = _own_cut(holdout) if after is None else after
    visits = _tests_visits(histories, visits, bundle, incumbent)
    histories = _with_targets(histories, bundle)
    cases = _cases(histories.in_visits() if visits else histories, holdout, after, first_events=True)
    outside = outside_ranks(against, cases, k) if against else None

    def serve(model: Bundle) -> Served:
        return Served(model, cases, device, _ordered(histories, model, visits))

    served, rivals = serve(bundle), _counting(cases, holdout, after, include_seen, k)
    ranks = {
        "model": served.ranks(),
        "last_item_only": served.ranks(context=1),
        "popularity": served.popular(),
    }
    ranks |= {name: rivals.ranks(name, cases) for name in counting.NAMES}
    result: dict[str, Any] = {
        "split": "leave-one-out" if after is None else "time",
        "after": None if after is None else show_moment(after),
        "users": len(np.unique(cases.users)),
        "cases": len(cases.firsts),
        "visits": visits,
        "target_types": list(histories.targets) or None,
        "include_seen": include_seen,
        **served.facts("the bundle", after),
    }
    if incumbent:
        if replace(incumbent.rules, include_seen=False) != replace(bundle.rules, include_seen=False):
            log.warning(
                "warning: the bundles' rules differ; both are given the events that the new one counts"
            )
        old = serve(incumbent)
        ranks["incumbent"] = old.ranks()
        result["comparison"] = {
            **_compare(ranks["model"].served, ranks["incumbent"].served, cases, k, max_drop),
            **{f"incumbent_{name}": fact for name, fact in old.facts("the incumbent", after).items()},
        }
        result["passed"] = result["comparison"]["holds"] and not result["trained_on_test"]
    if outside:
        ranks["against"] = outside.ranks
        result["against_comparison"] = _against(ranks["model"].served, outside, cases, k)
    result |= {name: metrics(each.served, k, cases.groups) for name, each in ranks.items()}
    best = max(counting.NAMES, key=lambda name: result[name][f"ndcg@{k}"])

    def against_best(chosen: NDArray[np.bool_]) -> dict[str, Any]:
        ours, theirs = (ranks[name].served[torch.from_numpy(chosen)] for name in ("model", best))
        found = _compare(ours, theirs, cases.take(chosen), k, max_drop)
        return {"best": best, **{key: found[key] for key in ("difference", "interval_95", "verdict")}}

    result["counting"] = against_best(np.ones(len(cases), bool)) | {"tuned": rivals.tuned()}
    result |= _slices(ranks, cases, served, k)
    if served.known.any():
        result["known_to_model"]["counting"] = against_best(served.known)
    return result


def _compare(new: Tensor, old: Tensor, cases: Cases, k: int, max_drop: float) -> dict[str, Any]:
    return compare(new, old, cases.users[cases.firsts], k, max_drop, cases.groups)


def _against(ours: Tensor, outside: Outside, cases: Cases, k: int) -> dict[str, Any]:
    """Only at a user's first case do both know the same events."""

    def on(chosen: NDArray[np.bool_]) -> dict[str, Any]:
        some = torch.from_numpy(chosen)
        found = _compare(ours[some], outside.ranks.served[some], cases.take(chosen), k, 0)
        return {key: found[key] for key in ("metric", "users", "difference", "interval_95", "verdict")}

    _, firsts, users = np.unique(cases.users, return_index=True, return_inverse=True)
    first = cases.groups == cases.groups[firsts][users]
    return on(np.ones_like(first)) | outside.facts | ({} if first.all() else {"first_cases": on(first)})


def _slices(ranks: dict[str, Ranks], cases: Cases, served: Served, k: int) -> dict[str, Any]:
    """Items new to the user are ranked among new items, as for a request that leaves out seen ones."""

    def figures(chosen: NDArray[np.bool_], unseen: bool = False) -> dict[str, Any]:
        groups, some = cases.groups[chosen], torch.from_numpy(chosen)
        found = {name: metrics(each[unseen][some], k, groups) for name, each in ranks.items() if chosen.any()}
        return {"cases": len(np.unique(groups)), **found}

    repeats, lengths = ranks["own_counts"].unseen.isinf().numpy(), cases.ends - cases.starts
    bands = {band(low, high): (low <= lengths) & (lengths < high) for low, high in pairwise(_LENGTHS)}
    return {
        "repeats": figures(repeats),
        "new_to_user": figures(~repeats, unseen=True),
        "known_to_model": figures(served.known),
        "new_to_model": figures(~served.known),
        "by_history_length": {name: figures(chosen) for name, chosen in bands.items() if chosen.any()},
    }


def band(low: float, high: float) -> str:
    return f"{low} or more" if np.isinf(high) else str(low) if high == low + 1 else f"{low} to {high - 1}"


def _with_targets(histories: Histories, bundle: Bundle) -> Histories:
    targets = bundle.training.get("target_types")
    if targets and histories.types is None:
        log.warning(f"warning: the bundle predicts {' and '.join(targets)}, and here no event has a type")
    return histories.typed(None, targets)


def _tests_visits(histories: Histories, asked: bool, *bundles: Bundle | None) -> bool:
    if asked or any(bundle and bundle.config.visits for bundle in bundles):
        if not histories.times.any():
            raise InputError("testing on visits needs a log with times, and this one has none")
        return True
    if (ties := Ties.of(histories)).are_baskets:
        log.warning(
            f"warning: {ties.describe()}, so this looks like a log of baskets. The bundle predicts "
            "single rows, and these figures reward their order; --visits tests on whole baskets"
        )
    return False


def _ordered(histories: Histories, bundle: Bundle, visits: bool) -> Histories:
    """In the order in which a server of `bundle` would encode the events."""
    return histories.in_visits() if bundle.config.visits else replace(histories, visits=visits)


def _counting(
    cases: Cases, holdout: Holdout, after: int | None, include_seen: bool, k: int
) -> counting.Counting:
    log = cases.histories
    if after is None:
        split = replace(holdout, kind="leave-one-out", cases=VALIDATION_CASES).cut(log)
        ends = log.until(holdout.until).ends.copy()
        ends[cases.users] = cases.ends
        return counting.Counting(replace(log, ends=ends), split.train, split.validation, include_seen, k)
    split = Holdout("time", holdout.users, after, cases=VALIDATION_CASES).cut(log)
    return counting.Counting(log.until(after), split.train, split.validation, include_seen, k)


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
