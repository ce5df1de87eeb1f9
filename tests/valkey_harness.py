"""Real `valkey-server` processes on loopback, alone or as a cluster. It imports nothing slow."""

import os
import shutil
import time
import uuid
from contextlib import ExitStack, closing

import pytest
import valkey

from ckv_loadtest.local_valkey import LocalValkey, free_port
from ckv_store.events import StoreError
from ckv_store.valkey.keys import SLOTS
from ckv_store.valkey.vetting import parse_info


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def works(call, failure=StoreError):
    try:
        call()
    except failure:
        return False
    return True


def fresh(url, **options):
    """The URL of a new, empty store there, with a timeout that a busy test machine can meet."""
    options = {"prefix": uuid.uuid4().hex[:8], "timeout": 30} | options
    return f"{url}?{'&'.join(f'{name}={value}' for name, value in options.items())}"


class Valkey(LocalValkey):
    def __init__(self, program="valkey-server", **settings):
        if not os.path.realpath(shutil.which(program) or "/").endswith(program):  # Valkey links redis-server.
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} is not installed")
        super().__init__(program=program, **{"repl_diskless_sync_delay": 0} | settings)

    def ask(self, *command):
        with closing(valkey.Valkey("127.0.0.1", self.port, socket_timeout=60)) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)

    def info(self, *section):
        return parse_info(self.ask("INFO", *section))

    def fail_to_save(self):
        """From then on it answers writes, and PING, with MISCONF."""
        (self.directory / "dump.rdb").mkdir()
        self.ask("CONFIG", "SET", "save", "3600 1")
        self.ask("BGSAVE")
        until(lambda: self.info("persistence")["rdb_last_bgsave_status"] == "err")

    def has_replica(self):
        return "state=online" in self.info("replication").get("slave0", "")


class Cluster:
    """`primaries[n]` is replicated by `replicas[n]`, if it has `replicas=1`."""

    def __init__(self, primaries=3, replicas=0, **settings):
        with ExitStack() as stack:
            buses = [free_port() for _ in range(primaries * (1 + replicas))]
            self.nodes = [
                stack.enter_context(Valkey(cluster_enabled="yes", cluster_port=bus, **settings))
                for bus in buses
            ]
            self.primaries, self.replicas = self.nodes[:primaries], self.nodes[primaries:]
            self.url = "valkey://" + ",".join(f"127.0.0.1:{node.port}" for node in self.primaries)
            self._join(buses)
            self._stack = stack.pop_all()

    def _join(self, buses):
        count = len(self.primaries)
        for n, node in enumerate(self.nodes):
            node.ask("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
            if n < count:
                node.ask("CLUSTER", "ADDSLOTSRANGE", n * SLOTS // count, (n + 1) * SLOTS // count - 1)
        for n, node in enumerate(self.nodes):
            for other, bus in zip(self.nodes[:n], buses, strict=False):
                node.ask("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        until(self.is_up)
        for primary, replica in zip(self.primaries, self.replicas, strict=False):
            name = primary.ask("CLUSTER", "MYID")
            until(lambda replica=replica, name=name: name in replica.ask("CLUSTER", "NODES"))
            replica.ask("CLUSTER", "REPLICATE", name)
        if self.replicas:
            until(lambda: all(primary.has_replica() for primary in self.primaries))
            until(lambda: all(n.ask("CLUSTER", "NODES").count(b"slave") == count for n in self.nodes))

    def is_up(self):
        return all(b"cluster_state:ok" in node.ask("CLUSTER", "INFO") for node in self.nodes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
