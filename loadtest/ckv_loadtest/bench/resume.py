"""A request for a user who is new to this replica: loading their codes from Valkey, or rebuilding them."""

from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import valkey

from ckv_loadtest.bench.harness import K, Options, collective, time_side_by_side
from ckv_loadtest.local_valkey import LocalValkey
from ckv_models.synthetic import random_bundle
from ckv_server.engine.core import Engine
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import Job, RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.model import ServedModel
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import Store, open_store
from ckv_store.events import Event

_ROOM_BYTES = 1 << 28
_USERS = 16  # Only the first is timed. The rest steady the figure for memory.


def run(options: Options) -> dict[str, Any]:
    """Both contenders are whole requests, with every read of the store, the step and the search."""
    config = collective(options.config)
    engine = Engine(random_bundle(config), EngineOptions(_ROOM_BYTES, options.device))
    engine.warm_up()
    with LocalValkey() as server, closing(open_store(f"{server.url}?timeout=60")) as store:
        event_bytes = _fill(store, server, config.items, config.window)
        model, metrics = ServedModel(engine, store), Metrics()
        saver = CodeSaver(store, _ROOM_BYTES, metrics)
        loading = Scheduler(model, store, saver, metrics)
        rebuilding = Scheduler(model, store, CodeSaver(store, 0, metrics), Metrics())
        _cold_request(loading)
        saver.flush()
        contenders = {"load": partial(_cold_request, loading), "rebuild": partial(_cold_request, rebuilding)}
        timings = time_side_by_side(contenders, 1, options.seconds, options.device)
    if metrics.registry.get_sample_value("ckv_cache_rebuilds_total") != 1:
        raise RuntimeError("the saved codes were not used")
    return {
        "events": config.window,
        "speedup": timings["rebuild"]["median_us"] / timings["load"]["median_us"],
        "valkey_bytes_per_event": event_bytes,
        "timings": timings,
    }


def _fill(store: Store, server: LocalValkey, items: int, events: int) -> float:
    """Returns Valkey's memory for each event. Their ids are as long as the Python client's."""
    rng = np.random.default_rng(0)
    with closing(valkey.Valkey("127.0.0.1", server.port)) as client:

        def used() -> int:
            info: Any = client.info("memory")
            return info["used_memory"] - info["mem_not_counted_for_evict"] - info["mem_clients_normal"]

        store.append([Event("first", "item-0")])
        before = used()
        for user in range(_USERS):
            chosen = rng.integers(items, size=events)
            store.append(
                [Event(f"user-{user}", f"item-{item}", None, rng.bytes(16).hex()) for item in chosen]
            )
        return (used() - before) / (_USERS * events)


def _cold_request(scheduler: Scheduler) -> None:
    scheduler.model.engine.cache.drop("user-0")
    job = RecommendJob(user_id="user-0", wanted=RecommendParams(K), time=0)
    waiting: list[Job] = [job]
    while waiting := scheduler.process(waiting):
        scheduler.run_background(*waiting)
    if job.error:
        raise job.error
