"""Everything that a swap replaces at once: the engine, its cache, and the meaning of item numbers."""

from collections.abc import Iterable, Sequence

from ckv_models.rules import plain_type
from ckv_server.engine.core import Engine
from ckv_server.engine.encoder import History
from ckv_server.engine.pasts import Arrival, UnknownEvent, known_only
from ckv_server.serving.catalogue import Catalogue
from ckv_server.serving.click_events import OutcomeReader
from ckv_server.serving.replies import Replies
from ckv_store.base import Store
from ckv_store.events import MAX_ID_BYTES, Action, Event

_VISIT_MARGIN = 256


class ServedModel:
    """Its own methods never touch the cache, so any thread may call them."""

    def __init__(self, engine: Engine, store: Store, cache_bytes: int = 0) -> None:
        self.cache_bytes = cache_bytes  # What its engine was given.
        self.engine, self.bundle, self.version = engine, engine.bundle, engine.bundle.version
        self.encoder_version = self.bundle.encoder_version
        self.index = self.bundle.item_index
        self.catalogue = Catalogue(store, self.bundle)
        self.replies = Replies(engine, self.catalogue)
        self._store = store
        self._outcomes = OutcomeReader(self.bundle) if engine.config.non_clicks else None
        self._types = {name: number for number, name in enumerate(engine.config.types or (), 1)}

    @property
    def item_sizes(self) -> tuple[int, int, int]:
        """The most items that a reply can have, and the most bytes of an item's id and of its tags."""
        config, items = self.engine.config, len(self.catalogue.item_ids)
        if config.own_new_items:
            return items + (config.history or 0), MAX_ID_BYTES, self.catalogue.most_tag_bytes
        return items, self.catalogue.longest_id, self.catalogue.most_tag_bytes

    def counts(self, item_id: str, event_type: str) -> bool:
        """A click model has no use for an item that it lacks."""
        return (item_id in self.index or not self.engine.config.click) and self.bundle.rules.counts(
            event_type
        )

    def reads_type(self, event_type: str) -> bool:
        rules = self.bundle.rules
        return rules.counts(event_type) or (bool(self._outcomes) and rules.clicked(event_type) is not None)

    def tokens(self, events: Iterable[Action | Event]) -> Sequence[Arrival]:
        if self._outcomes:
            return self._outcomes.tokens(events)
        found: list[Arrival] = []
        for event in events:
            if self.counts(event.item_id, event.event_type):
                kind = self._types.get(plain_type(event.event_type), 0) if self._types else 0
                if (item := self.index.get(event.item_id)) is None:
                    found.append(UnknownEvent(event.time or 0, event.item_id, kind))
                else:
                    found.append((event.time or 0, kind * len(self.index) + item))
        return found

    def read_user(self, user_id: str) -> History:
        reach, visits = self.engine.encoder.reach, bool(self.bundle.config.visits)
        count = reach + reach // 16 + _VISIT_MARGIN * visits  # Some may be of unknown items.
        while True:
            if self._outcomes:
                tail = self._outcomes.tail(self._store, user_id, count)
            else:
                tail = self._store.tail(user_id, count, self.counts)
            known = known_only(tokens := self.tokens(tail.actions))
            # Which events of a visit come last depends on all of them, so the oldest must be whole.
            if len(tail.actions) < count or (
                len(known) >= reach and (not visits or tokens[0][0] < known[-reach][0])
            ):
                return History(tail.history_version, tokens, [self.index.get(i, i) for i in tail.item_ids])
            count *= 3

    def read_session(self, session: Iterable[Event]) -> History:
        tokens = sorted(self.tokens(session), key=lambda token: token[0])
        return History(None, tokens, [item for _, item in self.engine.seen(known_only(tokens))])
