"""Stored events, as a click model that counts non-clicks reads them."""

from collections.abc import Iterable
from dataclasses import replace

from ckv_models.bundle import Bundle
from ckv_models.click_outcomes import Outcome
from ckv_server.engine.pasts import Token
from ckv_store.base import Store
from ckv_store.events import Action, Event, Tail


class OutcomeReader:
    def __init__(self, bundle: Bundle) -> None:
        self._index, self._rules = bundle.item_index, bundle.rules
        self._tracked = bundle.model.get_buffer("tracked").cpu().numpy()

    def _outcome(self, item_id: str, event_type: str) -> Outcome | None:
        """None for an event that enters no history."""
        if item_id not in self._index:
            return None
        if (clicked := self._rules.clicked(event_type)) is None:
            return Outcome.UNLABELLED if self._rules.counts(event_type) else None
        if clicked:
            return Outcome.CLICKED
        return Outcome.PASSED_OVER if self._tracked[self._index[item_id]] else None

    def tokens(self, events: Iterable[Action | Event]) -> list[Token]:
        return [
            (event.time or 0, outcome * len(self._index) + self._index[event.item_id])
            for event in events
            if (outcome := self._outcome(event.item_id, event.event_type)) is not None
        ]

    def tail(self, store: Store, user_id: str, count: int) -> Tail:
        """Its items are the seen ones, which leaves out those that were only passed over."""
        seen = set()

        def counts(item_id: str, event_type: str) -> bool:
            outcome = self._outcome(item_id, event_type)
            if outcome not in (None, Outcome.PASSED_OVER):
                seen.add(item_id)
            return outcome is not None

        tail = store.tail(user_id, count, counts)
        return replace(tail, item_ids=[item_id for item_id in tail.item_ids if item_id in seen])
