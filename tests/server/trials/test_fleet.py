"""Replicas on a real Valkey, behind a real Envoy. LONG_TRIALS=1 runs them at length; add -s."""

import itertools
import random
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ckv_loadtest.local_valkey import free_port
from ckv_store.base import open_store
from click_harness import synthetic_rows, write_rows
from collectivekv import Client, ClientError, Event
from collectivekv.v1 import recommender_pb2 as pb
from collectivekv.v1.recommender_pb2_grpc import RecommenderServiceStub
from envoy_harness import envoy
from service_harness import (
    ADMIN,
    LONG,
    Server,
    ckv,
    events_of,
    eventually,
    grows,
    in_threads,
    refused,
    shell,
    write_recent_log,
)
from trial_figures import record
from valkey_harness import Valkey, fresh

DEPLOY = Path(__file__).parents[3] / "deploy"

pytestmark = pytest.mark.long


@pytest.fixture
def valkey():
    with Valkey() as running:
        running.store = fresh(running.url)
        yield running


def takes_calls(client, server):
    client.recommend()
    return server.metric("ckv_requests_total")


def test_replicas_killed_behind_envoy_fail_no_retried_request_and_lose_nothing(bundle_path, valkey, tmp_path):
    """Three kinds of caller: our client, which retries; one that lets Envoy retry; one without event ids."""
    kills, rng, ports = 10 if LONG else 2, random.Random(0), [free_port() for _ in range(3)]
    acknowledged, unanswered, results = [], [], []

    def status_of(kind, user, item, name):
        if kind == 0:
            return client.recommend(user, events=[Event(item_id=item, event_type=name)]).outcomes[0].status
        event = pb.Event(item_id=item, event_type=name, event_id=name if kind == 1 else "")
        headers = (("x-ckv-user", user), ("x-ckv-idempotent", "true" if kind == 1 else "false"))
        reply = stub.Recommend(pb.RecommendRequest(user_id=user, events=[event]), 120, headers)
        return pb.EventStatus.Name(reply.outcomes[0].status).removeprefix("EVENT_STATUS_").lower()

    def send(thread, number):
        kind, name = thread % 3, f"{thread}/{number}"
        try:
            status = status_of(kind, f"user-{(7 * number + thread) % 60}", f"item-{number % 200}", name)
            acknowledged.append(name)
        except (ClientError, grpc.RpcError) as error:
            status = (error.code if isinstance(error, ClientError) else error.code()).name
            # CANCELLED is a live replica shedding load, after the machine starved it for two seconds.
            assert status == "CANCELLED" or (kind, status) == (2, "UNAVAILABLE")
            unanswered.append(name)
        results.append((kind, status))

    with ExitStack() as stack:

        def start(port):
            return stack.enter_context(Server(bundle_path, valkey.store, "--port", port))

        replicas = [start(port) for port in ports]
        target = stack.enter_context(envoy(ports, tmp_path))
        client = stack.enter_context(Client(target, timeout=120))
        stub = RecommenderServiceStub(stack.enter_context(grpc.insecure_channel(target)))
        eventually(lambda: all(takes_calls(client, replica) for replica in replicas))

        for _, user in itertools.product(range(3), range(40)):
            client.recommend(f"loyal-{user}", events=events_of([1]))
        residents = [replica.metric("ckv_cache_users") for replica in replicas]
        assert sum(residents) == 40 and min(residents) > 0  # Each user has been to one replica only.

        with in_threads(12, send):
            for victim in itertools.islice(itertools.cycle(range(3)), kills):
                grows(acknowledged, rng.randrange(50, 300 if LONG else 100))
                replicas[victim].kill()
                grows(acknowledged, 50)
                replicas[victim] = start(ports[victim])
                eventually(lambda victim=victim: replicas[victim].metric("ckv_requests_total"))

    with closing(open_store(valkey.store)) as store:
        stored = Counter(e.event_type for n in range(60) for e in store.history(f"user-{n}", 10**6))
    assert set(stored.values()) == {1} and set(acknowledged) <= set(stored) <= {*acknowledged, *unanswered}
    retried, unretried = (Counter(s for kind, s in results if (kind < 2) == ids) for ids in (True, False))
    record("envoy", kills=kills, acknowledged=len(acknowledged), with_ids=retried, without_ids=unretried)


def test_readiness_follows_the_store_and_liveness_does_not(bundle_path, valkey):
    with Server(bundle_path, valkey.store) as server, grpc.insecure_channel(server.target) as channel:
        client, checks = server.client(), health_pb2_grpc.HealthStub(channel)

        def probes():
            serving = checks.Check(health_pb2.HealthCheckRequest()).status
            return (
                serving == health_pb2.HealthCheckResponse.SERVING,
                server.get("/readyz")[0],
                server.get("/livez")[0],
            )

        before = client.recommend("u", events=events_of([1, 2]))
        assert probes() == (True, 200, 200)
        valkey.kill()
        began = time.monotonic()
        eventually(lambda: probes() == (False, 503, 200))
        failing = time.monotonic() - began
        refused("UNAVAILABLE", client.recommend, "u")
        valkey.start()
        began = time.monotonic()
        eventually(lambda: probes() == (True, 200, 200))
        print(f"not ready after {failing:.1f} s; ready again after {time.monotonic() - began:.1f} s")
        assert client.recommend("u").item_ids == before.item_ids


@pytest.mark.timeout(3600)
@pytest.mark.skipif(not LONG, reason="trains three models")
def test_the_cron_jobs_script_rolls_out_only_a_model_that_passes(valkey, tmp_path):
    write_recent_log(tmp_path)
    shape, models = ("--width", 32, "--window", 32), tmp_path / "models"
    ckv(
        "train",
        tmp_path / "events.csv",
        *shape,
        "--epochs",
        1,
        "--until",
        int(time.time()) - 2 * 86_400,
        "--out",
        models / "first",
    )
    ckv("ingest", tmp_path / "events.csv", "--store", valkey.store)

    def retrain(**env):
        env |= {"CKV_STORE": valkey.store, "CKV_TARGET": one.target, "CKV_TOKEN": ADMIN}
        script = DEPLOY / "helm" / "collectivekv" / "files" / "retrain.sh"
        return shell(
            f"sh {script} --epochs 1 --distill-epochs 1", tmp_path, **env, MODELS=str(models)
        ).returncode

    with (
        Server(models / "first", valkey.store, "--admin-token", ADMIN) as one,
        Server(models / "first", valkey.store) as other,
    ):
        first = other.client().recommend().model_version
        # The served model has trained on the last five days, so no test on them can pass.
        assert retrain(TEST_HOURS="120") == 3
        assert one.client(token=ADMIN).get_model().model_version == first
        assert retrain(MAX_DROP="0.5") == 0  # Models this small differ by chance.
        second = one.client(token=ADMIN).get_model()
        assert second.previous_model_version == first != second.model_version
        eventually(lambda: other.client().recommend("user-1").model_version == second.model_version)
        assert second.encoder_version == ckv("inspect", models / "first")["encoder_version"]
        assert retrain(MAX_DROP="0.9", RETRAIN_DAYS="0") == 0
        assert one.client(token=ADMIN).get_model().encoder_version != second.encoder_version
    assert [path.name for path in models.iterdir()] == ["first"]


def test_the_cron_jobs_script_retrains_a_click_model(tmp_path):
    shift, models = int(time.time()) - 1_700_040_000, tmp_path / "models"
    log = write_rows(tmp_path / "log.csv", [(u, i, t + shift, c, k) for u, i, t, c, k in synthetic_rows()])
    shape = "--model", "sim", "--search", "hard", "--width", 16, "--window", 12, "--epochs", 1
    first = ckv("train", log, *shape, "--until", 1_700_010_000 + shift, "--out", models / "first")
    ckv("ingest", log, "--store", tmp_path / "store", "--bundle", models / "first", "--keep-all")
    with Server(models / "first", tmp_path / "store", "--admin-token", ADMIN) as server:
        env = {"CKV_STORE": str(tmp_path / "store"), "CKV_TARGET": server.target, "CKV_TOKEN": ADMIN}
        script = DEPLOY / "helm" / "collectivekv" / "files" / "retrain.sh"
        done = shell(f"sh {script} --epochs 2", tmp_path, **env, MODELS=str(models), MAX_DROP="0.5")
        assert done.returncode == 0, done.stderr
        status = server.client(token=ADMIN).get_model()
    assert status.previous_model_version == first["model_version"] != status.model_version
