"""Real servers on real Valkeys: replicas, a failover and an outage. LONG_TRIALS=1 runs them at length."""

import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ckv_server.engine.footprint import pool_bytes
from collectivekv import ClientError
from service_harness import ITEMS, LONG, Server, ckv, events_of, eventually, model_scores, refused, scored
from trial_figures import record
from valkey_harness import Cluster, Valkey, fresh

PASSWORD = "store-secret"

pytestmark = pytest.mark.long


def history(client, user):
    events, token = [], ""
    while True:
        page = client.get_history(user, page_size=1000, page_token=token)
        events += page.events
        if not (token := page.next_page_token):
            return events


def assert_follows(reply, bundle, items):
    scores = model_scores(bundle.model, items[-100:])
    assert scored(reply) == pytest.approx({i: scores[int(i[5:])].item() for i in reply.item_ids}, abs=1e-4)


def test_what_one_replica_writes_or_deletes_the_other_sees(bundle, bundle_path):
    rounds, rng = 10_000 if LONG else 200, random.Random(0)
    users = {f"user-{n}": [] for n in range(rounds // 50)}
    with Valkey(requirepass=PASSWORD) as valkey, ExitStack() as stack:
        url = fresh(valkey.url.replace("://", f"://:{PASSWORD}@"))
        servers = [stack.enter_context(Server(bundle_path, url)) for _ in range(2)]
        clients = [server.client() for server in servers]
        for number in range(rounds):
            (writer, reader), user = rng.sample(clients, 2), rng.choice(list(users))
            items = users[user]
            items.append(rng.choice([item for item in range(ITEMS) if item not in items]))
            events = events_of(items[-1:], user)
            writer.ingest(events) if number % 2 else writer.recommend(user, events=events)
            assert_follows(reader.recommend(user, 3), bundle, items)

        (first, second), (pruned, gone, *_) = clients, users
        first.delete_events(pruned, [history(first, pruned)[-1].event_id])
        assert_follows(second.recommend(pruned), bundle, users[pruned][:-1])
        assert len(second.rank(pruned, [f"item-{users[pruned][-1]}"], include_seen=False).items) == 1
        assert servers[1].metric("ckv_cache_users") == len(users)
        first.delete_user(gone)
        eventually(lambda: servers[1].metric("ckv_cache_users") == len(users) - 1)
        assert not any(PASSWORD in server.log for server in servers)
    record("two-replicas", writes=rounds)


class Traffic:
    """One server in one mode, and callers who each have users of their own, and retry until acknowledged."""

    def __init__(self, server, bundle):
        self.server, self.client, self.bundle = server, server.client(retries=10**6), bundle
        self.users = [f"user-{n}" for n in range(24)]
        self.acknowledged, self.checks = [], 0
        for user in self.users:  # Long enough for their codes to be saved.
            self.client.ingest(events_of(range(33), user))

    def run(self, caller, callers, stop):
        rng = random.Random(caller)
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            user, events = rng.choice(self.users[caller::callers]), events_of([rng.randrange(ITEMS)])
            self.client.recommend(user, events=events)
            self.acknowledged.append(events[0].event_id)
            if number % 20 == 0:
                self.check(user)

    def check(self, user):
        """Returns the user's event ids. A failover between the two reads leaves nothing to compare with."""
        before, reply = history(self.client, user), self.client.recommend(user, 3)
        if history(self.client, user) == before:
            assert_follows(reply, self.bundle, [int(event.item_id[5:]) for event in before])
            self.checks += 1
        return [event.event_id for event in before]

    def advance(self, more):
        goal = len(self.acknowledged) + more
        eventually(lambda: len(self.acknowledged) >= goal, 120 + more)

    def lost(self):
        stored = [event_id for user in self.users for event_id in self.check(user)]
        assert len(set(stored)) == len(stored)
        return len(set(self.acknowledged) - set(stored))


@pytest.mark.parametrize("cut_off", [False, True] if LONG else [True])
def test_a_primary_is_killed(bundle, bundle_path, cut_off):
    """On loopback a replica hardly ever lags. With `cut_off`, it hears nothing of the last writes."""
    callers, each = (4, 500) if LONG else (1, 30)
    stop, room = (
        threading.Event(),
        pool_bytes(bundle.model) + 20_000,
    )  # Half the users, so that codes are loaded.
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(3, 1, appendfsync="always", cluster_node_timeout=5000))
        modes = {}
        for ack in ("primary", "replicas", "disks"):
            url = fresh(cluster.url, ack=ack, timeout=2)
            modes[ack] = Traffic(stack.enter_context(Server(bundle_path, url, "--cache-bytes", room)), bundle)
        eventually(lambda: all(len(r) == 4 for node in cluster.nodes for r in node.ask("CLUSTER", "SLOTS")))
        time.sleep(1.5)  # For the servers to read that.
        primary, replica = cluster.primaries[1], cluster.replicas[1]
        pool = stack.enter_context(ThreadPoolExecutor(3 * callers))
        stack.callback(stop.set)
        running = [pool.submit(mode.run, n, callers, stop) for mode in modes.values() for n in range(callers)]
        modes["disks"].advance(each)
        if cut_off:
            replica.process.send_signal(signal.SIGSTOP)
            primary.ask("CLIENT", "KILL", "TYPE", "replica")
            modes["primary"].advance(30)
        primary.kill()
        killed = time.monotonic()
        replica.process.send_signal(signal.SIGCONT)
        eventually(lambda: replica.info("replication")["role"] == "master")
        for mode in modes.values():
            mode.advance(callers + 1)
        resumed = time.monotonic() - killed
        for mode in modes.values():
            mode.advance(each)
        stop.set()
        for future in running:
            future.result()
        lost = {ack: mode.lost() for ack, mode in modes.items()}
        for mode in modes.values():
            assert mode.checks >= len(mode.users) and mode.server.metric("ckv_cache_loads_total")
    assert lost["replicas"] == lost["disks"] == 0
    assert lost["primary"] or not cut_off
    record(
        "failover-cut-off" if cut_off else "failover",
        lost=lost,
        acknowledged={ack: len(mode.acknowledged) for ack, mode in modes.items()},
        checked=sum(mode.checks for mode in modes.values()),
        resumed_seconds=resumed,
    )


@pytest.mark.parametrize("hangs", [False, True])
def test_valkey_is_unreachable_for_a_while(bundle_path, hangs):
    def ready():
        return health.Check(health_pb2.HealthCheckRequest(), timeout=60).status == 1

    def serves():
        try:
            return client.recommend("u")
        except ClientError as error:
            assert error.code.name == "UNAVAILABLE"

    with (
        Valkey() as valkey,
        Server(bundle_path, fresh(valkey.url, timeout=2)) as server,
        grpc.insecure_channel(server.target) as channel,
    ):
        client, health = server.client(), health_pb2_grpc.HealthStub(channel)
        before = server.client(retries=100).recommend("u", events=events_of([1, 2]))
        valkey.process.send_signal(signal.SIGSTOP) if hangs else valkey.kill()
        waits = []
        for _ in range(100 if LONG else 3):
            began = time.monotonic()
            refused("UNAVAILABLE", client.recommend, "v", events=events_of([3]), match="Valkey at")
            waits.append(time.monotonic() - began)
        eventually(lambda: not ready())
        assert client.recommend(events=events_of([1])).source == "model"
        valkey.process.send_signal(signal.SIGCONT) if hangs else valkey.start()
        began = time.monotonic()
        assert scored(eventually(serves)) == pytest.approx(scored(before), abs=1e-4)
        served = time.monotonic() - began
        eventually(ready)
        record(
            "valkey-frozen" if hangs else "valkey-killed",
            refusal_seconds=[round(wait, 4) for wait in waits],
            serving_seconds=served,
            ready_seconds=time.monotonic() - began,
        )


def test_the_benchmark_of_loading_codes_runs():
    with Valkey():  # Skips without one.
        flags = "--shape", "default", "--window", 40, "--items", 1000, "--seconds", 0.01, "--device", "cpu"
        result = ckv("bench", "resume", *flags)
    assert result["speedup"] > 0 and 50 < result["valkey_bytes_per_event"] < 1000


def test_a_failed_disk_and_a_wipe_are_counted_and_leave_the_server_ready(bundle_path):
    def probed_again():
        before = valkey.info("commandstats")["cmdstat_exists"]
        eventually(lambda: valkey.info("commandstats")["cmdstat_exists"] != before)
        return server.get("/readyz")[0]

    with Valkey() as valkey, Server(bundle_path, fresh(valkey.url)) as server:
        client = server.client()
        valkey.ask("FLUSHALL")
        eventually(lambda: server.metric("ckv_store_losses_total"))
        assert "lost its data" in server.log and probed_again() == 200

        before = client.recommend("u", events=events_of([1, 2]))
        valkey.fail_to_save()
        refused("UNAVAILABLE", client.ingest, events_of([3], "u"), match="MISCONF")
        assert [probed_again(), probed_again()] == [200, 200] and "not ready" not in server.log
        assert client.recommend("u").item_ids == before.item_ids
        assert server.metric("ckv_store_errors_total")
