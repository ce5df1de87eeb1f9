"""`--workers`. Each worker imports torch afresh, so the tests share one server, and run in order."""

import os
import re
import signal
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ckv_server.workers.totals import Totals
from collectivekv import Client, ClientError, Event, RecommendRequest, _channel
from service_harness import (
    ADMIN,
    LONG,
    NotStarted,
    Server,
    children_of,
    events_of,
    eventually,
    grows,
    in_threads,
    is_running,
    scored,
    small_bundle,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")

CACHE_BYTES = 8_000_000


def connect(server, **options):
    """A client with a connection of its own."""
    with mock.patch.object(_channel, "_OPTIONS", (*_channel._OPTIONS, ("grpc.use_local_subchannel_pool", 1))):
        client = server.client(token=ADMIN, **options)
    client.recommend()
    return client


def series(server):
    return set(re.findall(r"(?m)^(\w\S*) ", server.get("/metrics")[1]))


@pytest.fixture(scope="module")
def path(bundle, tmp_path_factory):
    bundle.save(path := tmp_path_factory.mktemp("models") / "current")
    return path


@pytest.fixture(scope="module")
def server(path, store_path):
    flags = "--workers", 2, "--cache-bytes", CACHE_BYTES, "--admin-token", ADMIN, "--drain-seconds", 60
    with Server(path, store_path, *flags, "--http-port", 0) as running:
        yield running


@pytest.fixture(scope="module")
def clients(server):
    """One at each worker."""
    return connect(server, retries=20), connect(server, retries=20)


def test_workers_share_the_store_the_cache_bytes_and_one_set_of_metrics(server, clients):
    first, second = clients
    written = first.recommend("u", events=events_of(range(20)))
    assert scored(second.recommend("u")) == pytest.approx(scored(written), abs=1e-4)
    assert server.metric("ckv_cache_users") == server.metric("ckv_workers") == len(children_of(server)) == 2
    assert server.metric("ckv_requests_total", method="Recommend") == 4
    assert 0.99 * CACHE_BYTES < server.metric("ckv_cache_capacity_bytes") <= CACHE_BYTES
    assert server.get("/readyz")[0] == server.get("/livez")[0] == 200


def test_messages_larger_than_any_buffer_pass_both_ways(clients):
    events = [Event(user_id="large", item_id=f"{n:0250}", event_type="t" * 250) for n in range(1000)]
    assert clients[0].ingest(events).accepted == 1000
    page = clients[1].get_history("large", page_size=1000)
    assert [event.item_id for event in page.events] == [event.item_id for event in events]


def test_the_http_port_reaches_the_workers_too(server, clients):
    counted = server.metric("ckv_requests_total", method="Rank")
    assert server.client("http").rank("u", ["item-1", "item-50"]) == clients[0].rank(
        "u", ["item-1", "item-50"]
    )
    assert server.metric("ckv_requests_total", method="Rank") == counted + 2


def test_nothing_else_can_share_the_port(server, path, tmp_path):
    port = int(server.target.rpartition(":")[2])
    for workers in (1, 2):
        with pytest.raises(NotStarted, match=r"--port.*in use"):
            Server(path, tmp_path, "--port", port, "--workers", workers)
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", port), reuse_port=True)


def test_a_swap_reaches_the_other_worker(server, clients, path):
    (newer := small_bundle(1)).save(path.with_name("newer"))
    clients[0].load_model("newer")
    eventually(lambda: clients[1].recommend("u").model_version == newer.version)
    assert server.metric("ckv_model_info", version=newer.version) == 2


def test_a_killed_worker_is_replaced_and_no_series_is_added_or_falls(server, clients, path):
    small_bundle(2).save(path)  # Its successor must not take this for a new deployment.
    version, acknowledged = clients[0].get_model().model_version, []

    def send(thread, number):
        clients[thread].ingest([Event(user_id="busy", item_id=f"{thread}/{number}")])
        acknowledged.append(f"{thread}/{number}")

    before, counted = series(server), server.metric("ckv_requests_total", method="Recommend")
    with in_threads(2, send):
        grows(acknowledged, 10)
        os.kill(children_of(server)[0], signal.SIGKILL)
        eventually(lambda: server.metric("ckv_workers") == 1)
        assert server.get("/readyz")[0] == 200
        grows(acknowledged, 10)
    assert server.metric("ckv_requests_total", method="Recommend") == counted
    stored = clients[0].get_history("busy", page_size=1000).events
    assert sorted(event.item_id for event in stored) == sorted(acknowledged)

    eventually(lambda: "serving model" in server.log.rpartition("restarting")[2], 300)
    eventually(lambda: server.metric("ckv_workers") == 2)
    assert series(server) == before and server.metric("ckv_worker_restarts_total") == 1
    residents = server.metric("ckv_cache_users")
    assert connect(server).recommend("u").model_version == version
    assert server.metric("ckv_cache_users") == residents + 1  # The new worker took the new connection.


def test_sigterm_finishes_running_calls_and_leaves_no_process(server, clients):
    workers = children_of(server)

    def is_refused():
        with Client(server.target, retries=0) as client:
            try:
                client.recommend()
            except ClientError:
                return True

    def requests():
        yield RecommendRequest("last", events=events_of([1]))
        eventually(lambda: server.metric("ckv_requests_total", method="StreamRecommend"))
        server.process.terminate()
        eventually(lambda: server.get("/readyz")[0] == 503 and is_refused())
        yield RecommendRequest("last", events=events_of([2]))

    assert [reply.source for reply in clients[0].stream_recommend(requests())] == ["model", "model"]
    server.process.join(120)
    assert server.process.exitcode == 0 and not any(map(is_running, workers))
    assert server.log.count('"stopped"') == 2


def test_a_worker_that_cannot_start_stops_the_server_with_its_reason(bundle_path, tmp_path):
    with pytest.raises(
        NotStarted, match=r"(?m)^Error: --cache-bytes must be at least.* each of the 2 workers\n$"
    ):
        Server(bundle_path, tmp_path, "--workers", 2, "--cache-bytes", 1000)


@pytest.mark.long
def test_no_worker_outlives_a_killed_supervisor(bundle_path, tmp_path):
    """A worker that is still starting costs least. The long trials kill a supervisor that is serving."""
    server = Server(bundle_path, tmp_path, "--workers", 2, wait=LONG)
    workers = eventually(lambda: children_of(server))
    status = Path(f"/proc/{workers[0]}/status")
    eventually(lambda: not re.search(r"Threads:\s+1\n", status.read_text()))
    server.kill()
    eventually(lambda: not any(map(is_running, workers)))
    assert "the supervisor has gone" in server.log and "Traceback" not in server.log


def test_totals_keep_an_ended_workers_counts_but_not_its_gauges():
    def report(count):
        registry = CollectorRegistry()
        Counter("calls", "", registry=registry).inc(count)
        Gauge("users", "", registry=registry).set(count)
        Histogram("seconds", "", buckets=[5], registry=registry).observe(count)
        return list(registry.collect())

    totals = Totals(CollectorRegistry())
    for count in (1, 2):
        totals.update(0, report(count))
        totals.retire(0)
    totals.update(0, report(3))
    totals.update(0, report(4))
    totals.update(1, report(8))
    lines = set(generate_latest(totals).decode().splitlines())
    assert lines >= {"calls_total 15.0", "users 12.0", 'seconds_bucket{le="5.0"} 3.0', "seconds_sum 15.0"}
