"""Noticing that Valkey has lost what it held, as after FLUSHALL or a restart without its files."""

import logging
import secrets

from ckv_store.events import StoreError
from ckv_store.valkey import header
from ckv_store.valkey.errors import Wiped
from ckv_store.valkey.keys import Layout, Partition
from ckv_store.valkey.shards import Command, Shards

log = logging.getLogger(__name__)

_STRIDE = 16  # Partitions to skip while looking for one on each primary.


class LossWatch:
    """Keeps a random value, its witness, on each primary. Every process sees when one is replaced."""

    def __init__(self, shards: Shards, layout: Layout, key: bytes) -> None:
        self._shards, self._layout, self._key = shards, layout, key
        self._witnesses: dict[Partition, bytes] = {}
        self._unreported: list[Wiped] = []

    def check(self) -> None:
        owners = self._shards.topology.owners
        lost = {owners[partition.slot].name for partition in self._replaced()}
        if header.confirm(self._shards, self._layout, self._key):
            lost.add(owners[self._layout.shared.slot].name)
        if lost:
            error = Wiped(
                f"{' and '.join(sorted(lost))} lost its data: histories, tombstones, hidden items "
                "and the wanted model may be gone; restore it from a snapshot"
            )
            log.error("%s", error)
            self._unreported = [error]

    def report(self) -> None:
        if self._unreported:
            raise self._unreported.pop()

    def _replaced(self) -> list[Partition]:
        shards, replaced = self._shards, []
        chosen = {shards.topology.owners[p.slot]: p for p in self._layout.partitions[::_STRIDE]}
        places = list({*self._witnesses, *chosen.values()})
        values = shards.route([Command(p.slot, ("GET", p.key("witness"))) for p in places])
        for place, value in zip(places, values, strict=True):
            if isinstance(value, StoreError):
                continue
            if self._witnesses.pop(place, value) != value:
                replaced.append(place)
            if value is None:
                ours = secrets.token_hex(8).encode()
                [theirs] = shards.route(
                    [Command(place.slot, ("SET", place.key("witness"), ours, "NX", "GET"))]
                )
                value = theirs or ours
            if isinstance(value, bytes):
                self._witnesses[place] = value
        return replaced
