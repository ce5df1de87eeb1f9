"""The client's connections and times, against a server that only records what it gets."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import grpc
import numpy as np
import pytest

from collectivekv import Client, ClientError, Event
from collectivekv.v1 import admin_pb2, catalogue_pb2, recommender_pb2
from collectivekv.v1.recommender_pb2_grpc import (
    RecommenderServiceServicer,
    add_RecommenderServiceServicer_to_server,
)

NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)


class Recorder(RecommenderServiceServicer):
    def __init__(self):
        self.requests, self.peers = [], set()

    def Recommend(self, request, context):
        self.requests.append(request)
        self.peers.add(context.peer())
        return recommender_pb2.RecommendResponse()


@pytest.fixture
def recorder():
    recorder, server = Recorder(), grpc.server(ThreadPoolExecutor(1))
    add_RecommenderServiceServicer_to_server(recorder, server)
    recorder.port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield recorder
    server.stop(None)


@pytest.fixture
def proxy(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in ("grpc_proxy", "no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield listener


def test_each_client_has_a_connection_of_its_own(recorder):
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(Client(f"127.0.0.1:{recorder.port}")).recommend()
    assert len(recorder.peers) == 4


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "dns:///LocalHost", "ipv4:127.0.0.1"])
def test_a_call_to_this_machine_passes_a_proxy_by(recorder, proxy, host):
    with Client(f"{host}:{recorder.port}") as client:
        client.recommend()
    assert len(recorder.requests) == 1


def test_any_other_call_goes_to_the_proxy(proxy):
    proxy.settimeout(30)
    with Client("localhost.invalid:50051", timeout=0.2) as client:
        with suppress(ClientError):
            client.recommend()
        with proxy.accept()[0] as connection:
            assert connection.recv(100).startswith(b"CONNECT localhost.invalid:50051")


@pytest.mark.parametrize(
    "time",
    [
        NOON.astimezone(timezone(timedelta(hours=-7))),
        "2024-05-01T12:00:00Z",
        "2024-05-01 14:00+02:00",
        np.datetime64("2024-05-01T12"),
        np.datetime64("2024-05-01T12:00:00", "ns"),
        1_714_564_800,
        np.int32(1_714_564_800),
        np.float64(1_714_564_800),
        Decimal(1_714_564_800),
    ],
    ids=repr,
)
def test_every_usual_form_of_a_time_means_the_same(recorder, time):
    with Client(f"127.0.0.1:{recorder.port}") as client:
        client.recommend("u", events=[Event(item_id="a", time=time)], time=time)
    [request] = recorder.requests
    assert request.time.ToDatetime(UTC) == request.events[0].time.ToDatetime(UTC) == NOON


@pytest.mark.parametrize(
    "time",
    [
        NOON.replace(tzinfo=None),
        "2024-05-01T12:00:00",
        "yesterday",
        date(2024, 5, 1),
        np.datetime64("NaT", "s"),
        float("nan"),
        float("inf"),
        1_714_564_800_000,
    ],
    ids=repr,
)
def test_an_unclear_time_is_refused_with_the_forms_that_work(recorder, time):
    with (
        Client(f"127.0.0.1:{recorder.port}") as client,
        pytest.raises((TypeError, ValueError), match=r"the time .* is not a datetime with a time zone"),
    ):
        client.recommend("u", events=[Event(item_id="a", time=time)])
    assert not recorder.requests


@pytest.mark.parametrize("module", [admin_pb2, catalogue_pb2, recommender_pb2])
def test_the_protos_name_one_go_and_one_java_package(module):
    options = module.DESCRIPTOR.GetOptions()
    assert (options.go_package, options.java_package) == ("collectivekv/v1;collectivekvv1", "collectivekv.v1")
    assert options.java_multiple_files


def test_business_rules_reach_the_wire(recorder):
    with Client(f"127.0.0.1:{recorder.port}") as client:
        client.recommend(max_per_tag={"brand:": np.int64(2)}, boosts={"sale": 1}, include_tags=True)
        for wrong in ({"max_per_tag": {"brand:": 1.5}}, {"boosts": [("sale", 1)]}):
            with pytest.raises(TypeError, match=f"{next(iter(wrong))} must be a dict such as"):
                client.recommend(**wrong)
    rules = {"max_per_tag": [{"prefix": "brand:", "limit": 2}], "boosts": [{"tag": "sale", "add": 1}]}
    assert recorder.requests == [recommender_pb2.RecommendRequest(k=10, include_tags=True, **rules)]
