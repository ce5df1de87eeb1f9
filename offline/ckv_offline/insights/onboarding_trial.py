"""Whether informative questions lead to better recommendations than questions about popular items.

A simulated user says yes to the items in their history, and the rest of it is what there is to find.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories, sample_users
from ckv_offline.insights.onboarding import choose_questions
from ckv_offline.insights.tastes import Tastes, learn_tastes
from ckv_offline.metrics import ranks
from ckv_offline.tasks.next_item.ranking import item_scores

_MOST_QUESTIONS = 10
_WAYS = ("request", "shortlist_order", "events_only")
"""The server's reply to the request, the request's allow list as it is, and the reply without that list."""

_MOST_USERS, _FEWEST_USERS = 5000, 30
_K = 10
_DISCOUNTS = ranks.gains(np.arange(_K)).numpy()

_Given = tuple[tuple[int, bool], ...]  # `Answers`, hashable.
_Arm = Callable[[set[int]], _Given]  # Questions a user who has these items.


class Served(NamedTuple):
    """What a server would reply to the request for some answers, with room to drop a few items."""

    likeliest: list[int]
    scores: dict[int, float]  # Of those.
    best: list[int]  # Among all items.

    def tops(self, hidden: set[int]) -> tuple[list[int], ...]:
        """One list for each of the `_WAYS`."""
        allowed, best = ([i for i in items if i not in hidden][:_K] for items in (self.likeliest, self.best))
        return sorted(allowed, key=self.scores.__getitem__, reverse=True), allowed, best


def simulate(bundle: Bundle, histories: Histories, count: int, new: Histories | None) -> dict[str, Any]:
    """Tests on the users of `new`, or else on half of the log's. The prior is learned without them."""
    if count > _MOST_QUESTIONS:
        raise InputError(f"a simulation asks at most {_MOST_QUESTIONS} questions")
    rest, item_sets = _hold_out(bundle, histories, new)
    tastes = learn_tastes(bundle, rest)
    arms = _arms(tastes, count)
    served = cache(lambda given: serve(bundle, tastes, given, spare=2 * count))
    control = arms.pop("popular")
    rows = [
        {"asking": arm, **row}
        for arm, ask in arms.items()
        for row in _compare(ask, control, item_sets, served)
    ]
    return {"questions": count, "prior_users": int(np.count_nonzero(rest.lengths)), "comparisons": rows}


def serve(bundle: Bundle, tastes: Tastes, given: _Given, spare: int) -> Served:
    """The yes answers are an anonymous session, all at one time. With none, popularity ranks the items."""
    scores = bundle.fallback
    if session := [item for item, yes in given if yes]:
        times, start, end = np.zeros(len(session), np.int64), np.array([0]), np.array([len(session)])
        alone = Histories([""], bundle.item_ids, np.array(session, np.int32), times, start, end)
        scores = item_scores(
            bundle.model, alone.in_visits() if bundle.config.visits else alone, start, end, start
        )[0]
    likeliest = tastes.items[tastes.likeliest(dict(given), _K + spare)].tolist()
    best = scores.topk(min(_K + spare, len(scores))).indices.tolist()
    return Served(likeliest, dict(zip(likeliest, scores[likeliest].tolist(), strict=True)), best)


def _hold_out(
    bundle: Bundle, histories: Histories, new: Histories | None
) -> tuple[Histories, list[set[int]]]:
    """The histories to learn the prior from, and the items of each user to test on."""
    known = histories.known_to(bundle.item_index)
    tested = new.known_to(bundle.item_index) if new else known
    active = np.flatnonzero(tested.lengths)
    users = sample_users(tested, active, min(_MOST_USERS, len(active) if new else len(active) // 2))
    names = {tested.user_ids[user] for user in users}
    rest = replace(known, ends=np.where([name in names for name in known.user_ids], known.starts, known.ends))
    if known.lengths.any() and not rest.lengths.any():
        raise InputError("every user of the log is among the new users, so none is left to learn from")
    return rest, [set(tested.items[tested.starts[user] : tested.ends[user]].tolist()) for user in users]


def _arms(tastes: Tastes, count: int) -> dict[str, _Arm]:
    @cache
    def questions(given: _Given, count: int) -> list[int]:
        return [question.item for question in choose_questions(tastes, dict(given), count)]

    def one_at_a_time(has: set[int]) -> _Given:
        given: _Given = ()
        for _ in range(count):
            given += tuple((item, item in has) for item in questions(given, 1))
        return given

    return {
        "one_at_a_time": one_at_a_time,
        "all_at_once": lambda has: tuple((item, item in has) for item in questions((), count)),
        "popular": lambda has: tuple((item, item in has) for item in tastes.items[:count].tolist()),
        "none": lambda has: (),
    }


def _compare(
    ask: _Arm, control: _Arm, item_sets: list[set[int]], served: Callable[[_Given], Served]
) -> Iterator[dict[str, Any]]:
    """An item that either arm asked a user about is neither recommended nor looked for in both."""
    gains = []
    for has in item_sets:
        answers = ask(has), control(has)
        asked = {item for given in answers for item, _ in given}
        if wanted := has - asked:
            gains.append([[_ndcg(top, wanted) for top in served(given).tops(asked)] for given in answers])
    if len(gains) < _FEWEST_USERS:
        raise InputError(f"a simulation needs {_FEWEST_USERS} held-out users, and there are {len(gains)}")
    for way, (ours, theirs) in zip(_WAYS, np.transpose(gains), strict=True):
        mean, reach = (ours - theirs).mean(), 1.96 * (ours - theirs).std(ddof=1) / len(gains) ** 0.5
        yield {
            "list": way,
            "users": len(gains),
            "ndcg@10": ours.mean(),
            "popular_ndcg@10": theirs.mean(),
            "difference": mean,
            "interval_95": [mean - reach, mean + reach],
        }


def _ndcg(top: list[int], wanted: set[int]) -> float:
    return float(_DISCOUNTS[: len(top)] @ [item in wanted for item in top] / _DISCOUNTS[: len(wanted)].sum())
