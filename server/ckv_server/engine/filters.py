"""What a request asks of a search, what it gets back, and filtering and boosting on the host."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ckv_kernels.cpu.search import COLUMNS, best_listed
from ckv_kernels.cpu.select import first_eligible, merge
from ckv_models.content import Candidates, ContentModel

Items = NDArray[np.int32]
Sorted = TypeVar("Sorted", Items, NDArray[np.int64])
NO_ITEMS: Items = np.empty(0, np.int32)
NO_TRAIL: NDArray[np.uint32] = np.empty(0, np.uint32)
_NO_BOOSTS, _NO_AMOUNTS = np.empty((0, 2), np.int64), np.empty(0, np.float32)

Boosts = Sequence[tuple[Items, float]]
"""Items, and what to add to each one's score. An item may be in several."""


class NewItems(NamedTuple):
    """A catalogue's items that the bundle lacks. Their numbers follow the bundle's."""

    first: int
    candidates: Candidates
    model: ContentModel


class Filter(NamedTuple):
    """Each array is sorted, without repeats. `allowed` None allows everything."""

    k: int
    seen: Items = NO_ITEMS
    excluded: Items = NO_ITEMS
    allowed: Items | None = None
    context: Mapping[str, str] | None = None  # The request's, for a click model.
    boosts: Boosts = ()
    # The rest filters nothing, and is what scoring needs beside the user's vector.
    trail: NDArray[np.uint32] = NO_TRAIL
    unknown: Items = NO_ITEMS  # Today's number for each of the user's items that the encoder lacks.
    new: NewItems | None = None
    recent: Items = NO_ITEMS  # The user's newest known items, with which to compare new ones.


class Ranking(NamedTuple):
    """Best first. It is shorter than k only when too few items pass the filter."""

    items: NDArray[np.int64]
    scores: NDArray[np.float32]


class Packed(NamedTuple):
    """A batch's filters as `ckv_kernels.cpu.search` describes them."""

    requests: NDArray[np.int64]
    lists: list[Items]  # Yet to be joined.
    boosts: NDArray[np.int64]
    amounts: NDArray[np.float32]


def pack(filters: Sequence[Filter]) -> Packed:
    """A list that several filters share, such as the hidden items, is copied once."""
    lists: list[Items] = []
    requests: list[int] = []
    size = 0
    places: dict[int, tuple[int, int]] = {}
    shared: dict[tuple[int, int, int], tuple[int, ...]] = {}
    boosts: list[tuple[int, int]] = []
    amounts: list[float] = []
    for wanted in filters:
        k, seen, excluded, allowed, _, raised = wanted[:6]
        if (rest := shared.get(key := (id(excluded), id(allowed), id(raised)))) is None:
            for items in (excluded, allowed, *(members for members, _ in raised)):
                if items is not None and id(items) not in places:
                    places[id(items)] = size, (size := size + len(items))
                    lists.append(items)
            own = (-1, -1) if allowed is None else places[id(allowed)]
            rest = shared[key] = *places[id(excluded)], *own, len(boosts), len(boosts) + len(raised)
            for members, amount in raised:
                boosts.append(places[id(members)])
                amounts.append(amount)
        lists.append(seen)
        requests += (k, size, size := size + len(seen), *rest)
    table = np.frombuffer(array("q", requests), np.int64).reshape(-1, COLUMNS)
    if not boosts:
        return Packed(table, lists, _NO_BOOSTS, _NO_AMOUNTS)
    return Packed(table, lists, np.array(boosts, np.int64), np.array(amounts, np.float32))


def union(first: Sorted, second: Sorted) -> Sorted:
    """Of sorted arrays without repeats, as are the results here."""
    if len(first) < len(second):
        first, second = second, first
    if not len(second):
        return first
    extra = second[~among(second, first)]
    return np.insert(first, np.searchsorted(first, extra), extra)


def intersection(first: Items, second: Items) -> Items:
    fewer, more = sorted((first, second), key=len)
    return fewer[among(fewer, more)]


def among(items: NDArray[np.integer], ordered: NDArray[np.integer]) -> NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(items), bool)
    return (
        ordered.take(np.searchsorted(ordered, items.astype(ordered.dtype, copy=False)), mode="clip") == items
    )


def within(items: Items, first: int, stop: int) -> Items:
    return items[slice(*np.searchsorted(items, np.array((first, stop), items.dtype)))]


def boosted(items: NDArray[np.integer], scores: NDArray[np.float32], boosts: Boosts) -> NDArray[np.float32]:
    for members, amount in boosts:
        scores = np.where(among(items, members), scores + np.float32(amount), scores)
    return scores


def rank(items: NDArray[np.integer], scores: NDArray[np.float32]) -> Ranking:
    order = np.argsort(-scores, kind="stable")
    return Ranking(items[order].astype(np.int64), scores[order])


def keep(items: NDArray[np.int64], scores: NDArray[np.float32], wanted: Filter) -> Ranking:
    """The first of a ranking that pass."""
    return Ranking(*first_eligible(items, scores, *_for_kernels(wanted)))


def best_of(items: NDArray[np.integer], scores: NDArray[np.float32], wanted: Filter) -> Ranking:
    """Of items in any order, with their scores before any boost."""
    scores = np.ascontiguousarray(boosted(items, scores, wanted.boosts), np.float32)
    return Ranking(*best_listed(items.astype(np.int32, copy=False), scores, *_for_kernels(wanted)))


def _for_kernels(wanted: Filter) -> tuple[int, Items, Items, bool, Items]:
    k, seen, excluded, allowed = wanted[:4]
    return k, seen, excluded, allowed is not None, NO_ITEMS if allowed is None else allowed


def merged(first: Ranking, second: Ranking, k: int) -> Ranking:
    """An item that both list keeps its higher score."""
    return Ranking(*merge(*first, *second, k))
