"""A real Envoy with the shipped configuration, on loopback."""

import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from ckv_loadtest.local_valkey import free_port
from collectivekv import Client
from collectivekv.v1.recommender_pb2 import RecommendResponse
from collectivekv.v1.recommender_pb2_grpc import (
    RecommenderServiceServicer,
    add_RecommenderServiceServicer_to_server,
)
from service_harness import program

SHIPPED = Path(__file__).parents[1] / "deploy" / "envoy.yaml"


@contextmanager
def envoy(ports, directory, text=None, flags=("--disable-hot-restart", "--concurrency", "1")):
    """Puts loopback addresses in place of the configuration's own. Yields its target."""
    port, text = free_port(), text or SHIPPED.read_text()
    ends = [
        {"endpoint": {"address": {"socket_address": {"address": "127.0.0.1", "port_value": p}}}}
        for p in ports
    ]
    for old, new in {
        r"0\.0\.0\.0, port_value: 50050": f"127.0.0.1, port_value: {port}",
        "STRICT_DNS": "STATIC",
        r"(?s)lb_endpoints:.*?50051}": f"lb_endpoints: {json.dumps(ends)}",
    }.items():
        text, count = re.subn(old, new, text)
        assert count == 1
    (directory / "envoy.yaml").write_text(text)
    command = [program("envoy"), "-c", directory / "envoy.yaml", "--log-level", "error", *flags]
    with subprocess.Popen(command) as process:
        try:
            with Client(f"127.0.0.1:{port}", timeout=120, retries=200) as client:
                client.recommend()
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


class Replica(RecommenderServiceServicer):
    """Answers with its port as the model's version. The user `slow` waits for `released`."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()
        self.calls = []
        self._server = grpc.server(ThreadPoolExecutor(4))
        add_RecommenderServiceServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), self._server)
        self.port = self._server.add_insecure_port("127.0.0.1:0")

    def Recommend(self, request, context):
        header = dict(context.invocation_metadata()).get("x-ckv-user")
        self.calls.append((request.user_id, header, context.peer()))
        if request.user_id == "slow":
            self.entered.set()
            self.released.wait(120)
        return RecommendResponse(model_version=str(self.port))

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self._server.stop(None)
