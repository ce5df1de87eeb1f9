"""Crashes, a full disk, swaps, a small cache and draining. LONG_TRIALS=1 runs them at length; add -s."""

import os
import random
import resource
import socket
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import apsw
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ckv_loadtest.local_valkey import free_port
from ckv_server.engine.footprint import pool_bytes
from ckv_store.base import open_store
from collectivekv import Client, ClientError, Event, RecommendRequest
from service_harness import (
    ADMIN,
    ITEMS,
    LONG,
    Server,
    events_of,
    eventually,
    grows,
    in_threads,
    model_scores,
    refused,
    scored,
    small_bundle,
)
from trial_figures import record

pytestmark = pytest.mark.long


def stored_items(directory):
    with closing(apsw.Connection(str(directory / "events.sqlite"))) as connection:
        assert connection.pragma("integrity_check") == "ok"
    with closing(open_store(directory)) as store:
        return Counter(entry.item_id for user in store.user_ids() for entry in store.history(user, 10**9))


def test_every_acknowledged_event_survives_kills_exactly_once(bundle_path, tmp_path):
    kills, rng = 100 if LONG else 6, random.Random(0)
    port = free_port()
    acknowledged, repeats = [], []

    def send(thread, number):
        events = [
            Event(user_id=f"user-{number % 50}", item_id=f"{thread}/{number}/{n}")
            for n in range(1 + number % 20)
        ]
        outcomes = (
            client.ingest(events) if thread % 2 else client.recommend(events[0].user_id, events=events)
        ).outcomes
        acknowledged.extend(event.item_id for event in events)
        repeats.extend(outcome for outcome in outcomes if outcome.status != "accepted")

    server = Server(bundle_path, tmp_path, "--port", port)
    try:
        with Client(server.target, timeout=120, retries=1000) as client, in_threads(6, send):
            for _ in range(kills):
                grows(acknowledged, 1)
                time.sleep(rng.uniform(0, 0.3))
                server.kill()
                server = Server(bundle_path, tmp_path, "--port", port)
    finally:
        server.kill()
    assert stored_items(tmp_path) == dict.fromkeys(acknowledged, 1)
    assert {outcome.status for outcome in repeats} <= {"duplicate"}
    record("kills", kills=kills, events=len(acknowledged), stored_before_a_retry=len(repeats))


@contextmanager
def full_quota(server, directory):
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    yield
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@contextmanager
def full_disk(server, directory):
    free = os.statvfs(directory)
    assert free.f_bavail * free.f_frsize < 1 << 28, "SMALL_DISK must be a small file system of its own"
    with open(directory / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, free.f_bavail * free.f_frsize - (1 << 20))
    yield
    (directory / "filler").unlink()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_is_a_clear_error_and_loses_nothing(bundle_path):
    """A limit on file size stands in for the disk, unless SMALL_DISK names one that may be filled."""
    disk, acknowledged = os.environ.get("SMALL_DISK"), []
    cycles = 3 if LONG and disk else 1
    with tempfile.TemporaryDirectory(dir=disk) as name:
        directory = Path(name)
        with Server(bundle_path, directory) as server:
            client = server.client()
            before = client.recommend("reader", events=events_of(range(60)))
            for cycle in range(cycles):
                with (full_disk if disk else full_quota)(server, directory):
                    with pytest.raises(ClientError, match=r"UNAVAILABLE: the store's disk.* full"):
                        for number in range(10_000):
                            events = [
                                Event(user_id="u", item_id=f"{cycle}/{number}/{n}") for n in range(1000)
                            ]
                            client.ingest(events)
                            acknowledged += events
                    assert client.recommend("reader").item_ids == before.item_ids
                assert client.ingest(events).accepted == len(events)
                acknowledged += events
            assert server.metric("ckv_store_errors_total") and "full" in server.log
        assert stored_items(directory) == Counter(e.item_id for e in acknowledged + events_of(range(60)))
    record("full-disk", cycles=cycles, real_disk=bool(disk), events=len(acknowledged))


def test_swaps_under_load_fail_no_request_and_leave_no_stale_code(tmp_path):
    swaps, threads, users = (20, 8, 200) if LONG else (4, 4, 12)
    path, bundles = tmp_path / "models" / "bundle", {}
    histories = {f"user-{n}": [(n + 3 * i) % ITEMS for i in range(40)] for n in range(users)}
    answers = []

    def publish(seed):
        bundle = small_bundle(seed)
        bundles[bundle.version] = bundle
        bundle.save(path)

    def ask(thread, number):
        mine = list(histories)[thread::threads]
        user, item = mine[number % len(mine)], number * 7 % ITEMS
        reply = client.recommend(user, events=events_of([item]))
        histories[user].append(item)
        answers.append((histories[user][-50:], reply))

    publish(0)
    with Server(path, tmp_path / "store", "--admin-token", ADMIN) as server:
        client, memory = server.client(token=ADMIN), []
        for user, items in histories.items():
            client.ingest(events_of(items, user))
        with in_threads(threads, ask):
            for seed in range(1, swaps + 1):
                publish(seed)
                client.load_model(path)
                grows(answers, users)
                memory.append(server.metric("process_resident_memory_bytes"))
        last = {user: client.recommend(user) for user in histories}
    with Server(path, tmp_path / "store", "--forget-swaps", "--saved-codes-bytes", 0) as fresh:
        client = fresh.client()
        gaps = [score_gap(reply, scored(client.recommend(u, 500))) for u, reply in last.items()]
    for history, reply in random.Random(0).sample(answers, min(len(answers), 2000 if LONG else 100)):
        bundle = bundles[reply.model_version]
        gaps.append(
            score_gap(
                reply, dict(zip(bundle.item_ids, model_scores(bundle.model, history).tolist(), strict=True))
            )
        )
    assert len({reply.model_version for _, reply in answers}) >= swaps
    record("swaps", swaps=swaps, requests=len(answers), memory_bytes=memory, **agreement(gaps))


def score_gap(reply, expected):
    return max(abs(score - expected[item_id]) for item_id, score in scored(reply).items())


def agreement(gaps):
    """In float32 a near-tie in the router may flip, which moves a few replies a little."""
    equal = sum(gap <= 1e-4 for gap in gaps)
    assert equal >= 0.98 * len(gaps) and max(gaps) < 0.1
    return {"checked": len(gaps), "within_1e-4": equal, "largest_gap": max(gaps)}


def test_ten_times_more_users_than_the_cache_holds_get_the_same_answers(bundle, bundle_path, tmp_path):
    room, rng, gaps = (500 if LONG else 12), random.Random(0), []
    budget = pool_bytes(bundle.model) + 1500 * room  # A user takes a little more than that.
    users = [f"user-{n}" for n in range(10 * room)]
    with (
        Server(bundle_path, tmp_path / "small", "--cache-bytes", budget) as small,
        Server(bundle_path, tmp_path / "large") as large,
    ):
        clients = small.client(), large.client()
        for visit in range(4):
            rng.shuffle(users)
            for first in range(0, len(users), 20):
                requests = [
                    RecommendRequest(
                        user, ITEMS, events=events_of(rng.choices(range(ITEMS), k=1 if visit else 50))
                    )
                    for user in users[first : first + 20]
                ]
                ours, theirs = (client.batch_recommend(requests) for client in clients)
                gaps += [score_gap(a, scored(b)) for a, b in zip(ours, theirs, strict=True)]
                assert [len(reply.items) for reply in ours] == [len(reply.items) for reply in theirs]
                assert small.metric("ckv_cache_bytes") <= budget
        held, loads = small.metric("ckv_cache_users"), small.metric("ckv_cache_loads_total")
        assert 0 < held <= room and large.metric("ckv_cache_users") == len(users)
        assert small.metric("ckv_cache_rebuilds_total") == len(users) < loads  # Only each user's first visit.
    record("small-cache", users=len(users), held=held, loads=loads, **agreement(gaps))


def test_sigterm_finishes_running_calls_and_refuses_new_ones(bundle_path, tmp_path):
    with (
        Server(bundle_path, tmp_path, "--drain-seconds", 60) as server,
        grpc.insecure_channel(server.target) as channel,
    ):
        checks = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        draining = threading.Event()

        def requests():
            yield RecommendRequest("u", events=events_of([1]))
            draining.wait(60)
            yield RecommendRequest("u", events=events_of([2]))

        replies = server.client().stream_recommend(requests())
        assert (
            next(replies).source == "model" and next(checks).status == health_pb2.HealthCheckResponse.SERVING
        )
        server.process.terminate()
        assert next(checks).status == health_pb2.HealthCheckResponse.NOT_SERVING
        checks.cancel()

        def is_refused():
            try:
                server.client().recommend()
            except ClientError:
                return True

        eventually(is_refused)
        draining.set()
        assert [reply.source for reply in replies] == ["model"]
        server.process.join(60)
        assert server.process.exitcode == 0
    assert stored_items(tmp_path) == {"item-1": 1, "item-2": 1}


def test_the_client_gives_up_within_its_deadline():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Client(f"127.0.0.1:{silent.getsockname()[1]}", retries=99) as client,
    ):
        refused("DEADLINE_EXCEEDED", client.recommend, "u", timeout=0.3)
