"""What a real Envoy does with the shipped configuration."""

from contextlib import ExitStack

import grpc
import pytest

from collectivekv import Client
from collectivekv.v1 import recommender_pb2 as pb
from collectivekv.v1.recommender_pb2_grpc import RecommenderServiceStub
from envoy_harness import Replica, envoy
from service_harness import Server, ckv, eventually, small_bundle
from valkey_harness import Valkey, fresh

pytestmark = pytest.mark.long


@pytest.fixture
def bundle_path(tmp_path):
    small_bundle().save(tmp_path / "bundle")
    return tmp_path / "bundle"


def test_it_retries_a_failure_of_the_store_only_for_a_call_that_is_safe_to_repeat(bundle_path, tmp_path):
    request = pb.IngestRequest(events=[{"user_id": "u", "item_id": "a", "event_id": "e"}])
    with (
        Valkey() as valkey,
        Server(bundle_path, fresh(valkey.url)) as server,
        envoy([int(server.target.partition(":")[2])], tmp_path) as target,
        grpc.insecure_channel(target) as channel,
    ):
        valkey.fail_to_save()
        for vouched, tries in (("false", 1), ("true", 1 + 4)):
            with pytest.raises(grpc.RpcError, match="MISCONF"):
                RecommenderServiceStub(channel).Ingest(request, 120, [("x-ckv-idempotent", vouched)])
            assert server.metric("ckv_requests_total", method="Ingest", code="UNAVAILABLE") == tries


def test_a_new_replica_takes_its_share_and_hardly_anyone_else_moves(tmp_path):
    def homes(ports):
        with envoy(ports, tmp_path) as target, Client(target, timeout=120) as client:
            eventually(lambda: len({client.recommend().model_version for _ in range(50)}) == len(ports))
            return [int(client.recommend(f"user-{n}").model_version) for n in range(1000)]

    with ExitStack() as stack:
        *old, new = [stack.enter_context(Replica()).port for _ in range(4)]
        moved = [now for then, now in zip(homes(old), homes([*old, new]), strict=True) if now != then]
    assert 180 < moved.count(new) < 320 and len(moved) - moved.count(new) < 20


def test_a_load_test_through_it_keeps_each_user_on_one_replica(bundle_path, tmp_path):
    (log := tmp_path / "events.csv").write_text("user_id,item_id\nu,item-1\nu,item-2\n")
    with (
        Server(bundle_path, tmp_path / "store") as a,
        Server(bundle_path, tmp_path / "store") as b,
        envoy([int(server.target.partition(":")[2]) for server in (a, b)], tmp_path) as target,
        Client(target, timeout=120) as client,
    ):
        eventually(lambda: client.recommend() and all(s.metric("ckv_requests_total") for s in (a, b)))
        load = "--rate", 200, "--duration", 1, "--users", 30, "--timeout", 60
        assert ckv("loadtest", "--target", target, "--events", log, *load)["errors"] == 0
        misses = [server.metric("ckv_cache_misses_total") for server in (a, b)]
    assert sum(misses) == 30 and min(misses) > 0
