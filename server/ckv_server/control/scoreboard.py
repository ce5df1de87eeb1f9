"""Each model's live hits, added up over the store's servers, and the interval around their rate."""

import json
import secrets
import threading
from contextlib import suppress
from math import sqrt
from operator import add, sub
from typing import Any, NamedTuple

from ckv_server.control.deployment import Deployment
from ckv_server.serving.live_quality import GROUPS, LiveQuality
from ckv_store.base import Store
from ckv_store.events import StoreError

_NOTE = "live-quality-1"  # Disposable, so another format takes another name.
_ATTEMPTS = 4
_Z = 1.96
_NOTHING = [0] * 2 * GROUPS

Counts = dict[str, list[int]]


class Score(NamedTuple):
    next_events: int = 0
    hits: int = 0
    hit_rate: float = 0.0
    hit_rate_low: float = 0.0
    hit_rate_high: float = 1.0


def score(counts: list[int]) -> Score:
    """Wilson's interval, for as many independent events as the spread between groups of users implies."""
    groups = [(n, hits) for n, hits in zip(counts[:GROUPS], counts[GROUPS:], strict=True) if n]
    if not (events := sum(counts[:GROUPS])):
        return Score()
    rate, size = (hits := sum(counts[GROUPS:])) / events, 1.0
    if freedom := len(groups) - 1:
        variance = sum((h - rate * n) ** 2 for n, h in groups) / events**2 * len(groups) / freedom
        student = _Z + 2.4 / freedom + 3 / freedom**2
        size = min(events, rate * (1 - rate) / variance * (_Z / student) ** 2) if variance else events
    centre, scale = rate + _Z**2 / (2 * size), 1 + _Z**2 / size
    margin = _Z * sqrt(rate * (1 - rate) / size + _Z**2 / (4 * size**2))
    low, high = (centre - margin) / scale, (centre + margin) / scale
    return Score(events, hits, rate, max(0.0, min(low, rate)), min(1.0, max(high, rate)))


class Scoreboard:
    """Counts start again at each change of models or share, so that two served models' cover one period.

    Any thread may use it.
    """

    def __init__(self, store: Store, quality: LiveQuality, deployment: Deployment) -> None:
        self._store, self._quality, self._deployment = store, quality, deployment
        self._turn = threading.RLock()
        # The store's entries, each with `since` and `counts`, and how much of our counts they include.
        self._known: tuple[dict[str, Any], Counts] = {}, {}

    def follow(self, deployment: Deployment) -> None:
        with self._turn:
            if deployment.since != self._deployment.since:
                with suppress(StoreError):
                    self.sync()
                self._known = self._known[0], self._own()
            self._deployment = deployment

    def sync(self) -> None:
        """Adds this process's new counts to the store's, and reads the others'."""
        with self._turn:
            own, told = self._own(), self._known[1]
            news = {version: _since(counts, told.get(version)) for version, counts in own.items()}
            for _ in range(_ATTEMPTS):
                text = self._store.note(_NOTE)
                entries = json.loads(text)["models"] if text else {}
                if not any(map(any, news.values())):
                    self._known = entries, own
                    return
                entries = self._with(entries, news)
                try:
                    new = json.dumps({"writer": secrets.token_hex(4), "models": entries})
                    if self._store.replace_note(_NOTE, text, new):
                        self._known = entries, own
                        return
                except (
                    StoreError
                ):  # It may have been written, and losing counts is better than doubling them.
                    self._known = self._known[0], own
                    raise

    def score(self, version: str) -> Score:
        """It makes no call to the store. A model that is no longer served has its last period's."""
        (entries, told), deployment = self._known, self._deployment
        entry = entries.get(version, {"since": deployment.since, "counts": _NOTHING})
        if version not in (deployment.current, deployment.canary):
            return score(entry["counts"])
        news = _since(self._quality.counts.get(version, _NOTHING), told.get(version))
        return score([*map(add, news, entry["counts"])] if entry["since"] >= deployment.since else news)

    def _own(self) -> Counts:
        return {version: counts[:] for version, counts in self._quality.counts.copy().items()}

    def _with(self, entries: dict[str, Any], news: Counts) -> dict[str, Any]:
        since, previous = self._deployment.since, self._deployment.previous
        kept = {v: entry for v, entry in entries.items() if entry["since"] >= since or v == previous}
        for version, counts in news.items():
            entry = kept.get(version)
            if entry and entry["since"] == since:
                kept[version] = {"since": since, "counts": [*map(add, entry["counts"], counts)]}
            elif any(counts) and not (entry and entry["since"] > since):
                kept[version] = {"since": since, "counts": counts}
        return kept


def _since(counts: list[int], earlier: list[int] | None) -> list[int]:
    return [*map(sub, counts, earlier or _NOTHING)]
