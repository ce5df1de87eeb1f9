"""Telling a log of baskets from one whose events merely share a time now and then."""

from typing import NamedTuple

import numpy as np

from ckv_offline.data.histories import Histories

_LEAST_TIED = 0.25
_LEAST_GAP_SECONDS = 1800


class Ties(NamedTuple):
    share: float  # Of the events that follow one of the same user's, those at its very time.
    gap_seconds: float  # The median, between a user's distinct times.

    @classmethod
    def of(cls, log: Histories) -> "Ties":
        positions = log.positions()
        following = positions[~np.isin(positions, log.starts[log.lengths > 0], kind="table")]
        gaps = log.times[following] - log.times[following - 1]
        return (
            cls(float((gaps == 0).mean()), float(np.median(gaps[gaps > 0])) / 1e6)
            if gaps.any()
            else cls(0, 0)
        )

    @property
    def are_baskets(self) -> bool:
        """Ratings that were entered in a burst tie often too, but the bursts are seconds apart."""
        return self.share >= _LEAST_TIED and self.gap_seconds >= _LEAST_GAP_SECONDS

    def describe(self) -> str:
        seconds = self.gap_seconds
        gap = f"{seconds / 3600:,.1f} hours" if seconds >= 3600 else f"{seconds:,.0f} seconds"
        return f"{self.share:.0%} of events share a time with the one before, and times are {gap} apart"
