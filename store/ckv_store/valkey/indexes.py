"""Finding users through the partitions' indexes, which, unlike SCAN, miss nobody while slots move."""

from collections.abc import Iterator

from ckv_store.valkey.keys import PARTITIONS, Layout, User
from ckv_store.valkey.shards import Command, Shards

_PARTITIONS_AT_ONCE = 32
_USERS_AT_ONCE = 1000


def listed_users(shards: Shards, layout: Layout, index: str, until: int | str) -> Iterator[list[User]]:
    """`users` lists everybody by their oldest event, and `idle` load-test users by their last write."""
    for first in range(0, PARTITIONS, _PARTITIONS_AT_ONCE):
        group = layout.partitions[first : first + _PARTITIONS_AT_ONCE]
        for marks in shards.run(
            [Command(p.slot, ("ZRANGE", p.key(index), "-inf", until, "BYSCORE")) for p in group]
        ):
            if marks:
                yield [layout.user(bytes.fromhex(mark.decode())) for mark in marks]


def named_users(shards: Shards, layout: Layout) -> Iterator[tuple[User, str]]:
    for users in listed_users(shards, layout, "users", "+inf"):
        yield from with_ids(shards, users)


def with_ids(shards: Shards, users: list[User]) -> Iterator[tuple[User, str]]:
    """Leaves out those who have no events."""
    for first in range(0, len(users), _USERS_AT_ONCE):
        group = users[first : first + _USERS_AT_ONCE]
        names = shards.run([Command(user.slot, ("HGET", user.key("head"), "id")) for user in group])
        yield from (
            (user, name.decode()) for user, name in zip(group, names, strict=True) if name is not None
        )
