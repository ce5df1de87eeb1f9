"""Runs commands where their keys are: one round trip to each shard, and all shards at once.

The library's cluster client cannot do this, since it keeps scripts out of pipelines, and WAIT counts only
the writes of its own connection.

Reads go to primaries, and one that is cut off from its cluster still answers for up to
`cluster-node-timeout`. A write that is not confirmed in time fails, but may stay and be read. Its retry is
not acknowledged, even as a duplicate, until it is confirmed.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from valkey.exceptions import NoScriptError, ResponseError

from ckv_store.events import StoreError
from ckv_store.valkey.address import Ack, Address
from ckv_store.valkey.errors import Full
from ckv_store.valkey.node import Arguments, Node
from ckv_store.valkey.topology import Topology

_ROUNDS = 8
_MOVING_SECONDS = 0.02  # While a slot's keys are on two servers.
_LAGGING_SECONDS = 0.1  # So that a dead replica does not hold up every batch for a whole timeout.


class Command(NamedTuple):
    slot: int
    arguments: Arguments
    ack: Ack | None = None  # None for reads, and for writes that may be lost.
    source: str = ""  # Of the script that it calls, for a server that lacks it.


class Shards:
    """Any thread may use it. The commands of one call may run in any order, and more than once."""

    def __init__(self, address: Address) -> None:
        self.address, self.topology = address, Topology(address)
        self.firm = max(address.ack, Ack.REPLICAS)  # For deletions, and other rare writes.
        self.fault: str | None = None  # While it is set, everything fails.
        self.make_room: Callable[[], bool] = lambda: False

    def one(self, command: Command) -> Any:
        return self.run([command])[0]

    def run(self, commands: Sequence[Command]) -> list[Any]:
        for reply in (replies := self.attempt(commands)):
            if isinstance(reply, StoreError):
                raise reply
        return replies

    def attempt(self, commands: Sequence[Command]) -> list[Any]:
        """Each command's reply, or its `StoreError`."""
        if self.fault:
            return [StoreError(self.fault)] * len(commands)
        replies = self.route(commands)
        for _ in range(_ROUNDS):
            full = [
                n for n, reply in enumerate(replies) if type(reply) is Full and commands[n].ack is not None
            ]
            if not (full and self.make_room()):
                break
            for n, reply in zip(full, self.route([commands[n] for n in full]), strict=True):
                replies[n] = reply
        return replies

    def route(self, commands: Sequence[Command]) -> list[Any]:
        """Like `attempt`, but it ignores a fault, and makes no room."""
        replies: list[Any] = [None] * len(commands)
        pending: Sequence[int] = range(len(commands))
        asked: dict[int, Node] = {}  # Where a slot's owner has sent a command.
        for turn in range(_ROUNDS):
            groups, owners = defaultdict(list), self.topology.owners
            for n in pending:
                groups[asked.get(n) or owners[commands[n].slot]].append(n)
            flights = [
                self._begin(node, [(commands[n], n in asked) for n in group], load=turn > 0)
                for node, group in groups.items()
            ]
            pending, asked = [], {}
            met: set[Node] = set()
            moving = False
            for (node, group), finish in zip(groups.items(), flights, strict=True):
                for n, reply in zip(group, finish(), strict=True):
                    if isinstance(reply, ResponseError):
                        kind, *words = str(reply).split(" ")
                        if kind in ("MOVED", "ASK"):
                            target = self._redirection(node, words[1], met)
                            if kind == "ASK":
                                asked[n] = target
                            else:
                                self.topology.owners[commands[n].slot] = target
                        moving |= kind == "TRYAGAIN"
                        if kind in ("MOVED", "ASK", "TRYAGAIN") or isinstance(reply, NoScriptError):
                            pending.append(n)
                        reply = node.refusal(reply)
                    replies[n] = reply
            if not pending:
                break
            if moving:
                time.sleep(_MOVING_SECONDS)
        return replies

    def _redirection(self, origin: Node, place: str, met: set[Node]) -> Node:
        host, _, port = place.rpartition(":")
        target = self.topology.node((host or origin.place[0], int(port)))
        if target not in met and not target.failure:
            met.add(target)
            with suppress(StoreError):
                target.inspect()  # Counts its replicas.
        return target

    def _begin(self, node: Node, group: list[tuple[Command, bool]], load: bool) -> Callable[[], list[Any]]:
        sources = {command.source for command, _ in group if command.source} if load else ()
        lines: list[Arguments] = [("SCRIPT", "LOAD", source) for source in sources]
        places = []
        for command, asking in group:
            lines += [("ASKING",), command.arguments] if asking else [command.arguments]
            places.append(len(lines) - 1)
        ack = max(command.ack or Ack.PRIMARY for command, _ in group)
        needed, lagging = node.replicas.needed, node.replicas.lagging
        patience = round(1000 * min(0.75 * self.address.timeout, _LAGGING_SECONDS if lagging else 999))
        if waits := ack is Ack.DISKS or (ack is Ack.REPLICAS and needed > 0):
            lines.append(("WAITAOF", 1, needed, patience) if ack is Ack.DISKS else ("WAIT", needed, patience))
        receive = node.begin(lines)

        def finish() -> list[Any]:
            replies = receive()
            unconfirmed = _shortfall(node, replies[-1], needed) if waits else None
            return [
                unconfirmed if unconfirmed and command.ack and not isinstance(reply, Exception) else reply
                for (command, _), reply in zip(group, map(replies.__getitem__, places), strict=True)
            ]

        return finish


def _shortfall(node: Node, reply: Any, needed: int) -> StoreError | None:
    if isinstance(reply, Exception):
        return node.refusal(reply) if isinstance(reply, ResponseError) else StoreError(str(reply))
    synced, replicas = reply if isinstance(reply, list) else (1, reply)
    node.replicas.lagging = not synced or replicas < needed
    if not synced:
        return StoreError(f"{node.name} did not sync a write to its disk in time")
    if replicas < needed:
        return StoreError(f"{node.name} had a write confirmed by {replicas} of {needed} replicas in time")
    return None
