"""Answers cases as a server would: unknown items are skipped, and no history means popular items."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Cases, Histories
from ckv_offline.data.moments import show_moment
from ckv_offline.data.splits import Holdout
from ckv_offline.tasks.next_item.ranking import Ranks, popularity_ranks, ranks_by

log = logging.getLogger(__name__)


class Served:
    def __init__(
        self, bundle: Bundle, cases: Cases, device: torch.device, order: Histories | None = None
    ) -> None:
        """`order` is the cases' log, if the bundle reads each visit's events in another order."""
        self._bundle, self._model, self._log = bundle, bundle.model.to(device), order or cases.histories
        targets = cases.targets
        if self._log.visits and not np.array_equal(self._log.items, cases.histories.items):
            targets = self._log.visit_order()[targets]
        known = np.array([item in bundle.item_index for item in self._log.item_ids])[self._log.items]
        self.scorable = known[targets]
        self._unknown_events = int((~known).sum())
        if not known.any():
            raise InputError(f"nothing to evaluate: model {bundle.version} knows none of the log's items")
        self._cases = Cases(
            self._log.known_to(bundle.item_index),
            cases.users[self.scorable],
            np.cumsum(known)[targets[self.scorable]] - 1,
        )

    def popular(self) -> Ranks:
        """By the items' training events."""
        return self._ranks(self._bundle.popularity, np.zeros(len(self._cases), bool), None)

    def ranks(self, context: int | None = None) -> Ranks:
        return self._ranks(self._bundle.fallback, self._cases.ends > self._cases.starts, context)

    def _ranks(self, popularity: Tensor, warm: np.ndarray, context: int | None) -> Ranks:
        include_seen, places = self._bundle.rules.include_seen, np.flatnonzero(self.scorable)
        ranks = torch.full((2, len(self.scorable)), torch.inf, dtype=torch.float64)
        if warm.any():
            ranks[:, places[warm]] = torch.stack(
                ranks_by(self._model, self._cases.take(warm), include_seen, context)
            )
        if not warm.all():
            ranks[:, places[~warm]] = torch.stack(
                popularity_ranks(popularity, self._cases.take(~warm), include_seen)
            )
        return Ranks(*ranks)

    def facts(self, name: str, after: int | None) -> dict[str, Any]:
        if seen := self._may_have_seen(after):
            log.warning(f"warning: {name} {seen}, so its figures may be too high")
        return {
            "model_version": self._bundle.version,
            "unknown_item_events": self._unknown_events,
            "unknown_targets": int((~self.scorable).sum()),
            "trained_on_test": bool(seen),
        }

    def _may_have_seen(self, after: int | None) -> str | None:
        record = self._bundle.training
        if after is not None:
            last = record.get("last_time")
            if last is None:
                return "does not say when its training events end"
            return f"was trained on the test period, up to {show_moment(last)}" if last > after else None
        if record.get("events") != self._log.fingerprint():
            return "was trained on another log, which may have held these last events"
        if self._log.visits and not self._bundle.config.visits:
            return "was trained on all but two events of users' last visits"
        if Holdout.of(self._bundle).kind == "time" or "warm_start" in record:
            return "was trained on users' last events"
        return None
