"""Checks on a real server that `DeleteEvents` leaves what a history without those events would be."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories, sample_users
from collectivekv import Client, Event

_K, _EVENTS_PER_CALL, _MOST_PROBES = 10, 1000, 500
_TOLERANCE = 1e-4
_SAME_SCORES = 0.99  # Of users. Rounding can flip a near-tie in the router between two ways of encoding.
_DELETED = "deleted-by-the-audit-"  # Begins their event ids, so that the store's files can be searched.


class Case(NamedTuple):
    """One real history, less its last event, which is to be predicted."""

    events: list[Event]
    target: str
    time: float

    @property
    def deleted(self) -> list[Event]:
        return [event for event in self.events if event.event_id.startswith(_DELETED)]

    @property
    def kept(self) -> list[Event]:
        return [event for event in self.events if not event.event_id.startswith(_DELETED)]


class _View(NamedTuple):
    """What the API shows of a user."""

    history: list[Event]
    unseen: set[str]  # Among the deleted items.
    scores: dict[str, float]
    top: list[str]


def draw_cases(bundle: Bundle, histories: Histories, users: int, share: float, seed: int) -> list[Case]:
    """Marks a random `share` of each user's events, and at least one, for deletion."""
    known, rng = histories.known_to(bundle.item_index), np.random.default_rng(seed)
    cases, now = [], time.time()
    for user in sample_users(known, np.flatnonzero(known.lengths >= 3), users):
        end = known.ends[user]
        start = max(known.starts[user], end - 2 * bundle.config.receptive_field - 1)
        *items, target = (bundle.item_ids[item] for item in known.items[start:end])
        *times, asked = (known.times[start:end] / 1e6).clip(0, now).tolist()
        doomed = rng.permutation(len(items)) < max(1, round(share * len(items)))
        events = [
            Event(item_id=item, time=moment, event_id=f"{_DELETED if gone else ''}{number}")
            for number, (item, moment, gone) in enumerate(zip(items, times, doomed, strict=True))
        ]
        cases.append(Case(events, target, asked))
    if not cases:
        raise InputError("nothing to audit: no user has three events that the model knows")
    return cases


def audit(client: Client, store: Path, cases: Sequence[Case]) -> dict[str, Any]:
    """Each case gets a user who has all its events, and a twin who was never sent the marked ones.

    The control is the same comparison before the deletion, which also warms the user's codes. It must fail.
    """
    users = [uuid.uuid4().hex for _ in cases]
    twins, before, after = [], [], []
    for user, case in zip(users, tqdm(cases, "loading", leave=False, disable=None), strict=True):
        _send(client, user, case.events)
        _send(client, f"{user}-twin", case.kept)
        twins.append(_view(client, f"{user}-twin", case))
        before.append(_view(client, user, case, twins[-1]))
    control = _compare(before, twins, store)
    for user, case, twin in zip(
        users, tqdm(cases, "deleting", leave=False, disable=None), twins, strict=True
    ):
        for events in _calls(case.deleted):
            client.delete_events(user, [event.event_id for event in events])
        _send(client, user, case.deleted)  # As a retry would.
        after.append(_view(client, user, case, twin))
    result = _compare(after, twins, store)
    sensitive = control["same_scores"] < _SAME_SCORES and control["ids_on_disk"]
    return {
        "users": len(cases),
        "events": sum(len(case.events) for case in cases),
        "deleted_events": sum(len(case.deleted) for case in cases),
        "after_deletion": result,
        "control": control,
        "quality": _quality(cases, before, after),
        "passed": result["equal"] and sensitive,
    }


def _calls(events: list[Event]) -> Iterator[list[Event]]:
    return (events[first : first + _EVENTS_PER_CALL] for first in range(0, len(events), _EVENTS_PER_CALL))


def _send(client: Client, user: str, events: list[Event]) -> None:
    for some in _calls(events):
        client.ingest(replace(event, user_id=user) for event in some)


def _view(client: Client, user: str, case: Case, twin: _View | None = None) -> _View:
    """It scores the deleted items and the twin's best."""
    top = client.recommend(user, _K, time=case.time).item_ids
    probes = list(dict.fromkeys(event.item_id for event in case.deleted))[:_MOST_PROBES]
    unseen = client.recommend(user, len(probes), time=case.time, include_seen=False, allow=probes).item_ids
    ranked = client.rank(user, list(dict.fromkeys(probes + (twin.top if twin else top))), time=case.time)
    history, token = [], ""
    while True:
        page = client.get_history(user, page_size=_EVENTS_PER_CALL, page_token=token)
        history += [replace(event, user_id="") for event in page.events]
        if not (token := page.next_page_token):
            return _View(history, set(unseen), {item.item_id: item.score for item in ranked.items}, top)


def _compare(views: list[_View], twins: list[_View], store: Path) -> dict[str, Any]:
    """The `same_` figures are shares of the users."""
    pairs = list(zip(views, twins, strict=True))
    gaps = np.array([max(abs(a.scores[item] - score) for item, score in b.scores.items()) for a, b in pairs])
    history = float(np.mean([a.history == b.history for a, b in pairs]))
    seen = float(np.mean([a.unseen == b.unseen for a, b in pairs]))
    scores = float(np.mean(gaps <= _TOLERANCE))
    on_disk = any(_DELETED.encode() in file.read_bytes() for file in store.iterdir() if file.is_file())
    return {
        "same_history": history,
        "same_seen_items": seen,
        "same_scores": scores,
        "largest_score_gap": float(gaps.max()),
        "ids_on_disk": on_disk,
        "equal": history == seen == 1 and scores >= _SAME_SCORES and not on_disk,
    }


def _quality(cases: Sequence[Case], before: list[_View], after: list[_View]) -> dict[str, Any]:
    def gains(views: list[_View]) -> list[float]:
        places = (
            v.top.index(c.target) if c.target in v.top else np.inf for c, v in zip(cases, views, strict=True)
        )
        return [1 / np.log2(place + 2) for place in places]

    old, new = np.array(gains(before)), np.array(gains(after))
    mean, reach = (new - old).mean(), 1.96 * (new - old).std() / max(1, len(cases) - 1) ** 0.5
    overlaps = [len({*a.top} & {*b.top}) / max(1, len(a.top)) for a, b in zip(before, after, strict=True)]
    return {
        "ndcg@10_before": old.mean(),
        "ndcg@10_after": new.mean(),
        "kept": new.mean() / old.mean() if old.any() else None,
        "difference_interval_95": [mean - reach, mean + reach],
        "top_10_overlap": np.mean(overlaps),
    }
