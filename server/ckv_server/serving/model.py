"""Everything that a swap replaces at once: the engine, its cache, and the meaning of item numbers."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch

from ckv_server.engine.core import Engine
from ckv_server.engine.encoder import History
from ckv_server.engine.retrieval import NO_ITEMS, Filter, Items, ItemSearch, Ranking
from ckv_server.engine.state import Token
from ckv_server.errors import NotFound
from ckv_server.serving.catalogue import Catalogue, intersection, union
from ckv_server.serving.click_events import OutcomeReader
from ckv_server.serving.params import RecommendParams
from ckv_store.base import Store
from ckv_store.events import Action, Event

_VISIT_MARGIN = 256


class ServedModel:
    """Its own methods never touch the cache, so any thread may call them."""

    def __init__(self, engine: Engine, store: Store) -> None:
        self.engine, self.bundle, self.version = engine, engine.bundle, engine.bundle.version
        self.encoder_version = self.bundle.encoder_version
        self.index = self.bundle.item_index
        self.item_sizes = len(self.index), max(len(item_id.encode()) for item_id in self.index)
        self.catalogue = Catalogue(store, self.index)
        self._store = store
        self._outcomes = OutcomeReader(self.bundle) if engine.config.non_clicks else None

    def counts(self, item_id: str, event_type: str) -> bool:
        return item_id in self.index and self.bundle.rules.counts(event_type)

    def reads_type(self, event_type: str) -> bool:
        rules = self.bundle.rules
        return rules.counts(event_type) or (bool(self._outcomes) and rules.clicked(event_type) is not None)

    def tokens(self, events: Iterable[Action | Event]) -> list[Token]:
        if self._outcomes:
            return self._outcomes.tokens(events)
        return [(e.time or 0, self.index[e.item_id]) for e in events if self.counts(e.item_id, e.event_type)]

    def read_user(self, user_id: str) -> History:
        encoder, visits = self.engine.encoder, bool(self.bundle.config.visits)
        count = reach = encoder.reach
        while True:
            count += _VISIT_MARGIN * visits
            if self._outcomes:
                tail = self._outcomes.tail(self._store, user_id, count)
            else:
                tail = self._store.tail(user_id, count, self.counts)
            # Which events of a visit come last depends on all of them, so the oldest must be whole.
            if not visits or len(tail.actions) < count or tail.actions[0].time < tail.actions[-reach].time:
                break
            count *= 2
        return History(tail.history_version, self.tokens(tail.actions), self._numbers(tail.item_ids).tolist())

    def read_session(self, session: Iterable[Event]) -> History:
        tokens = sorted(self.tokens(session), key=lambda token: token[0])
        return History(None, tokens, [item for _, item in self.engine.seen(tokens)])

    def filter(self, wanted: RecommendParams, seen: Items) -> Filter:
        """Every reply's items pass through here, whichever search finds them."""
        excluded, allowed = (
            self.catalogue.under(wanted.tags) if wanted.tags else (self.catalogue.hidden, None)
        )
        if wanted.exclude:
            excluded = union(excluded, self._numbers(wanted.exclude))
        if wanted.allow is not None:
            listed = self._numbers(wanted.allow)
            allowed = listed if allowed is None else intersection(allowed, listed)
        return Filter(wanted.k, seen, excluded, allowed, wanted.context)

    def unknown_candidates(self, wanted: RecommendParams) -> list[str]:
        """Those that pass the filters, in the order given."""
        excluded = set(wanted.exclude)
        unknown = (item_id for item_id in wanted.allow or () if item_id not in self.index)
        return [i for i in unknown if i not in excluded and self.catalogue.passes(i, wanted.tags)]

    def named(self, ranking: Ranking) -> tuple[list[str], list[float]]:
        item_ids = self.bundle.item_ids
        return [item_ids[item] for item in ranking.items.tolist()], ranking.scores.tolist()

    def similar(self, item_id: str, wanted: RecommendParams) -> tuple[list[str], list[float]]:
        """One thread at a time may call it."""
        if (number := self.index.get(item_id)) is None:
            raise NotFound("the model does not know this item")
        vectors, search = self._by_cosine
        itself = np.array([number], np.int32)
        return self.named(search.search(vectors[number : number + 1], [self.filter(wanted, itself)])[0])

    @cached_property
    def _by_cosine(self) -> tuple[torch.Tensor, ItemSearch]:
        """Made on first use, since it is another copy of the item vectors."""
        model = self.engine.model
        items = torch.arange(model.config.items, device=model.device)
        vectors = torch.nn.functional.normalize(model.embed(items), dim=1)
        return vectors, ItemSearch(vectors, self.bundle.popularity)

    def _numbers(self, item_ids: Iterable[str]) -> Items:
        """Sorted, without repeats or unknown items."""
        index = self.index
        known = {index[item_id] for item_id in item_ids if item_id in index}
        return np.array(sorted(known), np.int32) if known else NO_ITEMS
