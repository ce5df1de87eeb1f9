"""What callers are told when the store fails or the server stops, and whether they can retry it."""

import asyncio
import json
from collections import Counter

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from collectivekv.v1 import recommender_pb2 as pb
from collectivekv.v1.recommender_pb2_grpc import RecommenderServiceStub
from service_harness import Server
from valkey_harness import Valkey, fresh

POLICY = {
    "maxAttempts": 4,
    "initialBackoff": "0.01s",
    "maxBackoff": "0.01s",
    "backoffMultiplier": 1,
    "retryableStatusCodes": ["UNAVAILABLE"],
}


def test_a_retry_policy_of_grpcs_own_retries_a_failure_of_the_store(bundle_path):
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": POLICY}]})
    with (
        Valkey() as valkey,
        Server(bundle_path, fresh(valkey.url)) as server,
        grpc.insecure_channel(server.target, [("grpc.service_config", config)]) as channel,
    ):
        valkey.fail_to_save()
        with pytest.raises(grpc.RpcError, match="MISCONF"):
            RecommenderServiceStub(channel).Ingest(
                pb.IngestRequest(events=[{"user_id": "u", "item_id": "a"}])
            )
        assert server.metric("ckv_requests_total", method="Ingest", code="UNAVAILABLE") == 4


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.long)])
def test_callers_in_a_loop_get_only_unavailable_from_a_server_that_stops(bundle_path, tmp_path, workers):
    results = Counter()

    async def call(stub, user):
        request = pb.RecommendRequest(user_id=user, events=[{"item_id": "item-1"}])
        while True:
            try:
                await stub.Recommend(request, timeout=120)
            except grpc.RpcError as error:
                return error.code().name
            results["OK"] += 1
            if results["OK"] == 200:
                server.process.terminate()

    async def run():
        async with grpc.aio.insecure_channel(server.target) as channel:
            stub = RecommenderServiceStub(channel)
            return await asyncio.gather(*(call(stub, f"user-{n}") for n in range(16)))

    with Server(bundle_path, tmp_path, "--workers", workers) as server:
        assert asyncio.run(run()) == ["UNAVAILABLE"] * 16
        server.process.join(60)


def test_idle_streams_are_ended_and_do_not_hold_up_a_stop(bundle_path, tmp_path):
    async def run():
        async with grpc.aio.insecure_channel(server.target) as channel:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=120)
            await watch.read()
            streams = [RecommenderServiceStub(channel).StreamRecommend(timeout=120) for _ in range(500)]
            for stream in streams[::-50]:
                await stream.write(pb.RecommendRequest())
                await stream.read()
            server.process.terminate()
            assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
            return {(await call.code(), (await call.details())[:22]) for call in (*streams, watch)}

    with Server(bundle_path, tmp_path, "--drain-seconds", 3600) as server:
        assert asyncio.run(run()) == {(grpc.StatusCode.UNAVAILABLE, "the server is stopping")}
        server.process.join(60)
        assert server.process.exitcode == 0
