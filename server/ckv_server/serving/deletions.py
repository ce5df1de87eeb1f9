"""Finds resident users by the keyed hashes that the store's list of deletions holds in place of ids."""

from collections import defaultdict
from collections.abc import Callable, Iterable


class MarkIndex:
    """It keeps only two bytes of each mark, so that a resident costs little more than one pointer."""

    def __init__(self, mark: Callable[[str], bytes]) -> None:
        self._mark = mark
        self._buckets: defaultdict[bytes, list[str]] = defaultdict(list)

    def add(self, user_id: str) -> None:
        if user_id not in (bucket := self._buckets[self._mark(user_id)[:2]]):
            bucket.append(user_id)

    def discard(self, user_id: str) -> None:
        key = self._mark(user_id)[:2]
        if user_id in (bucket := self._buckets.get(key, [])):
            bucket.remove(user_id)
            if not bucket:
                del self._buckets[key]

    def find(self, marks: Iterable[bytes]) -> list[str]:
        return [
            user_id
            for mark in marks
            for user_id in self._buckets.get(mark[:2], ())
            if self._mark(user_id) == mark
        ]
