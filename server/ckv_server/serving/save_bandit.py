"""Learns whether to save an evicted user's codes, or to risk a rebuild.

After work that reduces Stackelberg games to linear bandits. Only the bandit carries over. Its features are
indicators, so each context keeps a mean cost for each arm, and the lower confidence bound is played.
"""

import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from ckv_server.engine.core import MAX_STEP_EVENTS

_MOST_USERS = 100_000
_DECAY = 0.999  # At each choice, so that an arm that has lost is tried again.


@dataclass(slots=True)
class Cost:
    seconds: float = 0.0  # Of CPU.
    count: float = 0.0

    def add(self, seconds: float, count: float) -> None:
        self.seconds, self.count = _DECAY * self.seconds + seconds, _DECAY * self.count + count

    @property
    def mean(self) -> float:
        return self.seconds / max(self.count, 1e-9)


@dataclass(slots=True)
class _User:
    saved: int  # The sequence numbers of their saved codes, and of their last eviction.
    evicted: int = 0
    arm: Cost | None = None  # What was chosen then.


class SaveBandit:
    """It knows users only by their marks. Thread-safe."""

    def __init__(self, mark: Callable[[str], bytes]) -> None:
        self._mark, self._lock = mark, threading.Lock()
        self._users: OrderedDict[bytes, _User] = OrderedDict()
        self._arms: dict[tuple[int, int], tuple[Cost, Cost]] = defaultdict(lambda: (Cost(), Cost()))
        self.saving, self._rebuilding = Cost(), Cost()

    def note_saved(self, user_id: str, seq: int) -> None:
        with self._lock:
            self._users.setdefault(mark := self._mark(user_id), _User(seq)).saved = seq
            self._users.move_to_end(mark)
            if len(self._users) > _MOST_USERS:
                self._users.popitem(last=False)

    def worth_saving(self, user_id: str, seq: int) -> bool:
        """The context is how far behind the saved codes are, and how long the history is."""
        with self._lock:
            if (
                not (user := self._users.get(self._mark(user_id)))
                or seq < user.saved
                or not self.saving.count
            ):
                return True
            skip, save = self._arms[(seq - user.saved).bit_length(), seq.bit_length() // 2]
            # The spread of a skip's cost where the two arms break even.
            spread = math.sqrt(self.saving.mean * max(self._rebuilding.mean, self.saving.mean))
            skipping, saving = (arm.mean - spread / math.sqrt(arm.count + 1e-9) for arm in (skip, save))
            user.evicted, user.arm = seq, skip if skipping < saving + self.saving.mean else save
            for arm in (skip, save):
                arm.add(0.0, arm is user.arm)
            return user.arm is save

    def note_rebuild(self, user_id: str, seq: int, seconds: float) -> None:
        """The last choice pays for it, unless too many events have come since for any save to help."""
        with self._lock:
            self._rebuilding.add(seconds, 1)
            if user := self._users.get(self._mark(user_id)):
                if user.arm and seq - user.evicted <= MAX_STEP_EVENTS:
                    user.arm.seconds += seconds
                user.arm = None

    def forget(self, marks: set[bytes] | None) -> None:
        """None stands for everybody."""
        with self._lock:
            for mark in list(self._users) if marks is None else marks:
                self._users.pop(mark, None)
