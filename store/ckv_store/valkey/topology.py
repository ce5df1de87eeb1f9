"""Which server holds each slot. A standalone server is a cluster of one."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from ckv_store.events import StoreError
from ckv_store.valkey.address import Ack, Address, Place
from ckv_store.valkey.errors import Loading, Unfit
from ckv_store.valkey.keys import SLOTS
from ckv_store.valkey.node import Node
from ckv_store.valkey.vetting import parse_info

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_CALM_SECONDS, _TROUBLED_SECONDS = 1.0, 0.2
_CODES_MEMORY = 0.75  # Saved codes give way once a primary has used this much of its `maxmemory`.


class Topology:
    """A thread follows failovers and tries failed servers again, so that no request waits on a dead one."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._nodes: dict[Place, Node] = {}
        self._members = [self.node(place) for place in address.seeds]
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        try:
            first, info = _once_loaded(lambda: self._first_answer(Node.inspect))
            self.owners: list[Node] = [first] * SLOTS  # For a slot that nobody serves, whoever can say so.
            self.primaries, self._clustered = [first], info["cluster_enabled"] == "1"
            if len(address.seeds) > 1 and not self._clustered:
                raise StoreError(f"{first.name} is not in a cluster, so the store's URL must name it alone")
            if self._clustered:
                self._read_slots()
            elif address.ack is Ack.DISKS:
                self._vet_replicas(first)
            for node in self._members:  # Replicas too, since any may be promoted.
                with suppress(StoreError):
                    node.inspect()
                if isinstance(node.failure, Unfit):
                    raise node.failure
            for node in self.primaries:
                if isinstance(node.failure, Loading):
                    _once_loaded(node.inspect)
        except BaseException:
            self.close()
            raise

    def node(self, place: Place) -> Node:
        return self._nodes.get(place) or self._nodes.setdefault(place, Node(place, self._address))

    def watch(self, chore: Callable[[], None]) -> None:
        """Starts the thread, which also runs `chore` on each of its rounds."""
        self._thread = threading.Thread(target=self._run, args=(chore,), name="ckv-valkey", daemon=True)
        self._thread.start()

    def ping(self) -> None:
        """Passes if any primary can serve reads. One whose disk has failed refuses PING, like a write."""
        key = f"{self._address.prefix}:"
        _first(self.primaries, _check_cluster if self._clustered else lambda node: node.ask("EXISTS", key))

    def headroom(self) -> int | None:
        """The bytes that saved codes may still take, or must give back. None if memory has no limit."""
        rooms = []
        for node in self.primaries:
            with suppress(StoreError):
                info = parse_info(node.ask("INFO", "memory"))
                if limit := int(info["maxmemory"]):
                    used = int(info["used_memory"]) - int(info["mem_not_counted_for_evict"])
                    rooms.append(int(limit * _CODES_MEMORY) - used)
        return min(rooms) * len(self.primaries) if rooms else None

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()
        for node in list(self._nodes.values()):
            node.close()

    def _vet_replicas(self, primary: Node) -> None:
        """Nothing else connects to a standalone server's replicas, so they may be out of reach."""
        for place in primary.replicas.places:
            try:
                with closing(Node(place, self._address)) as replica:
                    replica.inspect(replica=True)
            except Unfit:
                raise
            except StoreError as error:
                log.warning(
                    "ack=disks needs appendfsync always on a replica that cannot be checked: %s", error
                )

    def _run(self, chore: Callable[[], None]) -> None:
        troubled = False
        while not self._closing.wait(_TROUBLED_SECONDS if troubled else _CALM_SECONDS):
            try:
                self._refresh()
                with suppress(StoreError):
                    chore()
            except Exception:
                log.exception("cannot follow Valkey's servers")
            troubled = any(node.failure for node in self.primaries)

    def _refresh(self) -> None:
        if self._clustered:
            with suppress(StoreError):
                self._read_slots()
        for node in self.primaries:
            with suppress(StoreError):
                node.inspect()

    def _read_slots(self) -> None:
        """A server that is cut off keeps its old map, so only one that says the cluster is up is asked."""

        def informed(node: Node) -> list:
            if node.failure:
                node.inspect()
            _check_cluster(node)
            return node.ask("CLUSTER", "SLOTS")

        source, ranges = self._first_answer(informed)
        owners, replicas = [source] * SLOTS, []
        primaries: dict[Node, None] = {}
        for first, last, *servers in ranges:
            primary, *others = (
                self.node((host.decode() if host else source.place[0], port)) for host, port, *_ in servers
            )
            if primary not in self.primaries:  # Its replicas must be counted before it takes a write.
                with suppress(StoreError):
                    primary.inspect()
            primary.replicas.listed = len(others)
            owners[first : last + 1] = [primary] * (last + 1 - first)
            primaries[primary] = None
            replicas += others
        self.owners, self.primaries = owners, list(primaries)
        self._members = list(
            dict.fromkeys([source, *primaries, *replicas, *map(self.node, self._address.seeds)])
        )
        for place, node in list(self._nodes.items()):
            if node not in self._members:
                self._nodes.pop(place).close()

    def _first_answer(self, question: Callable[[Node], Answer]) -> tuple[Node, Answer]:
        return _first(sorted(self._members, key=lambda node: node.failure is not None), question)


def _once_loaded(ask: Callable[[], Answer]) -> Answer:
    told = False
    while True:
        try:
            return ask()
        except Loading as error:
            if not told:
                log.warning("%s; waiting for it", error)
            told = True
            time.sleep(_TROUBLED_SECONDS)


def _check_cluster(node: Node) -> None:
    if parse_info(node.ask("CLUSTER", "INFO"))["cluster_state"] != "ok":
        raise StoreError(f"{node.name} says that its cluster is down")


def _first(nodes: list[Node], question: Callable[[Node], Answer]) -> tuple[Node, Answer]:
    errors = []
    for node in nodes:
        try:
            return node, question(node)
        except StoreError as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, Loading)), errors[0])
