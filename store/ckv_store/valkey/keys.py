"""The stored format: names of keys. A change here, in `records` or in the scripts needs a new version.

A user's mark is a keyed hash of their id, so no key's name holds an id. After `PREFIX:` come:

    {TAG}:MARK:head               the user's id, last sequence number and digest
    {TAG}:MARK:events, :ids       their events in history order, and each id's place there
    {TAG}:MARK:codes, :prompt     saved codes, the server's and vLLM's, which are disposable
    {TAG}:MARK:guests             the marks of the guests merged into them, and when
    {TAG}:MARK:outbox, :outgoing  a merge under way, which {shared}:merges lists
    {TAG}:MARK:receipt:TOKEN      for a week, the proof that a merge was delivered
    {TAG}:users, :idle            marks by oldest event, and load-test users' by last write
    {TAG}:tombstones              marks of deleted users, and of deleted or merged events
    {TAG}:witness                 a random value on each primary, which shows a loss of data
    {shared}:header               the version and the key of the marks; without it no user can be found
    {shared}:...                  the catalogue, the swap, models, recent deletions and the codes' ledgers

Version 2 adds `{shared}:items:titles`, `{shared}:items:vectors` and the keys of merges.
"""

from binascii import crc_hqx
from functools import cache
from itertools import count
from typing import NamedTuple

FIRST_VERSION, VERSION = 1, 2  # A store moves to 2 with its first title, vector or merge.
SLOTS = 16_384
PARTITIONS = 4096


class Partition(NamedTuple):
    """Keys that share a hash tag, and so a slot."""

    slot: int
    stem: str

    def key(self, name: str) -> str:
        return self.stem + name


class User(NamedTuple):
    slot: int
    mark: str
    keys: tuple[str, ...]  # In the order in which common.lua names them.

    def key(self, name: str) -> str:
        return self.keys[_USER_KEYS.index(name)]

    def beside(self, name: str) -> str:
        """A key that only merges use."""
        return self.keys[0].removesuffix(_USER_KEYS[0]) + name


_USER_KEYS = ("head", "events", "ids", "codes", "prompt")
_PARTITION_KEYS = ("users", "idle", "tombstones")


class Layout:
    """Users are spread over partitions by their marks. Each has an index, so nothing ever needs SCAN."""

    def __init__(self, prefix: str) -> None:
        self.partitions = [Partition(slot, f"{prefix}:{{{tag}}}:") for tag, slot in _tags()]
        self.shared = Partition(_slot("shared"), f"{prefix}:{{shared}}:")

    def partition(self, mark: bytes) -> Partition:
        return self.partitions[int.from_bytes(mark[:2]) % PARTITIONS]

    def user(self, mark: bytes) -> User:
        (slot, stem), name = self.partition(mark), mark.hex()
        own = [f"{stem}{name}:{key}" for key in _USER_KEYS]
        return User(slot, name, (*own, *(stem + key for key in _PARTITION_KEYS)))


@cache
def _tags() -> list[tuple[int, int]]:
    """For each run of four slots, the least number that hashes into it. So shards get even shares."""
    found: dict[int, tuple[int, int]] = {}
    tags = count()
    while len(found) < PARTITIONS:
        slot = _slot(str(tag := next(tags)))
        found.setdefault(slot * PARTITIONS // SLOTS, (tag, slot))
    return [found[number] for number in range(PARTITIONS)]


def _slot(tag: str) -> int:
    return crc_hqx(tag.encode(), 0) % SLOTS
