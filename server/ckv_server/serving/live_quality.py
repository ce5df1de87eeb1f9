"""How good each model's replies are: whether a user's next event was in one, and how varied they are.

It follows a sample of replies, chosen by their order of arrival, so its cost does not grow with the load.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from ckv_server.engine.filters import Ranking
from ckv_server.metrics import Metrics
from ckv_server.serving.model import ServedModel
from ckv_store.events import RESERVED_PREFIX, Advance

GROUPS = 64
"""Counts are kept for this many groups of users, whose spread gives an interval."""

HORIZON_SECONDS = 3600
STEADY_PER_SECOND = 50
COVERAGE_USERS = 1000

_BURST = 2000  # More replies than that rate allows, which a quiet spell saves up.
_RANKED_ITEMS = 10
_REPLY_BYTES = 520  # Beside its items and its user's id, as measured on CPython 3.11.
_FILLING_SECONDS = 8  # The sample takes this part of its free room in a second.


class Coverage(NamedTuple):
    distinct_items: int = 0
    reply_items: int = 0
    catalogue_items: int = 0


class _Reply(NamedTuple):
    time: float
    mark: bytes  # The store's, by which other processes' deletions name the user.
    seq: int  # Of the user's last event before it.
    items: bytes  # int32.
    unlisted: tuple[str, ...]  # Those of its items that have no number but in this reply.
    model: "_Model"
    nbytes: int


class _Replies:
    """Each user's last, within a number of bytes. The oldest go first."""

    def __init__(self) -> None:
        self.by_user: OrderedDict[str, _Reply] = OrderedDict()
        self.nbytes = 0

    def put(self, user_id: str, reply: _Reply, most_bytes: int, most_users: float = float("inf")) -> None:
        self.drop(user_id)
        self.by_user[user_id] = reply
        self.nbytes += reply.nbytes
        while self.nbytes > most_bytes or len(self.by_user) > most_users:
            self.nbytes -= self.by_user.popitem(last=False)[1].nbytes

    def drop(self, user_id: str) -> None:
        if reply := self.by_user.pop(user_id, None):
            self.nbytes -= reply.nbytes

    def expire(self, until: float) -> None:
        while self.by_user and next(iter(self.by_user.values())).time <= until:
            self.nbytes -= self.by_user.popitem(last=False)[1].nbytes


class _Model:
    def __init__(self, served: ServedModel, counts: list[int], metrics: Metrics) -> None:
        self.served, self.counts, self.latest = served, counts, _Replies()
        self.events = metrics.live_events.labels(served.version)
        self.hits = metrics.live_hits.labels(served.version)


class LiveQuality:
    """Any thread may call `coverage` and `find`, and read `counts`. The rest is for the scheduler's.

    Half of `capacity_bytes` is for replies that await an event, and a quarter for each model's latest.
    """

    def __init__(
        self, mark: Callable[[str], bytes], metrics: Metrics, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.capacity_bytes = 0
        self.counts: dict[str, list[int]] = {}  # By version: each group's next events, and then its hits.
        self._mark, self._metrics, self._clock = mark, metrics, clock
        self._models: dict[str, _Model] = {}
        self._waiting = _Replies()
        self._stride, self._skip, self._seen, self._paced = 1, 0, 0, clock()
        self._saved_up = float(_BURST)

    @property
    def nbytes(self) -> int:
        return sum(replies.nbytes for replies in self._held())

    def serve(self, models: Iterable[ServedModel]) -> None:
        """Item numbers are a model's own, so the replies of any other are forgotten."""
        kept = {model.served: model for model in self._models.values()}
        self._models = {
            served.version: kept.get(served)
            or _Model(served, self.counts.setdefault(served.version, [0] * 2 * GROUPS), self._metrics)
            for served in models
        }
        for user_id, reply in list(self._waiting.by_user.items()):
            if self._models.get(reply.model.served.version) is not reply.model:
                self._waiting.drop(user_id)
        for model in set(kept.values()) - set(self._models.values()):
            model.latest = _Replies()  # Breaks a cycle.

    def sample(self, count: int) -> range:
        """Which of the next `count` requests to `record`."""
        self._seen += count
        if (now := self._clock()) - self._paced >= 1:
            self._pace(now)
        first, self._skip = self._skip, (self._skip - count) % self._stride
        return range(first, count if self.capacity_bytes else 0, self._stride)

    def record(
        self,
        user_id: str,
        seq: int,
        served: ServedModel,
        ranking: Ranking,
        unknown: Sequence[str],
        ranks: bool,
        popular: bool,
    ) -> None:
        """A `Rank` is mostly its caller's choice, so it counts only for a click model, by its top."""
        if user_id.startswith(RESERVED_PREFIX) or (ranks and not served.engine.config.click):
            return
        model, items = self._models[served.version], ranking.items[: _RANKED_ITEMS if ranks else None]
        unlisted = served.replies.unlisted(items, unknown) if unknown else ()
        packed, half = items.astype(np.int32).tobytes(), self.capacity_bytes // 2
        size = _REPLY_BYTES + len(packed) + user_id.__sizeof__() + sum(map(str.__sizeof__, unlisted))
        reply = _Reply(self._clock(), self._mark(user_id), seq, packed, unlisted, model, size)
        self._waiting.put(user_id, reply, half)
        if not popular:
            model.latest.put(user_id, reply, half // 2, COVERAGE_USERS)

    def judge(self, advances: Mapping[str, Advance]) -> list[str]:
        """Counts the next events among these. Returns those of their users whose replies still wait."""
        waiting = self._waiting.by_user
        followed = [user_id for user_id in advances if user_id in waiting]
        return [user_id for user_id in followed if not self._judge(user_id, advances[user_id])]

    def supersede(self, user_id: str) -> None:
        """The user's reply is no longer their last, or what comes next is not of their doing."""
        self._waiting.drop(user_id)

    def forget(self, user_id: str) -> None:
        for replies in self._held():
            replies.drop(user_id)

    def find(self, marks: set[bytes] | None) -> list[str]:
        """The sampled users among these, or all of them."""
        held = (pair for replies in self._held() for pair in list(replies.by_user.items()))
        return [user_id for user_id, reply in held if marks is None or reply.mark in marks]

    def coverage(self, version: str) -> Coverage:
        if not (model := self._models.get(version)):
            return Coverage()
        since, catalogue = self._clock() - HORIZON_SECONDS, model.served.catalogue
        replies = list(model.latest.by_user.values())
        items = np.frombuffer(b"".join(reply.items for reply in replies if reply.time > since), np.int32)
        shown = np.zeros(len(catalogue.item_ids), bool)
        shown[items[items < len(shown)]] = True
        return Coverage(int(np.count_nonzero(shown)), len(items), len(shown) - len(catalogue.masks.hidden))

    def _held(self) -> list[_Replies]:
        return [self._waiting, *(model.latest for model in self._models.values())]

    def _pace(self, now: float) -> None:
        """A full sample takes replies only as fast as they expire, so that each has its whole time."""
        for replies in self._held():
            replies.expire(now - HORIZON_SECONDS)
        waiting, room = self._waiting, self.capacity_bytes // 2
        each = waiting.nbytes / len(waiting.by_user) if waiting.by_user else _REPLY_BYTES
        allowed = max((room - waiting.nbytes) / _FILLING_SECONDS, room / HORIZON_SECONDS, 1) / each
        seconds, taken = now - self._paced, self._seen / self._stride
        self._saved_up = min(max(0.0, self._saved_up + STEADY_PER_SECOND * seconds - taken), _BURST)
        self._stride = max(1, ceil(self._seen / seconds / min(allowed, STEADY_PER_SECOND + self._saved_up)))
        self._skip %= self._stride
        self._seen, self._paced = 0, now

    def _judge(self, user_id: str, advance: Advance) -> bool:
        reply = self._waiting.by_user[user_id]
        later = [action for action in advance.earlier + advance.actions if action.seq > reply.seq]
        if not later or (advance.before.seq != reply.seq and later[0].seq != reply.seq + 1):
            return False  # None yet, or another process took the next.
        model = reply.model
        if not (event := next((a for a in later if model.served.bundle.rules.counts(a.event_type)), None)):
            self._waiting.by_user[user_id] = reply._replace(seq=advance.after.seq)
            return False
        self._waiting.drop(user_id)
        if self._clock() - reply.time < HORIZON_SECONDS:
            number, group = model.served.catalogue.index.get(event.item_id), reply.mark[-1] % GROUPS
            model.counts[group] += 1
            model.events.inc()
            if number in memoryview(reply.items).cast("i") or event.item_id in reply.unlisted:
                model.counts[GROUPS + group] += 1
                model.hits.inc()
        return True
