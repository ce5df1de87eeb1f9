"""What a request costs the process that holds the model, with front ends and without."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from ckv_loadtest.bench.harness import K, Options, collective
from ckv_loadtest.local_server import LocalServer
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from ckv_store.base import open_store
from ckv_store.events import Event
from collectivekv._channel import Endpoint, open_channel
from collectivekv.v1 import recommender_pb2 as pb

_ROUNDS = 3
_MOST_FRONTENDS = 8
_UNARY_CALLERS = 16  # On each connection.
_FLAGS = "--max-batch", "256", "--max-wait-ms", "600000", "--log-level", "warning"
_SERVICE = "/collectivekv.v1.RecommenderService"


def run(options: Options) -> dict[str, Any]:
    """Each request stores an event for a resident user, and gets 100 items.

    The engine's `loop` is the thread that takes requests in and hands results out. The rest of its time is
    mostly the model's and the store's, which front ends do not change.
    """
    if not Path("/proc/self/task").exists():
        raise InputError("this benchmark reads threads' CPU time in /proc, so it needs Linux")
    frontends = min(_MOST_FRONTENDS, max(2, len(os.sched_getaffinity(0)) // 2))
    config, batch = collective(options.config), options.batch or 128
    users = [[f"user-{connection}-{n}" for n in range(batch)] for connection in range(frontends)]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        random_bundle(config).save(directory / "model")
        servers = {}
        for name, count in (("alone", 0), ("fed", frontends)):
            _store_histories(directory / name, [user for some in users for user in some], options)
            flags = "--frontends", str(count), "--device", str(options.device), *_FLAGS
            server = stack.enter_context(LocalServer(directory / "model", directory / name, *flags))
            channels = [stack.enter_context(open_channel(Endpoint(server.target))[0]) for _ in users]
            servers[name] = _Callers(server, channels, users)
            servers[name].measure("batch", 0)  # Makes the users resident.
        rounds: dict[str, list[float]] = {}
        for _ in range(_ROUNDS):
            for calls in ("batch", "unary"):
                for name, callers in servers.items():
                    for figure, value in callers.measure(calls, options.seconds / _ROUNDS).items():
                        rounds.setdefault(f"{calls}_{name}_{figure}", []).append(value)
    return {"frontends": frontends, "batch": batch} | {
        name: statistics.median(values) for name, values in rounds.items()
    }


def _store_histories(location: Path, users: list[str], options: Options) -> None:
    rng, config = np.random.default_rng(0), options.config
    with closing(open_store(location)) as store:
        for user in users:
            store.append([Event(user, f"item-{i}") for i in rng.integers(config.items, size=config.window)])


class _Callers:
    """Their messages are serialised once, and carry no event ids, so that callers cost little."""

    def __init__(self, server: LocalServer, channels: list[Any], users: list[list[str]]) -> None:
        self._server, self._loop_thread = server, _engine_thread(server.process.pid)
        self._callers: dict[str, list[tuple[Any, bytes]]] = {"batch": [], "unary": []}
        for channel, own in zip(channels, users, strict=True):
            requests = [
                pb.RecommendRequest(user_id=user, k=K, events=[pb.Event(item_id=f"item-{n}")])
                for n, user in enumerate(own)
            ]
            many = channel.unary_unary(f"{_SERVICE}/BatchRecommend", None, _replies)
            one = channel.unary_unary(f"{_SERVICE}/Recommend", None, _reply)
            whole = pb.BatchRecommendRequest(requests=requests)
            self._callers["batch"].append((many, whole.SerializeToString()))
            self._callers["unary"] += [(one, each.SerializeToString()) for each in requests[:_UNARY_CALLERS]]

    def measure(self, calls: str, seconds: float) -> dict[str, float]:
        latencies: list[float] = []

        def repeat(send: Any, message: bytes) -> int:
            answered = 0
            while not answered or time.perf_counter() < began + seconds:
                sent, replies = time.perf_counter(), send(message, timeout=600)
                latencies.append(time.perf_counter() - sent)
                if failed := [reply for reply in replies if reply.source != pb.SOURCE_MODEL]:
                    raise InputError(f"requests failed during the benchmark: {failed[0].error.message}")
                answered += len(replies)
            return answered

        before, began, callers = self._cpu_seconds(), time.perf_counter(), self._callers[calls]
        with ThreadPoolExecutor(len(callers)) as pool:
            answered = sum(pool.map(repeat, *zip(*callers, strict=True)))
        rate = answered / (time.perf_counter() - began)
        spent = {name: 1e6 * (now - before[name]) / answered for name, now in self._cpu_seconds().items()}
        return spent | {"rate": rate, "p99_ms": 1000 * float(np.percentile(latencies, 99))}

    def _cpu_seconds(self) -> dict[str, float]:
        return {
            "loop_us": int((self._loop_thread / "schedstat").read_text().split()[0]) / 1e9,
            "engine_us": self._server.metric("ckv_engine_cpu_seconds_total"),
            "all_us": self._server.metric("process_cpu_seconds_total"),
        }


def _reply(data: bytes) -> Any:
    return [pb.RecommendResponse.FromString(data)]


def _replies(data: bytes) -> Any:
    return pb.BatchRecommendResponse.FromString(data).responses


def _engine_thread(server: int) -> Path:
    """The main thread of whichever process has torch: the server's own, or a child's."""
    children = [
        int(pid) for f in Path(f"/proc/{server}/task").glob("*/children") for pid in f.read_text().split()
    ]
    engine = next(pid for pid in (*children, server) if "libtorch" in Path(f"/proc/{pid}/maps").read_text())
    return Path(f"/proc/{engine}/task/{engine}")
