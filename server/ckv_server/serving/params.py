"""What a request asks of the items in its reply."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Tags(NamedTuple):
    any_of: frozenset[str]
    all_of: frozenset[str]
    none_of: frozenset[str]


TagLimits = tuple[tuple[str, int], ...]
"""Prefixes, and the most items for each tag that starts with one."""

TagBoosts = tuple[tuple[str, float], ...]


class RecommendParams(NamedTuple):
    k: int
    exclude: Sequence[str] = ()
    allow: Sequence[str] | None = None
    tags: Tags | None = None
    context: Mapping[str, str] | None = None
    max_per_tag: TagLimits = ()
    boosts: TagBoosts = ()
    include_tags: bool = False
