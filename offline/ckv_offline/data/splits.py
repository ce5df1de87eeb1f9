"""Which events a bundle's training left out, recorded so that every later job leaves out the same."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Cases, Histories, Split, leave_one_out, sample_users

HOLDOUT_USERS = 25_000
_ENOUGH_VALIDATION_USERS = 500
_FEWEST_NEW_USERS = 20
_CASES_PER_USER = 10


@dataclass(frozen=True)
class Holdout:
    kind: str = "leave-one-out"
    users: int = HOLDOUT_USERS
    until: int | None = None  # Later events are left out altogether.
    new_after: int | None = None  # The bundle that this one started from has seen events up to here.

    @classmethod
    def of(cls, bundle: Bundle) -> "Holdout":
        record = bundle.training
        return cls(**record.get("split", {}), users=record.get("holdout_users", cls.users))

    def record(self) -> dict[str, Any]:
        split = asdict(self)
        return {"holdout_users": split.pop("users"), "split": split}

    def apply(self, histories: Histories) -> Split:
        past = histories.until(self.until)
        split = leave_one_out(past, self.users) if self.kind == "leave-one-out" else self._by_time(past)
        if not len(split.validation) or split.train.lengths.max() < 2:
            raise InputError(
                "the log is too small to train on: users' last events are held out, "
                "so it needs users with at least four events"
            )
        if self.kind == "time" and self.until is not None:
            return replace(split, test=cases_after(histories, self.until, self.users, first_events=False))
        return split

    def _by_time(self, past: Histories) -> Split:
        """Validates on the last event of about a tenth of the users, and trains on all else."""
        users = np.flatnonzero(past.lengths >= 3)
        if self.new_after is not None:
            active = users[past.times[past.ends[users] - 1] > self.new_after]
            users = active if len(active) >= _FEWEST_NEW_USERS else users
        users = sample_users(past, users, min(users_to_validate(len(users), 10), self.users))
        ends = past.ends.copy()
        ends[users] -= 1
        return Split(
            replace(past, ends=ends), Cases(past, users, ends[users]), Cases(past, users[:0], ends[:0])
        )


def users_to_validate(users: int, one_in: int) -> int:
    """A small log gives up to half of its users."""
    return max(users // one_in, min(_ENOUGH_VALIDATION_USERS, (users + 1) // 2))


def split_of(bundle: Bundle, histories: Histories) -> Split:
    """The split that `bundle` was trained with, in its item numbering. A time split may have no test."""
    return Holdout.of(bundle).apply(histories.known_to(bundle.item_index))


def cases_after(histories: Histories, time: int, max_users: int, first_events: bool = True) -> Cases:
    """Up to ten evenly spaced events after `time` for each user, so that no heavy user decides the result.

    `first_events` includes events that have no history before them.
    """
    first = histories.until(time).ends
    if not first_events:
        first = np.maximum(first, histories.starts + 1)
    later = histories.ends - first
    users = sample_users(histories, np.flatnonzero(later > 0), max_users)
    counts = np.minimum(later[users], _CASES_PER_USER)
    nth: NDArray[np.int64] = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    users, counts = np.repeat(users, counts), np.repeat(counts, counts)
    return Cases(histories, users, first[users] + (2 * nth + 1) * later[users] // (2 * counts))
