"""The time split for impressions: the test is the last period, and some users' period before it validates."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories, sample_users
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.moments import parse_moment, show_moment
from ckv_offline.data.splits import HOLDOUT_USERS, users_to_validate


@dataclass(frozen=True)
class Periods:
    validate_after: int
    test_after: int
    timed: bool  # If not, the two are places in the file.
    validation_users: int | None = None  # The others train on the validation period too. None is everybody.

    @classmethod
    def choose(cls, log: Impressions, until: str | None, most_users: int = HOLDOUT_USERS) -> "Periods":
        """The last tenth is the test, unless `until` says where it starts. The ninth before it validates."""
        if until is None:
            test_after = _cut(log.times, 0.9)
        elif not log.timed:
            raise InputError("--until needs a log with times, and this one has none")
        elif (test_after := parse_moment(until, "until")) < (first := int(log.times.min())):
            raise InputError(f"--until {until} is before the log's first event, at {show_moment(first)}")
        past = log.times[log.times <= test_after]
        periods = cls(_cut(past, 8 / 9), int(past.max()), log.timed)
        active = int(periods._held_out(log).sum())
        return replace(periods, validation_users=min(users_to_validate(active, 4), most_users))

    @classmethod
    def of(cls, bundle: Bundle, log: Impressions) -> "Periods":
        if "periods" not in bundle.training:
            raise InputError(f"model {bundle.version} does not say which events it was trained on")
        periods = cls(**bundle.training["periods"])
        if periods.timed != log.timed:
            had, has = ("had", "none") if periods.timed else ("had no", "them")
            raise InputError(f"the log that the bundle was trained on {had} times, and this one has {has}")
        return periods

    def training(self, log: Impressions) -> Impressions:
        ends = np.where(self._held_out(log), self.validate_after, self.test_after)
        return _with_both_labels(log.take((log.times <= ends[log.users]) & (log.items >= 0)), "training")

    def training_part(self, events: Histories, log: Impressions) -> Histories:
        """Of the log's `events` or its `clicks`."""
        ends = (events.until(time).ends for time in (self.validate_after, self.test_after))
        return replace(events, ends=np.where(self._held_out(log), *ends))

    def validation(self, log: Impressions, most_users: int) -> Impressions:
        users = sample_users(log.events, np.flatnonzero(self._held_out(log)), most_users)
        return _with_both_labels(log.take(self._in_validation(log) & np.isin(log.users, users)), "validation")

    def _in_validation(self, log: Impressions) -> NDArray[np.bool_]:
        return (log.times > self.validate_after) & (log.times <= self.test_after)

    def _held_out(self, log: Impressions) -> NDArray[np.bool_]:
        """For each user, whether their impressions in the validation period are kept from training."""
        active = np.unique(log.users[self._in_validation(log)])
        users = sample_users(log.events, active, self.validation_users or len(active))
        return np.isin(np.arange(len(log.events.user_ids)), users)

    def test(self, log: Impressions) -> Impressions:
        return _with_both_labels(log.take(log.times > self.test_after), "test")


def _cut(times: NDArray[np.int64], share: float) -> int:
    """The time that ends about `share` of the impressions, and leaves some after it."""
    earlier = times[times < times.max(initial=0)]
    if not len(earlier):
        raise InputError(
            "the log has too few distinct times to split; pass --time-col none to split it by its rows' order"
        )
    return int(min(np.quantile(times, share, method="lower"), earlier.max()))


def _with_both_labels(log: Impressions, period: str) -> Impressions:
    if not 0 < (clicks := int(log.clicked.sum())) < len(log):
        raise InputError(
            f"the {period} period has {len(log):,} impressions, of which {clicks:,} are clicks; "
            "it needs both clicks and others"
        )
    return log
