"""Saved codes. Each lies beside its user's events, and one ledger for the whole store caps their total."""

from collections.abc import Sequence
from typing import NamedTuple

from ckv_store.events import SEPARATOR
from ckv_store.marks import FOREVER
from ckv_store.valkey import scripts
from ckv_store.valkey.keys import Layout, User
from ckv_store.valkey.shards import Command, Shards

_OVERHEAD_BYTES = 300  # The key, its expiry and its entries in the ledger.


class Offer(NamedTuple):
    user: User
    proof: int | str  # What the script needs to tell whether a deletion has voided them.
    model: str
    data: bytes


class CodeSpace:
    def __init__(self, shards: Shards, layout: Layout, name: str, script: scripts.Script) -> None:
        self._shards, self._layout, self._name, self._script = shards, layout, name, script

    def save(self, offers: Sequence[Offer], capacity_bytes: int) -> None:
        latest, ttl = {offer.user.mark: offer for offer in offers}, self._shards.address.codes_ttl
        dropped = self._reserve({m: len(o.data) + _OVERHEAD_BYTES for m, o in latest.items()}, capacity_bytes)
        self._shards.run(
            [
                self._script.of(user, proof, model.encode() + SEPARATOR + data, ttl)
                for user, proof, model, data in latest.values()
                if user.mark not in dropped
            ]
        )

    def load(self, users: Sequence[User], model: str) -> list[bytes | None]:
        """A shard that fails gives None, so that it costs the others' users no rebuild."""
        label = model.encode() + SEPARATOR
        values = self._shards.attempt([Command(user.slot, ("GET", user.key(self._name))) for user in users])
        return [v[len(label) :] if isinstance(v, bytes) and v.startswith(label) else None for v in values]

    def latest(self, count: int) -> list[User]:
        shared = self._layout.shared
        marks = self._shards.one(
            Command(shared.slot, ("ZRANGE", shared.key(f"{self._name}:ages"), 0, count - 1, "REV"))
        )
        return [self._layout.user(bytes.fromhex(mark.decode())) for mark in marks]

    def give_way(self) -> bool:
        """Drops the oldest if Valkey is short of memory. False if none went."""
        return bool(self._reserve({}, FOREVER))

    def _reserve(self, sizes: dict[str, int], capacity_bytes: int) -> set[str]:
        shards, layout = self._shards, self._layout
        headroom = shards.topology.headroom()
        limits = capacity_bytes, "" if headroom is None else headroom, shards.address.codes_ttl
        ledger = f"{self._name}:ages", f"{self._name}:sizes"
        values = (value for pair in sizes.items() for value in pair)
        dropped = {
            m.decode() for m in shards.one(scripts.RESERVE.on(layout.shared, ledger, *limits, *values))
        }
        users = [layout.user(bytes.fromhex(mark)) for mark in dropped]
        shards.attempt(
            [Command(user.slot, ("DEL", user.key(self._name))) for user in users]
        )  # Or they expire.
        return dropped
