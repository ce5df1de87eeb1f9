"""Each call, against a real server and the model's own forward pass."""

import asyncio
import inspect
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from ckv_loadtest.local_server import LocalServer
from collectivekv import AsyncClient, Client, ClientError, DeleteResult, Event, RecommendRequest, TagFilter
from service_harness import (
    ADMIN,
    ITEMS,
    NotStarted,
    Server,
    best,
    ckv,
    events_of,
    model_scores,
    refused,
    scored,
    small_bundle,
)

HISTORY = [7 * n % 61 for n in range(90)]  # Longer than the receptive field, with repeats.
UNSEEN = [item for item in range(ITEMS) if item not in HISTORY]


@pytest.fixture(
    scope="module", params=[0, pytest.param(2, marks=pytest.mark.long)], ids="frontends={}".format
)
def server(request, bundle_path, tmp_path_factory):
    flags = "--admin-token", ADMIN, "--http-port", 0, "--frontends", request.param
    with Server(bundle_path, tmp_path_factory.mktemp("store"), *flags) as running:
        yield running


def assert_is_the_models_answer(reply, bundle, history, among, k=10):
    scores = model_scores(bundle.model, history)
    assert reply.source == "model" and reply.model_version == bundle.version
    assert reply.item_ids == best(scores, k, among)
    expected = [scores[bundle.item_index[item_id]].item() for item_id in reply.item_ids]
    assert [item.score for item in reply.items] == pytest.approx(expected, abs=1e-4)


def test_ingested_and_carried_events_give_the_models_answer(client, bundle, user):
    assert client.ingest(events_of(HISTORY[:80], user)).accepted == 80
    for item in HISTORY[80:]:
        reply = client.recommend(user, events=events_of([item]))
    assert_is_the_models_answer(reply, bundle, HISTORY, UNSEEN)
    assert_is_the_models_answer(
        client.recommend(user, 500, include_seen=True), bundle, HISTORY, range(ITEMS), 500
    )


def test_the_papers_pipeline_is_served(tmp_path):
    bundle = small_bundle(code="paper")
    bundle.save(tmp_path / "bundle")
    flags = ("--search", "faiss", "--attention", "expand")
    with (
        LocalServer(tmp_path / "bundle", tmp_path / "store", *flags) as server,
        Client(server.target, timeout=120) as client,
    ):
        client.recommend("u", events=events_of(HISTORY[:80]))
        for item in HISTORY[80:]:
            reply = client.recommend("u", events=events_of([item]))
        assert server.metric("ckv_cache_hits_total") == 10
    assert server.process.returncode == 0
    assert_is_the_models_answer(reply, bundle, HISTORY, UNSEEN)


def test_ingest_reports_each_events_outcome(client, user):
    event = Event(user_id=user, item_id="item-1")
    result = client.ingest([event, event, replace(event, item_id="item-2")])
    assert (result.accepted, result.duplicates, result.conflicts) == (1, 1, 1)
    assert [(o.event_id, o.status) for o in result.outcomes] == [
        (event.event_id, s) for s in ("accepted", "duplicate", "conflict")
    ]


def test_a_user_with_no_usable_history_gets_popular_items(server, client, user):
    unknown = server.metric("ckv_unknown_item_events_total")
    for reply in (client.recommend(user, 3), client.recommend(user, 3, events=[Event(item_id="new")])):
        assert (reply.source, reply.item_ids) == ("popular", ["item-0", "item-1", "item-2"])
    assert server.metric("ckv_unknown_item_events_total") == unknown + 1


@pytest.mark.parametrize("length", [5, 90])
def test_an_anonymous_session_is_answered_and_not_stored(server, client, bundle, length):
    stored, history = server.metric("ckv_events_total"), HISTORY[:length]
    reply = client.recommend(events=events_of(history, first_time=1000)[::-1])
    assert_is_the_models_answer(reply, bundle, history, set(range(ITEMS)) - set(history))
    assert server.metric("ckv_events_total") == stored


def test_rank_orders_the_candidates_and_puts_unknown_ones_last(client, bundle, user):
    candidates = [HISTORY[0], *UNSEEN[:20]]
    item_ids = ["new", *(f"item-{item}" for item in candidates * 2), "newer"]
    reply = client.rank(user, item_ids, events=events_of(HISTORY))
    assert [(item.item_id, item.unscored) for item in reply.items[-2:]] == [("new", True), ("newer", True)]
    assert_is_the_models_answer(replace(reply, items=reply.items[:-2]), bundle, HISTORY, candidates, 99)
    assert len(client.rank(user, item_ids, include_seen=False).items) == 22
    assert client.rank(user, []).items == []
    assert client.rank("nobody", ["new", "item-9", "item-3"]).item_ids == ["item-3", "item-9", "new"]


def test_similar_items_are_the_nearest_by_cosine(client, bundle):
    vectors = bundle.model.item_vectors
    cosines = torch.cosine_similarity(vectors, vectors[5:6])
    items = client.similar_items("item-5", 7)
    assert [item.item_id for item in items] == best(cosines, 7, set(range(ITEMS)) - {5})
    assert items[0].score == pytest.approx(cosines.topk(2).values[1].item(), abs=1e-3)
    refused("NOT_FOUND", client.similar_items, "new")


def test_a_history_comes_in_pages_oldest_first(server, client, user):
    times = [datetime(year, 1, 1, 0, 0, 0, 7, UTC) for year in (1, 1969, 2001, 2001, 2001, 2002)]
    events = [
        Event(user_id=user, item_id=f"00{n}", time=time, event_type="view") for n, time in enumerate(times)
    ]
    client.ingest([events[-1], *events[:-1]])
    first = client.get_history(user, page_size=3)
    second = client.get_history(user, page_size=3, page_token=first.next_page_token)
    assert first.events + second.events == events and not second.next_page_token
    refused("INVALID_ARGUMENT", client.get_history, user, page_token="rubbish")


def test_deleted_events_leave_the_answer_of_a_history_that_never_had_them(client, bundle, user):
    events = events_of([*UNSEEN[:2], *HISTORY, UNSEEN[2]], first_time=1000)
    gone = [events[0], events[1], events[-1]]
    client.recommend(user, events=events)
    ids = [event.event_id for event in gone]
    assert client.delete_events(user, [*ids, "never sent"]) == DeleteResult(3, erasure_delayed=False)
    reply = client.recommend(user, 500, events=gone)
    assert {outcome.status for outcome in reply.outcomes} == {"erased"}
    assert_is_the_models_answer(reply, bundle, HISTORY, UNSEEN, 500)
    assert client.delete_events(user, ids).deleted == 0
    for bad, message in (([], "event_ids is empty"), ([""], "is empty"), (["e"] * 1001, "1001 event ids")):
        refused("INVALID_ARGUMENT", client.delete_events, user, bad, match=message)


def test_calls_for_one_user_name_them_in_a_header():
    headers = []

    class Listener(grpc.GenericRpcHandler):
        def service(self, call):
            headers.append(dict(call.invocation_metadata).get("x-ckv-user"))
            return grpc.unary_unary_rpc_method_handler(lambda *_: b"")

    server = grpc.server(ThreadPoolExecutor(1), [Listener()])
    target, odd = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", "é/a b\n"
    server.start()

    async def rank():
        async with AsyncClient(target, timeout=120) as other:
            await other.rank(odd, [])

    with Client(target, timeout=120) as client:
        client.recommend(odd)
        client.ingest(events_of([1, 2], odd))
        client.batch_recommend([RecommendRequest(odd)] * 2)
        asyncio.run(rank())
        client.recommend()
        client.ingest(events_of([1], "a") + events_of([1], "b"))
        client.get_items(["a"])
    server.stop(None).wait()
    assert headers == ["%C3%A9%2Fa%20b%0A"] * 4 + [None] * 3


def test_a_bad_request_fails_no_other_in_its_batch_or_stream(client, user):
    requests = [
        RecommendRequest(user, 0 if n == 3 else 5, events=events_of([n]), request_id=str(n)) for n in range(8)
    ]
    requests[3] = replace(requests[3], k=-1)
    batch = client.batch_recommend(requests)
    streamed = client.stream_recommend(replace(request, user_id=f"{user}-2") for request in requests)
    stream = sorted(streamed, key=lambda result: result.request_id)
    for results in (batch, stream):
        assert [result.request_id for result in results] == [str(n) for n in range(8)]
        assert [isinstance(result, ClientError) for result in results] == [n == 3 for n in range(8)]
    assert scored(batch[-1]) == pytest.approx(scored(stream[-1]), abs=1e-4)
    assert [event.item_id for event in client.get_history(user).events] == [
        f"item-{n}" for n in range(8) if n != 3
    ]
    assert client.batch_recommend([]) == []


def test_a_stream_longer_than_its_window_is_answered_in_full(client, user):
    results = list(client.stream_recommend(RecommendRequest(user, request_id=str(n)) for n in range(700)))
    assert [(result.request_id, result.source) for result in results] == [
        (str(n), "popular") for n in range(700)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 501}, "k is 501"),
        ({"events": events_of([1] * 1000)}, "1001 events"),
        ({"events": [Event(item_id="é" * 129)]}, r"events\[1\].item_id has 258 bytes"),
        ({"events": [Event(item_id="")]}, "item_id is empty"),
        ({"events": [Event(item_id="a", user_id="another")]}, "differs"),
        ({"exclude_item_ids": ["a"] * 5000, "allow": ["b"] * 5001}, "10001 filter ids"),
        ({"tags": TagFilter(any_of=["t"] * 65)}, "65 tags"),
    ],
)
def test_a_request_past_a_limit_stores_nothing(client, user, arguments, message):
    events = [Event(item_id="item-1"), *arguments.get("events", ())]
    refused("INVALID_ARGUMENT", client.recommend, user, **arguments | {"events": events}, match=message)
    assert client.get_history(user).events == []


def test_limits_on_whole_calls(client, tmp_path):
    refused("INVALID_ARGUMENT", client.rank, "u", ["a"] * 2049, match="2049 candidates")
    refused("INVALID_ARGUMENT", client.batch_recommend, [RecommendRequest()] * 257, match="257 requests")
    replace(small_bundle(), item_ids=[f"{n:0256}" for n in range(ITEMS)]).save(tmp_path / "bundle")
    with Server(tmp_path / "bundle", tmp_path / "store") as server:
        requests = [RecommendRequest("u", 500, events=events_of([1]))] * 100
        refused("INVALID_ARGUMENT", server.client().batch_recommend, requests, match="the reply could take")
        assert server.metric("ckv_events_total") == 0


def test_the_async_client_answers_as_the_blocking_one_does(server, client, user):
    async def requests():
        yield RecommendRequest(user)

    async def run():
        async with AsyncClient(server.target, timeout=120) as other:
            await other.ingest(events_of(HISTORY, user))
            with pytest.raises(ClientError, match="INVALID_ARGUMENT"):
                await other.recommend(user, -1)
            replies = await asyncio.gather(*(other.recommend(user) for _ in range(3)))
            return replies + [reply async for reply in other.stream_recommend(requests())]

    assert [reply.item_ids for reply in asyncio.run(run())] == [client.recommend(user).item_ids] * 4
    assert {name for name in dir(Client) if name[0] != "_"} == {
        name for name in dir(AsyncClient) if name[0] != "_"
    }
    assert list(inspect.signature(client.recommend).parameters)[:2] == ["user_id", "k"]


def test_the_recommend_command(server, client, user):
    reply = client.recommend(user, 3, events=events_of([1, 2]))
    result = ckv("recommend", user, "--k", 3, "--target", server.target)
    assert [item["item_id"] for item in result["items"]] == reply.item_ids


def test_health_and_reflection(server):
    with grpc.insecure_channel(server.target) as channel:
        services = {f"collectivekv.v1.{name}Service" for name in ("Recommender", "Catalogue", "Admin")}
        assert services < set(ProtoReflectionDescriptorDatabase(channel).get_services())
        for name in ("", *services):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert reply.status == reply.SERVING


def test_metrics_count_what_happened(server, client, user):
    def read():
        return [
            server.metric("ckv_requests_total", method="Recommend", code="OK"),
            server.metric("ckv_requests_total", method="Recommend", code="INVALID_ARGUMENT"),
            server.metric("ckv_request_duration_seconds_count", method="Recommend"),
            *map(server.metric, ("ckv_cache_hits_total", "ckv_cache_misses_total", "ckv_cache_users")),
            server.metric("ckv_events_total", status="accepted"),
        ]

    before, size = read(), server.metric("ckv_cache_bytes")
    for items in (HISTORY, [1], []):
        client.recommend(user, events=events_of(items))
    refused("INVALID_ARGUMENT", client.recommend, user, -1)
    assert [now - then for now, then in zip(read(), before, strict=True)] == [3, 1, 3, 2, 1, 1, 91]
    assert server.metric("ckv_cache_bytes") > size


@pytest.mark.parametrize("flag", ["--port", "--http-port", "--metrics-port"])
def test_a_taken_port_is_one_line(bundle_path, tmp_path, flag):
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken,
        pytest.raises(NotStarted) as caught,
    ):
        Server(bundle_path, tmp_path, flag, taken.getsockname()[1])
    assert str(caught.value).count("\n") == 1 and f"({flag}): Address already in use" in str(caught.value)


def test_a_damaged_bundle_is_one_line(bundle, tmp_path):
    bundle.save(tmp_path / "bundle")
    (tmp_path / "bundle" / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(NotStarted, match=r"\AError: the bundle .* is damaged: .*\n\Z"):
        Server(tmp_path / "bundle", tmp_path / "store")
    assert not (tmp_path / "store").exists()
