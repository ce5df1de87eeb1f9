"""Keyed hashes, which name what was deleted without holding it. Both stores use the same ones."""

import hashlib

from ckv_store.events import SEPARATOR, sortable

NEVER = -(2**62)
"""A time before any event's."""

SOME_EVENTS = NEVER + 1
"""The time on the tombstone of a user who has had only single events deleted."""

FOREVER = 2**62


class Marks:
    """All of one user's marks begin with the same two bytes, so a cluster can keep them together."""

    def __init__(self, key: bytes) -> None:
        self.key = key

    def user(self, user_id: str) -> bytes:
        return hashlib.blake2b(user_id.encode(), digest_size=16, key=self.key).digest()

    def salt(self, user_id: str) -> bytes:
        """Keys the marks of this user's events. Only a merge stores it, as the account's data."""
        secret = hashlib.blake2b(user_id.encode(), digest_size=16, key=self.key, person=b"events").digest()
        return (self.user(user_id)[:2] + secret).hex().encode()


def id_mark(salt: bytes, event_id: str) -> bytes:
    return _event_mark(salt, event_id.encode())


def content_mark(salt: bytes, item_id: str, given_time: int, event_type: str) -> bytes:
    """Recognises a dated event that is sent again without an id."""
    parts = (b"", sortable(given_time) + item_id.encode(), event_type.encode())
    return _event_mark(salt, SEPARATOR.join(parts))


def event_marks(
    salt: bytes, event_id: str, item_id: str, given_time: int | None, event_type: str
) -> list[bytes]:
    by_content = [] if given_time is None else [content_mark(salt, item_id, given_time, event_type)]
    return [id_mark(salt, event_id), *by_content]


def _event_mark(salt: bytes, identity: bytes) -> bytes:
    """SHA-1 is the only hash that a Valkey script has."""
    return bytes.fromhex(salt[:4].decode()) + hashlib.sha1(salt + identity).digest()[:14]
