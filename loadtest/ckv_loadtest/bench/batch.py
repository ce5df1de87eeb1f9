"""A real server's CPU time for each request of a `BatchRecommend`, with each kind of cache."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ckv_loadtest.bench.harness import K, Options
from ckv_loadtest.bench.servers import full_window_histories, on_core, start_server, store_histories
from ckv_loadtest.local_server import LocalServer
from ckv_loadtest.traffic import Traffic
from ckv_models.errors import InputError
from collectivekv._channel import Endpoint, open_channel
from collectivekv.v1 import recommender_pb2 as pb
from collectivekv.v1.recommender_pb2_grpc import RecommenderServiceStub

_ROUNDS = 7
_FLAGS = "--saved-codes-bytes", "0", "--max-wait-ms", "600000"


def run(options: Options) -> dict[str, Any]:
    """Each request is for a resident user, stores an event durably, and gets 100 items."""
    batch = options.batch or 48
    traffic = Traffic(full_window_histories(options.config, batch), batch, K, seed=0)
    requests = traffic.requests()

    def ask(stub: Any, users: list[str]) -> None:
        call = pb.BatchRecommendRequest(requests=[next(requests) for _ in users])
        for request, user_id in zip(call.requests, users, strict=True):
            request.user_id = user_id
        for reply in stub.BatchRecommend(call).responses:
            if reply.source != pb.SOURCE_MODEL:
                raise InputError(f"requests failed during the benchmark: {reply.error.message}")

    with ExitStack() as stack:
        servers: dict[str, tuple[LocalServer, Any]] = {}
        for name, bundle in options.twins().items():
            store_histories(traffic, folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
            room = (
                "--cache-bytes",
                str((1 << 28) + 2 * batch * options.config.window * bundle.config.kv_bytes_per_event),
            )
            server = stack.enter_context(
                start_server(bundle, folder, "--device", str(options.device), *room, *_FLAGS)
            )
            stub = RecommenderServiceStub(stack.enter_context(open_channel(Endpoint(server.target))[0]))
            servers[name] = server, stub
            for user_id in traffic.user_ids:
                ask(stub, [user_id])
        costs: dict[str, list[float]] = {name: [] for name in servers}
        stack.enter_context(on_core(-1))
        for _ in range(_ROUNDS):
            for name, (server, stub) in servers.items():
                before, calls = server.metric("process_cpu_seconds_total"), 0
                end = time.perf_counter() + options.seconds / _ROUNDS
                while not calls or time.perf_counter() < end:
                    ask(stub, traffic.user_ids)
                    calls += 1
                spent = max(server.metric("process_cpu_seconds_total") - before, 0.01)
                costs[name].append(1e6 * spent / (calls * batch))
    ours, full = map(statistics.median, costs.values())
    return {"batch": batch, "collective_cpu_us": ours, "full_cpu_us": full, "speedup": full / ours}
