"""`--frontends`. The engine imports torch afresh, so the tests share one server, and run in order."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from collectivekv import ClientError, Event, ItemUpdate, RecommendRequest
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
    refused,
    scored,
    small_bundle,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the processes in /proc")

APP = "app-secret"
CACHE_BYTES = 8_000_000
MAX_QUEUE = 300


def processes_of(server):
    """Engines, which have torch, and front ends, which must not."""
    children = children_of(server)
    engines = [pid for pid in children if "libtorch" in Path(f"/proc/{pid}/maps").read_text()]
    return engines, [pid for pid in children if pid not in engines]


@pytest.fixture(scope="module")
def server(bundle_path, store_path, tls):
    flags = "--frontends", 2, "--http-port", 0, "--cache-bytes", CACHE_BYTES, "--drain-seconds", 60
    flags += "--tls-cert", tls["cert"], "--tls-key", tls["key"], "--max-queue", MAX_QUEUE
    with Server(bundle_path, store_path, *flags, "--admin-token", ADMIN, "--app-token", APP) as running:
        yield running


@pytest.fixture(scope="module")
def tls(pem):
    return {"cert": pem / "server.crt", "key": pem / "server.key"}


@pytest.fixture(scope="module")
def connect(server, tls):
    return lambda *how, **options: server.client(*how, **{"token": ADMIN, "tls_ca": tls["cert"]} | options)


@pytest.fixture(scope="module")
def clients(connect):
    """One at each front end, and one over HTTP."""
    made = connect(retries=100), connect(retries=100), connect("http", retries=100)
    for client in made:
        client.recommend()
    return made


def test_front_ends_share_one_cache_and_one_set_of_metrics(server, clients):
    written = clients[0].recommend("u", events=events_of(range(20)))
    for client in clients[1:]:
        assert scored(client.recommend("u")) == pytest.approx(scored(written), abs=1e-4)
    assert [len(found) for found in processes_of(server)] == [1, 2]
    names = "workers", "frontends", "cache_users", "cache_hits_total", "model_info"
    assert [server.metric(f"ckv_{name}") for name in names] == [1, 2, 1, 2, 1]
    assert server.metric("ckv_requests_total", method="Recommend") == 6
    assert 0.99 * CACHE_BYTES < server.metric("ckv_cache_capacity_bytes") <= CACHE_BYTES
    assert 0 < server.metric("ckv_engine_cpu_seconds_total") < server.metric("process_cpu_seconds_total")
    assert server.get("/readyz")[0] == server.get("/livez")[0] == 200


def test_one_users_requests_keep_their_order_and_a_deletion_reaches_every_front_end(clients, user):
    requests = [RecommendRequest(user, events=events_of([n % 200])) for n in range(300)]
    clients[0].batch_recommend(requests[:20])
    assert {reply.source for reply in clients[1].stream_recommend(requests[20:])} == {"model"}
    stored = clients[2].get_history(user, page_size=1000).events
    assert [event.item_id for event in stored] == [f"item-{n % 200}" for n in range(300)]
    assert clients[0].delete_user(user)
    assert [client.recommend(user).source for client in clients] == ["popular"] * 3


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_tokens_guard_the_calls_that_are_passed_on_too(server, connect, transport):
    app, counted = connect(transport, token=APP), server.metric("ckv_requests_total", method="GetModel")
    refused("UNAUTHENTICATED", connect(transport, token=None).recommend)
    refused("UNAUTHENTICATED", connect(transport, token=None).similar_items, "item-1")
    refused("PERMISSION_DENIED", app.delete_user, "u")
    refused("PERMISSION_DENIED", app.get_model)
    refused("NOT_FOUND", app.similar_items, "new", match="does not know")
    assert connect(transport).get_model() and app.similar_items("item-1")
    assert server.metric("ckv_requests_total", method="GetModel") == counted + 2


def test_rules_merges_and_canaries_hold_through_front_ends(clients, bundle_path, user):
    clients[0].update_items([ItemUpdate(f"item-{n}", tags=["brand:acme"]) for n in (50, 51)])
    clients[0].ingest(events_of([1, 2], f"{user}/guest"))
    clients[2].merge_users(f"{user}/guest", user)
    (canary := small_bundle(2)).save(bundle_path.with_name("canary"))
    clients[2].load_model("canary", traffic_share=0.5)
    for client in clients:
        rules = {"boosts": {"brand:acme": 1000}, "max_per_tag": {"brand:": 1}, "include_tags": True}
        reply = client.recommend(user, 2, **rules)
        assert reply.source == "model" and [list(item.tags) for item in reply.items] == [["brand:acme"], []]
    versions = [
        [
            reply.model_version
            for reply in client.batch_recommend([RecommendRequest(str(n)) for n in range(40)])
        ]
        for client in clients
    ]
    assert versions[0] == versions[1] == versions[2] and 0 < versions[0].count(canary.version) < 40
    clients[1].drop_canary()


def test_a_swap_reaches_every_front_end_with_its_limits(clients, bundle_path):
    newer = small_bundle(1)
    newer.item_ids[-1] = "i" * 256
    newer.save(bundle_path.with_name("long-ids"))
    batch = [RecommendRequest("", 200)] * 100
    assert len(clients[1].batch_recommend(batch)) == 100
    version = clients[1].load_model("long-ids").model_version
    assert {client.recommend("u").model_version for client in clients} == {version}
    refused("INVALID_ARGUMENT", clients[1].batch_recommend, batch, match="the reply could take")


@pytest.mark.parametrize("victim", ["front end", pytest.param("engine", marks=pytest.mark.long)])
def test_a_killed_process_is_replaced_and_no_acknowledged_event_is_lost(server, connect, clients, victim):
    acknowledged, version = [], clients[0].get_model().model_version
    counted, restarts = map(server.metric, ("ckv_requests_total", "ckv_worker_restarts_total"))

    def send(thread, number):
        clients[thread].recommend(victim, events=[Event(item_id=f"{thread}/{number}")])
        acknowledged.append(f"{thread}/{number}")

    engines, frontends = processes_of(server)
    with in_threads(3, send):
        grows(acknowledged, 10)
        os.kill((engines if victim == "engine" else frontends)[0], signal.SIGKILL)
        if victim == "engine":
            eventually(lambda: server.get("/readyz")[0] == 503)
            refused("UNAVAILABLE", connect().recommend, match="engine")
            refused("UNAVAILABLE", connect("http").get_model, match="engine")
        else:
            assert server.get("/readyz")[0] == 200
        grows(acknowledged, 10)
    eventually(lambda: server.metric("ckv_worker_restarts_total") == restarts + 1)
    eventually(lambda: server.metric("ckv_frontends") == 2 and server.get("/readyz")[0] == 200)
    stored = clients[0].get_history(victim, page_size=1000).events
    assert sorted(event.item_id for event in stored) == sorted(acknowledged)
    assert clients[1].recommend("u").model_version == version
    assert len({*engines, *frontends} & {*children_of(server)}) == 2
    assert server.metric("ckv_requests_total") > counted and server.metric("ckv_queue_length") == 0


@contextmanager
def standing_still(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_an_engine_that_is_behind_gets_no_more_than_its_queue_and_a_refused_request_stores_nothing(
    server, clients, user
):
    batches = [
        [RecommendRequest(f"{user}/{b}/{n}", events=events_of([1])) for n in range(200)] for b in range(2)
    ]
    stored = server.metric("ckv_events_total")
    with ThreadPoolExecutor() as pool, standing_still(processes_of(server)[0][0]):
        calls = [pool.submit(clients[0].batch_recommend, batch) for batch in batches]
        eventually(lambda: server.metric("ckv_requests_total", code="RESOURCE_EXHAUSTED") == 400 - MAX_QUEUE)
    failed = [reply for call in calls for reply in call.result() if isinstance(reply, ClientError)]
    assert {error.code.name for error in failed} == {"RESOURCE_EXHAUSTED"}
    # The engine may refuse more of them, since its own upkeep takes places in the queue.
    assert 0 < server.metric("ckv_events_total") - stored == 400 - len(failed) <= MAX_QUEUE


def test_a_front_end_that_stands_still_holds_up_no_other(server, connect):
    def answers():
        with suppress(ClientError):
            return connect(timeout=0.5).recommend("u", events=events_of([1])).source == "model"

    with standing_still(processes_of(server)[1][0]):
        eventually(answers)  # Once a connection reaches the other.


def test_sigterm_finishes_running_calls_before_the_engine_stops(server, clients):
    children, streamed = children_of(server), server.metric("ckv_requests_total", method="StreamRecommend")

    def requests():
        yield RecommendRequest("last", events=events_of([1]))
        eventually(lambda: server.metric("ckv_requests_total", method="StreamRecommend") > streamed)
        server.process.terminate()
        eventually(lambda: server.get("/readyz")[0] == 503 and server.log.count('"draining"') == 3)
        yield RecommendRequest("last", events=events_of([2]))

    assert [reply.source for reply in clients[0].stream_recommend(requests())] == ["model", "model"]
    server.process.join(120)
    assert server.process.exitcode == 0 and not any(map(is_running, children))
    assert server.log.count('"stopped"') == 3 and '"stopped", "worker": 0' in server.log.splitlines()[-1]


def test_front_ends_and_workers_do_not_go_together(bundle_path, tmp_path):
    with pytest.raises(NotStarted, match="choose --frontends"):
        Server(bundle_path, tmp_path, "--frontends", 2, "--workers", 2)


@pytest.mark.skipif(not LONG, reason="set LONG_TRIALS=1")
def test_nothing_outlives_a_killed_supervisor(bundle_path, tmp_path):
    server = Server(bundle_path, tmp_path, "--frontends", 2)
    children = children_of(server)
    server.kill()
    eventually(lambda: not any(map(is_running, children)))
    assert server.log.count('"stopped"') == 3 and '"exception"' not in server.log
