"""From a request's filters to named items: the bundle's, the catalogue's new ones, and the user's own."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ckv_models.content import PAST_EVENTS
from ckv_models.trail import GAP_BITS
from ckv_server.engine.core import Encoded, Engine
from ckv_server.engine.new_items import with_new_items, with_scores
from ckv_server.engine.retrieval import NO_ITEMS, Filter, Items, ItemSearch, Ranking
from ckv_server.errors import NotFound
from ckv_server.serving.catalogue import Catalogue, intersection, union
from ckv_server.serving.params import RecommendParams

Named = tuple[list[str], list[float]]

_UNLISTED = 1 << 30  # Within one request, the first number of the user's own items that have no other.


class Replies:
    def __init__(self, engine: Engine, catalogue: Catalogue) -> None:
        self._engine, self._catalogue, self._config = engine, catalogue, engine.config
        self._scores_unknown = bool(
            engine.config.outputs or engine.config.own_new_items or engine.bundle.content
        )

    def filter(self, wanted: RecommendParams, user: Encoded, include_seen: bool) -> Filter:
        """Every reply's items pass through here, whichever search finds them."""
        found = self._filter(wanted, NO_ITEMS if include_seen else user.seen)
        if self._scores_unknown and user.past.unknown:
            found = self._with_unknown(found, wanted, user.past.unknown, include_seen)
        if user.past.trail:
            found = found._replace(trail=user.trail)
        return found._replace(recent=self._recent(user)) if found.new else found

    def best(self, vectors: Tensor, filters: Sequence[Filter]) -> list[Ranking]:
        rankings = self._engine.search.search(vectors, filters)
        return with_new_items(rankings, vectors, filters) if self._engine.bundle.content else rankings

    def popular(self, wanted: Filter) -> Ranking:
        """New items have had no events, so they come last."""
        ranking, new = self._engine.search.popular(wanted), wanted.new
        if not new or len(ranking.items) == wanted.k:
            return ranking
        return with_scores(ranking, new, torch.zeros(len(new.candidates.terms)), wanted)

    def named(self, ranking: Ranking, unknown: Sequence[str] = ()) -> Named:
        item_ids, items = self._catalogue.item_ids, ranking.items.tolist()
        if not unknown:
            return [item_ids[item] for item in items], ranking.scores.tolist()
        return [
            item_ids[n] if n < _UNLISTED else unknown[n - _UNLISTED] for n in items
        ], ranking.scores.tolist()

    def unscored(self, wanted: RecommendParams, scored: Sequence[str]) -> list[str]:
        """The candidates that have no score and pass the filters, in the order given."""
        index, left_out = self._catalogue.index, {*wanted.exclude, *scored}
        unknown = (item_id for item_id in wanted.allow or () if item_id not in index)
        return [i for i in unknown if i not in left_out and self._catalogue.passes(i, wanted.tags)]

    @torch.inference_mode()
    def similar(self, item_id: str, wanted: RecommendParams) -> Named:
        """One thread at a time may call it."""
        number = self._catalogue.index.get(item_id, _UNLISTED)
        found, (vectors, search) = self._filter(wanted, np.array([number], np.int32)), self._by_cosine
        later = found.new.model.directions(found.new.candidates) if found.new else vectors[:0]
        if number >= len(vectors) + len(later):
            raise NotFound("the model does not know this item")
        query = vectors[number] if number < len(vectors) else later[number - len(vectors)].to(vectors)
        [ranking] = search.search(query[None], [found])
        return self.named(
            with_scores(ranking, found.new, later @ query.float().cpu(), found) if found.new else ranking
        )

    @cached_property
    def _by_cosine(self) -> tuple[Tensor, ItemSearch]:
        """Made on first use, since it is another copy of the item vectors."""
        model = self._engine.model
        items = torch.arange(model.config.items, device=model.device)
        vectors = model.output_head.item_vectors if model.config.outputs else model.embed(items)
        vectors = torch.nn.functional.normalize(vectors, dim=1)
        return vectors, ItemSearch(vectors, self._engine.bundle.popularity)

    def _filter(self, wanted: RecommendParams, seen: Items) -> Filter:
        masks = self._catalogue.masks
        excluded, allowed = masks.under(wanted.tags) if wanted.tags else (masks.hidden, None)
        if wanted.exclude:
            excluded = union(excluded, self._numbers(wanted.exclude))
        if wanted.allow is not None:
            listed = self._numbers(wanted.allow)
            allowed = listed if allowed is None else intersection(allowed, listed)
        return Filter(wanted.k, seen, excluded, allowed, wanted.context, new=masks.new)

    def _with_unknown(
        self, found: Filter, wanted: RecommendParams, unknown: Sequence[str], include_seen: bool
    ) -> Filter:
        index, new = self._catalogue.index, found.new
        own = np.array([index.get(item_id, _UNLISTED) for item_id in unknown], np.int32)
        unlisted = np.flatnonzero(
            own >= (new.first + len(new.candidates.terms) if new else self._config.output_items)
        )
        own[unlisted] = _UNLISTED + unlisted
        if not include_seen:
            return found._replace(unknown=own, seen=union(found.seen, np.sort(own)))
        if not self._config.own_new_items:
            return found
        # The masks have no numbers for these, so each is checked by its id.
        excluded, listed = set(wanted.exclude), None if wanted.allow is None else set(wanted.allow)
        passes = np.array(
            [
                item_id not in excluded
                and (listed is None or item_id in listed)
                and self._catalogue.passes(item_id, wanted.tags)
                for item_id in map(unknown.__getitem__, unlisted.tolist())
            ],
            bool,
        )
        allowed = None if found.allowed is None else np.concatenate((found.allowed, own[unlisted[passes]]))
        return found._replace(
            unknown=own, allowed=allowed, excluded=np.concatenate((found.excluded, own[unlisted[~passes]]))
        )

    def _recent(self, user: Encoded) -> Items:
        if not self._config.history:
            return np.array(user.recent, np.int32) % self._config.items
        items = (user.trail[-PAST_EVENTS:] >> GAP_BITS).astype(np.int32) // self._config.type_count
        return items[items < self._config.items]

    def _numbers(self, item_ids: Iterable[str]) -> Items:
        """Sorted, without repeats or unknown items."""
        index = self._catalogue.index
        known = {index[item_id] for item_id in item_ids if item_id in index}
        return np.array(sorted(known), np.int32) if known else NO_ITEMS
