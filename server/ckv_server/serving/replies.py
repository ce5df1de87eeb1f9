"""From a request's filters to named items: the bundle's, the catalogue's new ones, and the user's own."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ckv_models.content import PAST_EVENTS
from ckv_models.trail import GAP_BITS
from ckv_server.engine.core import Engine
from ckv_server.engine.filters import NO_ITEMS, Filter, Items, Ranking, intersection, union
from ckv_server.engine.new_items import with_new_items, with_scores
from ckv_server.engine.retrieval import ItemSearch
from ckv_server.engine.state import UserState
from ckv_server.errors import NotFound
from ckv_server.serving.catalogue import Catalogue
from ckv_server.serving.item_bytes import ItemBytes, of_named
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.tag_limits import Search, Walk, walk_down

Named = tuple[list[str], list[float]]
Asked = tuple[RecommendParams, Sequence[str]]
"""A request, and the ids of its user's items that the encoder lacks."""

_UNLISTED = 1 << 30  # Within one request, the first number of the user's own items that have no other.


class Replies:
    def __init__(self, engine: Engine, catalogue: Catalogue) -> None:
        self._engine, self._catalogue, self._config = engine, catalogue, engine.config
        self._bytes = ItemBytes(engine.bundle.item_ids)
        self._scores_unknown = bool(
            engine.config.outputs or engine.config.own_new_items or engine.bundle.content
        )

    def filter(self, wanted: RecommendParams, user: UserState, include_seen: bool) -> Filter:
        """Every reply's items pass through here, whichever search finds them."""
        found = self._filter(wanted, NO_ITEMS if include_seen else user.seen)
        if self._scores_unknown and user.past.unknown:
            found = self._with_unknown(found, wanted, user.past.unknown, include_seen)
        if user.past.trail:
            found = found._replace(trail=user.trail)
        return found._replace(recent=self._recent(user)) if found.new else found

    def best(self, vectors: Tensor, filters: Sequence[Filter], asked: Sequence[Asked]) -> list[Ranking]:
        return self._limited(partial(self._best, vectors), filters, asked)

    def popular(self, wanted: Filter, asked: Asked) -> Ranking:
        return self._limited(lambda _, filters: [self._popular(*filters)], [wanted], [asked])[0]

    def _best(self, vectors: Tensor, rows: list[int] | None, filters: Sequence[Filter]) -> list[Ranking]:
        vectors = vectors if rows is None else vectors[rows]
        rankings = self._engine.search.search(vectors, filters)
        return with_new_items(rankings, vectors, filters) if self._engine.bundle.content else rankings

    def _popular(self, wanted: Filter) -> Ranking:
        """New items have had no events, so they come last."""
        ranking, new = self._engine.search.popular(wanted), wanted.new
        if not new or (len(ranking.items) == wanted.k and not wanted.boosts):
            return ranking
        return with_scores(ranking, new, torch.zeros(len(new.candidates.terms)), wanted)

    def _limited(self, search: Search, filters: Sequence[Filter], asked: Sequence[Asked]) -> list[Ranking]:
        if not any(wanted.max_per_tag for wanted, _ in asked):
            return search(None, filters)
        masks = self._catalogue.masks
        walks = {
            row: Walk(masks, wanted.max_per_tag, filters[row], partial(self._ids, unknown=unknown))
            for row, (wanted, unknown) in enumerate(asked)
            if wanted.max_per_tag
        }
        return walk_down(search, filters, walks)

    def _ids(self, items: list[int], unknown: Sequence[str]) -> list[str]:
        item_ids = self._catalogue.item_ids
        if not unknown:
            return [item_ids[item] for item in items]
        return [item_ids[n] if n < _UNLISTED else unknown[n - _UNLISTED] for n in items]

    def named(self, ranking: Ranking, unknown: Sequence[str] = ()) -> Named:
        return self._ids(ranking.items.tolist(), unknown), ranking.scores.tolist()

    def packed(self, ranking: Ranking, unknown: Sequence[str]) -> bytes:
        """As a `RecommendResponse` of those items alone."""
        known = self._bytes.of(ranking)
        return of_named(*self.named(ranking, unknown)) if known is None else known

    def tags(self, item_ids: Iterable[str]) -> list[Sequence[str]]:
        return [self._catalogue.listing(item_id).tags for item_id in item_ids]

    def unlisted(self, items: np.ndarray, unknown: Sequence[str]) -> tuple[str, ...]:
        """The ids of those items of a reply whose numbers mean nothing outside it."""
        return tuple(unknown[n - _UNLISTED] for n in items[items >= _UNLISTED].tolist())

    def unscored(self, wanted: RecommendParams, scored: Sequence[str]) -> list[str]:
        """The candidates that have no score and pass the filters, in the order given."""
        index, left_out = self._catalogue.index, {*wanted.exclude, *scored}
        unknown = (item_id for item_id in wanted.allow or () if item_id not in index)
        passing = [i for i in unknown if i not in left_out and self._catalogue.passes(i, wanted.tags)]
        if not (passing and wanted.max_per_tag):
            return passing
        within = self._catalogue.masks.tags.within(wanted.max_per_tag, [*scored, *passing])
        return [item_id for item_id in within if item_id not in left_out]

    @torch.inference_mode()
    def similar(self, item_id: str, wanted: RecommendParams) -> Named:
        """One thread at a time may call it."""
        number = self._catalogue.index.get(item_id, _UNLISTED)
        found, (vectors, search) = self._filter(wanted, np.array([number], np.int32)), self._by_cosine
        later = found.new.model.directions(found.new.candidates) if found.new else vectors[:0]
        if number >= len(vectors) + len(later):
            raise NotFound("the model does not know this item")
        query = vectors[number] if number < len(vectors) else later[number - len(vectors)].to(vectors)

        def nearest(_: object, filters: Sequence[Filter]) -> list[Ranking]:
            [ranking] = search.search(query[None], filters)
            new = found.new
            return [with_scores(ranking, new, later @ query.float().cpu(), *filters) if new else ranking]

        return self.named(self._limited(nearest, [found], [(wanted, ())])[0])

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
        boosts = masks.boosts(wanted.boosts) if wanted.boosts else ()
        return Filter(wanted.k, seen, excluded, allowed, wanted.context, boosts, new=masks.new)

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
        excluded_numbers = np.concatenate((found.excluded, own[unlisted[~passes]]))
        tags = self.tags(map(unknown.__getitem__, unlisted.tolist())) if wanted.boosts else []
        raised = [
            (own[unlisted[np.array([tag in each for each in tags], bool)]], add) for tag, add in wanted.boosts
        ]
        boosts = (*found.boosts, *(boost for boost in raised if len(boost[0])))
        return found._replace(unknown=own, allowed=allowed, excluded=excluded_numbers, boosts=boosts)

    def _recent(self, user: UserState) -> Items:
        if not self._config.history:
            return np.array(user.recent, np.int32) % self._config.items
        items = (user.trail[-PAST_EVENTS:] >> GAP_BITS).astype(np.int32) // self._config.type_count
        return items[items < self._config.items]

    def _numbers(self, item_ids: Iterable[str]) -> Items:
        """Sorted, without repeats or unknown items."""
        index = self._catalogue.index
        known = {index[item_id] for item_id in item_ids if item_id in index}
        return np.array(sorted(known), np.int32) if known else NO_ITEMS
