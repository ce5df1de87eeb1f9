"""What the benchmarks of whole servers share: synthetic users, a core for each side, and a closed loop."""

import asyncio
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ckv_loadtest.bench.harness import Options
from ckv_loadtest.local_server import LocalServer
from ckv_loadtest.tally import Tally
from ckv_loadtest.traffic import Traffic
from ckv_loadtest.transports import Transport
from ckv_models.bundle import Bundle
from ckv_models.config import ModelConfig
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_server.engine.core import Engine
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.serving import snapshots
from ckv_server.serving.model import ServedModel
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import open_store
from ckv_store.events import Event, Known

_EVENTS_PER_WRITE = 10_000


def full_window_histories(config: ModelConfig, users: int) -> Histories:
    items = np.random.default_rng(0).integers(config.items, size=users * config.window, dtype=np.int32)
    starts = np.arange(users) * config.window
    names = [f"user-{user}" for user in range(users)], [f"item-{item}" for item in range(config.items)]
    return Histories(*names, items, np.zeros(len(items), np.int64), starts, starts + config.window)


def histories_for(options: Options, users: int) -> Histories:
    return options.trained[1] if options.trained else full_window_histories(options.config, users)


@contextmanager
def on_core(position: int) -> Iterator[None]:
    """Pins this thread, and the threads and processes that it starts, to one of the cores it may use."""
    if not hasattr(os, "sched_setaffinity"):
        raise InputError("this benchmark pins processes to cores, so it needs Linux")
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[position]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def start_server(bundle: Bundle, directory: Path, *flags: str) -> LocalServer:
    """On the first core."""
    bundle.save(directory / "model")
    with on_core(0):
        return LocalServer(directory / "model", directory / "store", "--log-level", "warning", *flags)


def store_histories(traffic: Traffic, directory: Path) -> None:
    """Straight into the store of `start_server`, so that no server has met these users."""
    with closing(open_store(directory / "store")) as store:
        for request in traffic.histories(_EVENTS_PER_WRITE):
            store.append([Event(event.user_id, event.item_id) for event in request.events])


async def saturate(transport: Transport, traffic: Traffic, callers: int, seconds: float) -> Tally:
    """Each caller sends its next request when its last is answered, which finds the sustained rate."""
    tally, requests, began = Tally(0, seconds), traffic.requests(), time.perf_counter()

    async def caller() -> None:
        while (sent := time.perf_counter()) < began + seconds:
            tally.record_send(0)
            if isinstance(answer := await transport.ask(next(requests)), str):
                tally.errors[answer] += 1
            else:
                tally.record_reply(sent - began, time.perf_counter() - sent)

    await asyncio.gather(*(caller() for _ in range(callers)))
    tally.elapsed = time.perf_counter() - began
    transport.close()
    return tally


def store_warm_users(bundle: Bundle, user_ids: Sequence[str], directory: Path, saved_bytes: int) -> int:
    """Gives each the same synthetic history, so that one encoding serves all.

    It saves the codes of the first users, and returns how many of those fit.
    """
    config, rng = bundle.config, np.random.default_rng(0)
    items = [bundle.item_ids[item] for item in rng.integers(config.items, size=config.window)]
    with closing(open_store(directory / "store")) as store:
        for user_id in user_ids:
            store.append([Event(user_id, item_id, n + 1) for n, item_id in enumerate(items)])
        engine = Engine(bundle, EngineOptions())
        snapshot = engine.encoder(*ServedModel(engine, store).read_user(user_ids[0]))
        fitting = user_ids[: int(0.95 * saved_bytes) // len(snapshots.pack(snapshot))]
        versions = store.exchange((), dict.fromkeys(fitting, Known(0, 0))).advances
        saver = CodeSaver(store, saved_bytes, Metrics())
        for user_id in reversed(fitting):  # The oldest entries are the first to go.
            saver.offer(user_id, engine, replace(snapshot, history_version=versions[user_id].after))
            saver.flush()
    return len(fitting)
