"""The key that says what a Valkey holds: the format's version, the key of its marks, and its state."""

import secrets
from typing import NamedTuple

from ckv_store.events import StoreError
from ckv_store.valkey import scripts
from ckv_store.valkey.keys import FIRST_VERSION, VERSION, Layout
from ckv_store.valkey.shards import Command, Shards

READY, MOVING = b"ready", b"moving"


class Header(NamedTuple):
    key: bytes
    state: bytes


def read(shards: Shards, layout: Layout) -> Header | None:
    fields = shards.one(_reading(layout))
    return _checked(*fields) if fields[0] else None


def create(shards: Shards, layout: Layout, key: bytes | None = None, state: bytes = READY) -> Header:
    """Returns another process's header if that came first."""
    probes = [Command(p.slot, ("EXISTS", p.key("users"), p.key("tombstones"))) for p in layout.partitions]
    if any(shards.run(probes)) and not read(shards, layout):  # A new key would orphan every user.
        raise StoreError(f"Valkey holds users, but has lost {layout.shared.key('header')}; restore its shard")
    values = FIRST_VERSION, key or secrets.token_bytes(32), state
    return _checked(*shards.one(scripts.CLAIM.on(layout.shared, ["header"], *values, ack=shards.firm)))


def finish_move(shards: Shards, layout: Layout) -> None:
    shards.one(
        Command(layout.shared.slot, ("HSET", layout.shared.key("header"), "state", READY), shards.firm)
    )


def confirm(shards: Shards, layout: Layout, key: bytes) -> bool:
    """Stops all use of a Valkey that now has another header. True if it had none, and has been given ours."""
    [reply] = shards.route([_reading(layout)])
    if lost := reply == [None] * 3:
        [reply] = shards.route([scripts.CLAIM.on(layout.shared, ["header"], FIRST_VERSION, key, READY)])
    if isinstance(reply, StoreError):
        return False
    same = reply in ([b"%d" % version, key, READY] for version in range(FIRST_VERSION, VERSION + 1))
    shards.fault = None if same else "Valkey now holds another store; restart this process"
    return lost


def _reading(layout: Layout) -> Command:
    return Command(layout.shared.slot, ("HMGET", layout.shared.key("header"), "version", "key", "state"))


def _checked(version: bytes, key: bytes, state: bytes) -> Header:
    if int(version) > VERSION:
        raise StoreError(
            f"the store has format version {int(version)}, and this release reads up to {VERSION}; "
            "upgrade collectivekv"
        )
    return Header(key, state)
