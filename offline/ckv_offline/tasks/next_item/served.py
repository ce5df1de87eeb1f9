"""Answers cases as a server would: the encoder skips unknown items, and no history means popular items."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Cases, Histories
from ckv_offline.data.moments import show_moment
from ckv_offline.data.splits import Holdout
from ckv_offline.tasks.next_item.new_items import with_new_items
from ckv_offline.tasks.next_item.ranking import Ranks, has_known_events, popularity_ranks, ranks_by

log = logging.getLogger(__name__)


class Served:
    def __init__(
        self,
        bundle: Bundle,
        cases: Cases,
        device: torch.device,
        order: Histories | None = None,
    ) -> None:
        """`order` is the cases' log, if the bundle reads each visit's events in another order."""
        self._bundle, self._model, self._log = bundle, bundle.model.to(device), order or cases.histories
        targets = cases.targets
        if self._log.visits and not np.array_equal(self._log.items, cases.histories.items):
            targets = self._log.visit_order()[targets]
        log, self._added = with_new_items(bundle, self._log)
        self._cases = Cases(replace(log, targets=()), cases.users, targets)
        outputs = len(bundle.item_ids) + (len(self._added.item_ids) if self._added else 0)
        self.known = log.items[targets] < len(bundle.item_ids)
        self.scorable = log.items[targets] < outputs
        self._unknown_events = int((log.items >= bundle.config.items).sum())
        if self._unknown_events == len(log.items):
            raise InputError(f"nothing to evaluate: model {bundle.version} knows none of the log's items")

    def popular(self) -> Ranks:
        """By the items' training events."""
        return self._ranks(self._bundle.popularity, np.zeros(len(self._cases), bool), None)

    def ranks(self, context: int | None = None) -> Ranks:
        cases = self._cases
        warm = has_known_events(self._model, cases.histories, cases.starts, cases.ends)
        return self._ranks(self._bundle.fallback, warm, context)

    def _ranks(self, popularity: Tensor, warm: np.ndarray, context: int | None) -> Ranks:
        include_seen = self._bundle.rules.include_seen
        ranks = torch.full((2, len(warm)), torch.inf, dtype=torch.float64)
        if warm.any():
            found = ranks_by(self._model, self._cases.take(warm), include_seen, context, self._added)
            ranks[:, warm] = torch.stack(found)
        if not warm.all():
            ranks[:, ~warm] = torch.stack(popularity_ranks(popularity, self._cases.take(~warm), include_seen))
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
