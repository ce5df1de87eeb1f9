"""Which events a bundle's training left out, recorded so that every later job leaves out the same.

The unit is the visit. Unless the log is one of baskets, each event is a visit of its own.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Cases, Histories, Split, sample_users
from ckv_offline.data.lengths import counting_up
from ckv_offline.data.lookalikes import without_lookalikes
from ckv_offline.data.outliers import without_outliers

HOLDOUT_USERS = 25_000
VALIDATION_CASES = 2000
_ENOUGH_VALIDATION_USERS = 500
_FEWEST_NEW_USERS = 20
_CASES_PER_USER = 10
_MOST_HIDDEN = 0.6
# Beyond users' last visits, one in this many may be held out. Baskets are fewer than single events.
_MOST_OF_A_LOG, _MOST_OF_EVENTS, _MOST_OF_BASKETS = 7, 5, 3


@dataclass(frozen=True)
class Holdout:
    kind: str = "leave-one-out"
    users: int = HOLDOUT_USERS
    until: int | None = None  # Later events are left out altogether.
    new_after: int | None = None  # The bundle that this one started from has seen events up to here.
    cases: int | None = None  # How many to validate on. None is one for each held-out user.

    @classmethod
    def of(cls, bundle: Bundle) -> "Holdout":
        record = bundle.training
        return cls(**record.get("split", {}), users=record.get("holdout_users", cls.users))

    def record(self) -> dict[str, Any]:
        split = asdict(self)
        return {"holdout_users": split.pop("users"), "split": split}

    def apply(self, histories: Histories) -> Split:
        split = self.cut(histories)
        if not len(split.validation) or split.train.visit_counts.max() < 2:
            unit = "visits" if histories.visits else "events"
            raise InputError(
                f"the log is too small to train on: users' last {unit} are held out, "
                f"so it needs users with at least four {unit}"
            )
        if self.kind == "time" and self.until is not None:
            return replace(split, test=cases_after(histories, self.until, self.users, first_events=False))
        return split

    def cut(self, histories: Histories) -> Split:
        """Whether or not that leaves enough to train on. A time split has no test here."""
        past = histories.until(self.until)
        return (
            leave_one_out(past, self.users, self.cases)
            if self.kind == "leave-one-out"
            else self._by_time(past)
        )

    def _by_time(self, past: Histories) -> Split:
        """Validates on the last visits of about a tenth of the users, and trains on all else."""
        users = np.flatnonzero(past.visit_counts >= (2 if past.visits else 3))
        if self.new_after is not None:
            active = users[past.times[past.ends[users] - 1] > self.new_after]
            users = active if len(active) >= _FEWEST_NEW_USERS else users
        wanted = users_to_validate(len(users), 10, self.cases or _ENOUGH_VALIDATION_USERS)
        users = sample_users(past, users, min(wanted, self.users))
        train, validation = _last_visits(past, users, _depths(past, users, self.cases))
        return Split(train, validation, validation.take(slice(0)))


def leave_one_out(histories: Histories, max_users: int, cases: int | None = None) -> Split:
    """Each held-out user's last visit is a test case, and the one before it a validation case.

    Users with fewer than three visits, and those past `max_users`, train on everything. If there are too few
    users for this protocol, they give more visits each, towards `cases` to validate on.
    """
    users = sample_users(histories, np.flatnonzero(histories.visit_counts >= 3), max_users)
    rest, test = _last_visits(histories, users, np.ones_like(users))
    depths = _depths(rest, users, cases if len(users) < _ENOUGH_VALIDATION_USERS else None)
    train, validation = _last_visits(rest, users, depths)
    return Split(train, replace(validation, histories=histories), test)


def _depths(log: Histories, users: NDArray[np.int64], cases: int | None) -> NDArray[np.int64]:
    """How many of their last visits each user gives: as evenly as reaches `cases`."""
    cases = min(cases or 0, int(log.visit_counts.sum()) // _MOST_OF_A_LOG)
    most = np.maximum(log.visit_counts[users] // (_MOST_OF_BASKETS if log.visits else _MOST_OF_EVENTS), 1)
    enough = (depth for depth in range(1, most.max(initial=0)) if np.minimum(most, depth).sum() >= cases)
    return np.minimum(most, next(enough, most.max(initial=0)))


def _last_visits(
    log: Histories, users: NDArray[np.int64], depths: NDArray[np.int64]
) -> tuple[Histories, Cases]:
    firsts = log.visit_numbers(log.ends[users]) - depths
    ends = log.ends.copy()
    ends[users] = log.visit_starts[firsts]
    return replace(log, ends=ends), log.cases(
        np.repeat(users, depths), np.repeat(firsts, depths) + counting_up(depths)
    )


def users_to_validate(users: int, one_in: int, enough: int = _ENOUGH_VALIDATION_USERS) -> int:
    """A small log gives up to half of its users."""
    return max(users // one_in, min(enough, (users + 1) // 2))


def split_of(bundle: Bundle, histories: Histories, whole: bool = False) -> Split:
    """The split that `bundle` was trained with, in its item numbering. A time split may have no test.

    `whole` keeps the events on items that a refresh added, which its encoder skips.
    """
    histories = without_outliers(histories) if bundle.training.get("without_outliers") else histories
    histories = without_lookalikes(histories, bundle.training.get("without_lookalikes", 0))
    log = (
        histories.numbered_by(bundle).first_items(len(bundle.item_ids))[0]
        if whole
        else histories.read_by(bundle)
    )
    return Holdout.of(bundle).apply(log)


def is_too_short_to_leave_out(histories: Histories) -> bool:
    """Whether leave-one-out would hide most of what there is to learn, as in a log of short sessions."""
    visits = histories.visit_counts
    pairs = np.maximum(visits - 1, 0).sum()
    return bool(2 * min((visits >= 3).sum(), HOLDOUT_USERS) > _MOST_HIDDEN * pairs)


def cases_after(histories: Histories, time: int, max_users: int, first_events: bool = True) -> Cases:
    """Up to ten evenly spaced events after `time` for each user, so that no heavy user decides the result.

    In a log of baskets it is each user's next visit. `first_events` includes those with no history.
    """
    first = histories.visit_numbers(histories.until(time).ends)
    if not first_events:
        first = np.maximum(first, histories.visit_numbers(histories.starts + 1))
    later = histories.visit_numbers(histories.ends) - first
    later = np.minimum(later, 1) if histories.visits else later
    users = sample_users(histories, np.flatnonzero(later > 0), max_users)
    counts = np.minimum(later[users], _CASES_PER_USER)
    nth = counting_up(counts)
    users, counts = np.repeat(users, counts), np.repeat(counts, counts)
    return histories.cases(users, first[users] + (2 * nth + 1) * later[users] // (2 * counts))
