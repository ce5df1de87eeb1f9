"""What is particular to HTTP. The API's own tests, in ../handlers, run over it too."""

import asyncio
import gzip
import json
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from google.protobuf import descriptor_pb2, timestamp_pb2
from google.protobuf.compiler import plugin_pb2

from ckv_models.errors import InputError
from ckv_server.handlers.access import Access
from ckv_server.handlers.endpoints import Endpoint
from ckv_server.http.routes import MAX_BODY_BYTES
from ckv_server.http.server import HttpServer
from ckv_server.metrics import Metrics
from ckv_server.settings import ServerSettings
from collectivekv.v1 import recommender_pb2 as pb
from http_harness import JSON, RECOMMEND, UNARY, connection_to, send
from service_harness import ADMIN, Server, program, shell

DOC = (Path(__file__).parents[3] / "docs" / "http.md").read_text()
SHOP = "https://shop.example"
INGEST, SIMILAR = (RECOMMEND.replace("/Recommend", f"/{name}") for name in ("Ingest", "SimilarItems"))


@pytest.fixture(scope="module")
def server(bundle_path, store_path):
    flags = "--http-port", 0, "--http-origins", "https://Shop.example:443/, http://localhost:3000"
    with Server(bundle_path, store_path, *flags, "--admin-token", ADMIN) as running:
        yield running


@pytest.fixture
def url(server):
    return server.http_url


def failure(*arguments, **named):
    status, _, body = send(*arguments, **named)
    return status, json.loads(body)["code"], json.loads(body)["message"]


def test_it_is_off_unless_asked_for():
    assert ServerSettings().http_port is None


def test_json_is_protobufs_own_in_either_spelling(url, client, user):
    events = [{"item_id": "item-1", "time": "2024-05-01T12:00:00+02:00"}, {"itemId": "é\U0001f600"}]
    status, headers, body = send(url, body={"user_id": user, "k": "3", "events": events, "tags": None})
    reply = json.loads(body)
    assert (status, headers["Content-Type"], reply["source"]) == (200, "application/json", "SOURCE_MODEL")
    assert [(item["itemId"], item["score"]) for item in reply["items"]] == [
        (item.item_id, pytest.approx(item.score, abs=1e-4)) for item in client.recommend(user, 3).items
    ]
    history = json.loads(send(url, RECOMMEND.replace("/Recommend", "/GetHistory"), {"userId": user})[2])
    assert (history["events"][0]["time"], history["events"][1]["itemId"]) == ("2024-05-01T10:00:00Z", "é😀")
    assert send(url, body=b"")[0] == send(url, body=b"\xef\xbb\xbf{}")[0] == 200


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"userid": "u"}', 'no field named "userid"'),
        ('{"userId": 7}', "userId"),
        ('{"events": [{"itemId": 7}]}', "itemId"),
        ('{"k": 1.5}', "k field"),
        ('{"k": 1, "k": 2}', "same key twice"),
        ('{"time": "2024-05-01"}', "time field"),
        ('{"userId": "\\ud800"}', "userId"),
        ('{"\\ud800": 1}', "not a valid RecommendRequest"),
        ("{'k': 1}", "not JSON"),
        ("[]", "JSON object"),
        (b"\xff", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('{"k": ' + "9" * 10_000 + "}", "not JSON"),
        ('{"events": [' + "{}," * 20_000 + "{}]}", "20001 entries"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body_is_explained_and_counted(server, url, body, message):
    counted = server.metric("ckv_requests_total", method="Recommend", code="INVALID_ARGUMENT")
    status, code, text = failure(url, body=body)
    assert (status, code) == (400, "invalid_argument") and message in text
    assert server.metric("ckv_requests_total", method="Recommend", code="INVALID_ARGUMENT") == counted + 1


def generated(rng, message, depth=0):
    odd = [
        None,
        True,
        -1,
        2**70,
        1e308,
        float("nan"),
        "",
        "NaN",
        "\0",
        "u",
        [],
        [None],
        [[]],
        {},
        {"": {}},
        5,
    ]

    def value(field):
        if field.message_type and depth < 3 and rng.random() < 0.7:
            return generated(rng, field.message_type, depth + 1)
        return rng.choice(odd) if rng.random() < 0.5 else "u" if field.type == field.TYPE_STRING else 1

    chosen = rng.sample(list(message.fields), min(len(message.fields), rng.randrange(3)))
    return {field.json_name: rng.choice([value(field), [value(field)]]) for field in chosen}


def test_every_unary_call_is_served_and_no_json_is_an_internal_error(url):
    rng, headers = random.Random(0), JSON | {"Authorization": f"Bearer {ADMIN}"}
    for path, rpc in UNARY.items():
        replies = [send(url, path, generated(rng, rpc.input_type), headers) for _ in range(30)]
        codes = {"ok" if status == 200 else json.loads(body)["code"] for status, _, body in replies}
        assert codes <= {"ok", "invalid_argument", "not_found", "failed_precondition"}, path


def test_what_is_not_a_call_is_refused(server, url):
    for path in ("/", "/metrics", f"{RECOMMEND}/", RECOMMEND.replace("/Recommend", "/StreamRecommend")):
        assert failure(url, path)[:2] == failure(url, path, method="GET")[:2] == (404, "unimplemented")
    assert failure(url, method="GET")[0] == 405
    for kind in ("application/x-www-form-urlencoded", "text/plain", "application/grpc", "json"):
        status, _, message = failure(url, headers={"Content-Type": kind})
        assert status == 415 and "application/json" in message
    assert send(url, headers={"content-type": "Application/JSON; charset=utf-8", "X-Name": b"\xe9"})[0] == 200
    assert [server.get(path)[0] for path in ("/metrics", "/", "/metric", "/readyz/")] == [200, 200, 404, 404]


def test_a_body_past_the_limit_is_refused_unread_however_it_comes(url):
    with closing(connection_to(url)) as connection:
        connection.request("POST", RECOMMEND, headers=JSON | {"Content-Length": str(MAX_BODY_BYTES + 1)})
        assert json.load(connection.getresponse())["code"] == "resource_exhausted"
    large, zipped = b"{}".ljust(MAX_BODY_BYTES + 1), JSON | {"Content-Encoding": "gzip"}
    assert failure(url, body=iter([large]))[:2] == (429, "resource_exhausted")
    assert failure(url, body=gzip.compress(large), headers=zipped)[:2] == (429, "resource_exhausted")
    assert send(url, body=large[:-1])[0] == send(url, body=gzip.compress(b"{}"), headers=zipped)[0] == 200


def test_a_stranger_is_refused_before_a_large_body_is_parsed(url):
    assert failure(url, "/collectivekv.v1.AdminService/LoadModel", b"[" * 100_000)[1] == "unauthenticated"


def test_only_listed_pages_may_call_from_a_browser(url, client, user):
    body = {"events": [{"userId": user, "itemId": "a"}]}
    for origin in ("https://other.example", f"{SHOP}.other.example", "http://shop.example", "null", url):
        for method in ("OPTIONS", "POST"):
            status, headers, _ = send(url, INGEST, body, JSON | {"Origin": origin}, method)
            assert status == 403 and "Access-Control-Allow-Origin" not in headers
    assert client.get_history(user).events == []

    status, headers, _ = send(url, INGEST, None, {"Origin": SHOP}, "OPTIONS")
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, SHOP)
    needed = {"authorization", "content-type", "connect-protocol-version", "connect-timeout-ms"}
    assert needed <= set(headers["Access-Control-Allow-Headers"].split(", "))
    for sent, expected in ((body, 200), ({"k": 1}, 400)):
        status, headers, _ = send(url, INGEST, sent, JSON | {"Origin": SHOP})
        assert (status, headers["Access-Control-Allow-Origin"]) == (expected, SHOP)


@pytest.mark.parametrize("origins", ["*", "null", "shop.example", "https://*.example", f"{SHOP}/app"])
def test_an_origin_that_no_browser_would_send_is_refused(origins):
    with pytest.raises(InputError, match="--http-origins has"):
        ServerSettings(http_port=0, http_origins=origins).completed(Path("bundle"))
    with pytest.raises(InputError, match="needs --http-port"):
        ServerSettings(http_origins=SHOP).completed(Path("bundle"))


def test_a_deadline_reaches_the_handler_and_ends_it():
    left, metrics = [], Metrics()

    async def wait(_, deadline):
        left.append(deadline - time.perf_counter())
        await asyncio.Event().wait()

    async def run(listener):
        descriptor = pb.DESCRIPTOR.services_by_name["RecommenderService"]
        endpoints = {rpc.name: Endpoint(wait, Access.APP, timed=True) for rpc in descriptor.methods}
        service = mock.Mock(descriptor=descriptor, endpoints=endpoints)
        server = HttpServer([service], listener, None, ServerSettings(), metrics)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            return await asyncio.to_thread(failure, url, headers=JSON | {"Connect-Timeout-Ms": "500"})
        finally:
            await server.stop()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(run(listener))[:2] == (504, "deadline_exceeded")
    labels = {"method": "Recommend", "code": "CANCELLED"}
    assert left[0] <= 0.5 and metrics.registry.get_sample_value("ckv_requests_total", labels) == 1


def test_a_stop_lets_a_running_call_finish_and_waits_for_no_idle_connection(bundle_path, tmp_path):
    with Server(bundle_path, tmp_path, "--http-port", 0, "--drain-seconds", 3600) as server:
        idle, busy = (connection_to(server.http_url) for _ in range(2))
        busy.request("POST", RECOMMEND, b"{", JSON | {"Content-Length": "2"})
        idle.request("POST", RECOMMEND, b"{}", JSON)
        idle.getresponse().read()
        server.process.terminate()
        assert idle.sock.recv(1) == b""
        busy.send(b"}")
        assert json.load(busy.getresponse())["source"] == "SOURCE_POPULAR"
        server.process.join(60)
        assert server.process.exitcode == 0


@pytest.fixture(scope="module")
def generated_client(tmp_path_factory):
    """What Connect's own protoc plugin writes."""
    files = [
        descriptor_pb2.FileDescriptorProto.FromString(m.DESCRIPTOR.serialized_pb) for m in (timestamp_pb2, pb)
    ]
    request = plugin_pb2.CodeGeneratorRequest(
        file_to_generate=[pb.DESCRIPTOR.name], parameter="protobuf=google", proto_file=files
    )
    plugin = Path(sys.executable).with_name("protoc-gen-connectrpc")
    output = subprocess.run(
        [plugin], input=request.SerializeToString(), capture_output=True, check=True
    ).stdout
    [code] = [
        f.content for f in plugin_pb2.CodeGeneratorResponse.FromString(output).file if "connect" in f.name
    ]
    module = {"__name__": "collectivekv.v1.recommender_connect", "__package__": "collectivekv.v1"}
    exec(code, module)
    return module["RecommenderServiceClientSync"]


@pytest.mark.parametrize("codec", [google_protobuf_binary_codec(), google_protobuf_json_codec()])
def test_a_generated_connect_client(generated_client, url, client, user, codec):
    with generated_client(url, codec=codec, timeout_ms=120_000) as connect:
        reply = connect.recommend(pb.RecommendRequest(user_id=user, events=[{"item_id": "item-1"}]))
        with pytest.raises(ConnectError, match="does not know") as caught:
            connect.similar_items(pb.SimilarItemsRequest(item_id="new"))
    assert [item.item_id for item in reply.items] == client.recommend(user).item_ids
    assert caught.value.code is Code.NOT_FOUND


def test_the_openapi_description_has_every_call_and_field_as_they_are_served(url, user):
    described = json.loads(send(url, "/openapi.json", None, {}, "GET")[2])
    schemas = described["components"]["schemas"]
    assert described["paths"].keys() == UNARY.keys()
    assert set(re.findall(r"schemas/(\w+)", json.dumps(described))) == schemas.keys()
    for rpc in UNARY.values():
        for message in (rpc.input_type, rpc.output_type):
            assert list(schemas[message.name]["properties"]) == [field.json_name for field in message.fields]
    request = schemas["RecommendRequest"]["properties"]
    assert request["k"] == {
        "type": "integer",
        "format": "int32",
        "description": "How many items. 0 means 10.",
    }
    assert [request[name]["type"] for name in ("events", "context", "time")] == ["array", "object", "string"]
    assert "anonymous session" in request["userId"]["description"] and "description" not in request["tags"]
    assert "durable" in described["paths"][INGEST]["post"]["description"]
    reply, schema = json.loads(send(url)[2]), schemas["RecommendResponse"]["properties"]
    assert reply.keys() <= schema.keys() and reply["source"] in schema["source"]["enum"]


@pytest.mark.parametrize(("language", "needs"), [("sh", "curl"), ("js", "node")])
def test_the_manuals_examples_run(url, tmp_path, language, needs):
    program(needs)
    blocks = re.findall(rf"(?s)```{language}\n(?!ckv serve)(.*?)```", DOC)
    (tmp_path / "example.mjs").write_text(text := "".join(blocks).replace("http://127.0.0.1:8080", url))
    done = shell(
        text if language == "sh" else "node example.mjs", tmp_path, ADMIN=ADMIN, no_proxy="127.0.0.1"
    )
    assert done.returncode == 0 and "item-" in done.stdout and '"code"' not in done.stdout, done
