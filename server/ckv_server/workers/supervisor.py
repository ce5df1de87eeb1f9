"""The process that owns the ports, and the workers or else the engine and its front ends."""

import asyncio
import logging
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import uvloop
from prometheus_client import Metric
from prometheus_client.registry import Collector

from ckv_models.errors import InputError
from ckv_server.handlers.access import check_exposure
from ckv_server.listening import announce, http_port, metrics_endpoint, take_port
from ckv_server.logs import use_json_logs
from ckv_server.process_metrics import ProcessMetrics
from ckv_server.settings import ServerSettings
from ckv_server.workers.messages import Orders
from ckv_server.workers.relay import Caller
from ckv_server.workers.totals import Totals
from ckv_server.workers.worker import Worker

log = logging.getLogger(__name__)

_REPORT_SECONDS = 2  # Between reports that no scrape asked for, and the longest that a scrape waits.
_FLUSH_SECONDS = 2
_BACKLOG = 4096
_SOCKET_PATH_BYTES = 97


def supervise(bundle_path: Path, store_location: str, settings: ServerSettings) -> None:
    """Serves from several processes until SIGTERM or SIGINT."""
    use_json_logs(settings.log_level)
    settings = settings.completed(bundle_path)
    check_exposure(settings)
    with (
        take_port(settings.host, settings.port, "--port") as listener,
        http_port(settings) as http,
        tempfile.TemporaryDirectory(prefix="ckv-") as directory,
    ):
        if len(directory.encode()) > _SOCKET_PATH_BYTES:
            raise InputError(f"{directory} is too long a path for the workers' sockets; set a shorter TMPDIR")
        each = replace(settings, cache_bytes=settings.cache_bytes // settings.workers)
        orders = [
            Orders(number, bundle_path, store_location, each, Path(directory, str(number)), joins=number > 0)
            for number in range(settings.workers + settings.frontends)
        ]
        if settings.frontends:
            orders[1:] = [replace(frontend, engine=orders[0].socket) for frontend in orders[1:]]
        supervisor = _Supervisor(orders, settings)
        with metrics_endpoint(settings.metrics_host, settings.metrics_port, supervisor, supervisor) as url:
            uvloop.run(supervisor.run(listener, http, url))


class _Supervisor(Collector):
    """Implements `Probes` too. Those and `collect` are called on the metrics endpoint's threads."""

    def __init__(self, orders: list[Orders], settings: ServerSettings) -> None:
        self._orders, self._settings = orders, settings
        self._metrics = ProcessMetrics(workers=0)
        self._totals = Totals(self._metrics.registry)
        self._workers: list[Worker] = []
        self._open = False  # From when all have started, lest the first take every connection, until a stop.
        self._refreshing = threading.Lock()

    def ready(self) -> bool:
        self._refresh()
        engines = self._workers[: bool(self._settings.frontends)]
        return all(engine.ready for engine in engines) and any(worker.ready for worker in self._callable())

    def live(self) -> bool:
        """It replaces stuck workers itself."""
        return True

    def collect(self) -> Iterator[Metric]:
        self._refresh()
        return self._totals.collect()

    def _callable(self) -> list[Worker]:
        return self._workers[bool(self._settings.frontends) :] if self._open else []

    def _caller(self, http: bool) -> Caller:
        return Caller(self._callable(), http)

    def _refresh(self) -> None:
        deadline = time.monotonic() + _REPORT_SECONDS
        with self._refreshing:
            for worker in self._workers:
                worker.ask()
            for worker in self._workers:
                worker.await_report(deadline)

    async def run(self, listener: socket.socket, http: socket.socket | None, url: str) -> None:
        loop, port = asyncio.get_running_loop(), listener.getsockname()[1]
        relays = [
            await loop.create_server(partial(self._caller, each is http), sock=each, backlog=_BACKLOG)
            for each in (listener, http)
            if each
        ]
        serving = asyncio.create_task(self._serve(port, http, url))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, serving.cancel)
        try:
            await asyncio.wait([serving])
        finally:
            self._open = False
            for relay in relays:
                relay.close()
            await self._drain()
        if not serving.cancelled():
            serving.result()

    async def _serve(self, port: int, http: socket.socket | None, url: str) -> None:
        """The first worker starts alone: it settles the model, and compiles the kernels for the rest."""
        try:
            version = await self._start(self._orders[:1])
        except InputError as error:
            if "--cache-bytes must" in str(error) and not self._settings.frontends:
                raise InputError(f"{error}, for each of the {len(self._orders)} workers") from error
            raise
        await self._start(self._orders[1:])
        self._open = True
        log.info("serving from %d processes", len(self._workers))
        announce(version, self._settings, port, url, http)
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            for worker in self._workers:
                worker.ask()

    async def _start(self, orders: list[Orders]) -> str:
        workers = [Worker(each, self._totals, self._metrics.restarts) for each in orders]
        self._workers = self._workers + workers
        return (await asyncio.gather(*(asyncio.wrap_future(worker.started) for worker in workers)))[0]

    async def _drain(self) -> None:
        """Goes on relaying until the workers have ended, and then until callers have their last replies."""
        deadline = time.monotonic() + self._settings.stop_seconds
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            await asyncio.to_thread(worker.join, deadline)
        deadline = time.monotonic() + _FLUSH_SECONDS
        while any(any(each.connections.values()) for each in self._workers) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
