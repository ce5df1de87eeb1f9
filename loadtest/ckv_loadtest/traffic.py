"""The load test's users: copies of real histories under reserved ids."""

import secrets
from collections.abc import Iterator

import numpy as np

from ckv_offline.data.histories import Histories
from ckv_store.events import RESERVED_PREFIX
from collectivekv.v1 import recommender_pb2 as pb

MAX_HISTORY = 10_000  # A longer one is cut to its newest events.


class Traffic:
    """Each user starts with a random real user's history, and each request adds one event to it."""

    def __init__(self, histories: Histories, users: int, k: int, seed: int, skew: float = 0.0) -> None:
        """The n-th user is asked for in proportion to n ** −skew: 0 is even, and 1 is Zipf's law."""
        self._popularity = np.cumsum(np.arange(1.0, users + 1) ** -skew)
        self._histories, self._k = histories, k
        self._rng = np.random.default_rng(seed)
        self.prefix = f"{RESERVED_PREFIX}{secrets.token_hex(4)}/"
        self.user_ids = [f"{self.prefix}{user}" for user in range(users)]
        real = len(histories.user_ids)
        self._models = self._rng.choice(real, users, replace=users > real)

    @classmethod
    def copying(cls, histories: Histories) -> "Traffic":
        """One user for each history, in order."""
        traffic = cls(histories, len(histories.user_ids), k=0, seed=0)
        traffic._models = np.arange(len(histories.user_ids))
        return traffic

    def histories(self, batch_size: int) -> Iterator[pb.IngestRequest]:
        histories, request = self._histories, pb.IngestRequest()
        for user, user_id in enumerate(self.user_ids):
            for item, time, event_type in self._events(user):
                event = request.events.add(
                    user_id=user_id, item_id=histories.item_ids[item], event_type=event_type
                )
                if time:
                    event.time.FromMicroseconds(time)
                if len(request.events) == batch_size:
                    yield request
                    request = pb.IngestRequest()
        if request.events:
            yield request

    def _events(self, user: int) -> Iterator[tuple[int, int, str]]:
        """The item, time and type of each."""
        log, model = self._histories, self._models[user]
        part = slice(max(log.starts[model], log.ends[model] - MAX_HISTORY), log.ends[model])
        types = map(log.input_type, range(part.start, part.stop))
        return zip(log.items[part].tolist(), log.times[part].tolist(), types, strict=True)

    def requests(self) -> Iterator[pb.RecommendRequest]:
        """Endless. Items are drawn as often as the log has them."""
        histories = self._histories
        while True:
            users = np.searchsorted(self._popularity, self._rng.random(256) * self._popularity[-1])
            items = histories.items[self._rng.integers(len(histories.items), size=256)]
            for user, item in zip(users.tolist(), items.tolist(), strict=True):
                event = pb.Event(item_id=histories.item_ids[item], event_id=secrets.token_hex(8))
                yield pb.RecommendRequest(user_id=self.user_ids[user], k=self._k, events=[event])

    def gaps(self, rate: float) -> Iterator[float]:
        """Endless seconds between Poisson arrivals."""
        while True:
            yield from self._rng.exponential(1 / rate, 1024).tolist()
