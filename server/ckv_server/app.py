"""Starts one serving process, and stops it in order."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client.registry import Collector

from ckv_models.bundle import Bundle
from ckv_models.devices import resolve_device, use_threads
from ckv_server.control.deployment import Deployment
from ckv_server.control.device_watch import exit_if_device_fails
from ckv_server.control.starting import starting_model, wanted_model
from ckv_server.control.swaps import Swapper
from ckv_server.control.upkeep import Upkeep
from ckv_server.control.warming import Warmer
from ckv_server.engine.options import EngineOptions
from ckv_server.handlers.access import check_exposure
from ckv_server.handlers.endpoints import Service
from ckv_server.handlers.management import AdminService, CatalogueService
from ckv_server.handlers.parsing import Parser
from ckv_server.handlers.recommender import RecommenderService
from ckv_server.listening import Probes, address, announce, check_free, listening, metrics_endpoint
from ckv_server.logs import use_json_logs
from ckv_server.metrics import Metrics
from ckv_server.rpc.drain import Drain
from ckv_server.rpc.health import Health
from ckv_server.rpc.routes import ServiceRoutes
from ckv_server.rpc.tls import server_credentials
from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.dispatch import Dispatcher, SideThread
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.drift import DriftGauges
from ckv_server.serving.model import ServedModel
from ckv_server.serving.saved_codes import CodeSaver
from ckv_server.settings import ServerSettings
from ckv_store.base import Store, open_store

log = logging.getLogger(__name__)

_GRPC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
    # Calls that Python has not picked up yet. gRPC cancels those past a limit with no reason given, so a
    # burst must fit. But a standing queue there would make every call late, so it is bounded in seconds.
    ("grpc.server_max_unrequested_time_in_server", 2),
    ("grpc.server.max_pending_requests", 8192),
    ("grpc.server.max_pending_requests_hard_limit", 16_384),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


class Front(Protocol):
    """Where a process's calls and scrapes come from: ports of its own, or a supervisor."""

    grpc_options: tuple[tuple[str, int], ...]

    def opened(
        self, version: str, bind: Callable[[str], int], registry: Collector, probes: Probes
    ) -> AbstractContextManager[Callable[[], None]]:
        """Binds an address, and yields what to call once calls are being answered there."""


@dataclass
class _OwnPorts:
    settings: ServerSettings
    grpc_options: tuple[tuple[str, int], ...] = ()

    @contextmanager
    def opened(
        self, version: str, bind: Callable[[str], int], registry: Collector, probes: Probes
    ) -> Iterator[Callable[[], None]]:
        settings = self.settings
        with listening(settings.host, settings.port, "--port"):
            port = bind(address(settings.host, settings.port))
        with metrics_endpoint(settings.metrics_host, settings.metrics_port, registry, probes) as url:
            yield partial(announce, version, settings.host, port, url)


def serve(bundle_path: Path, store_location: str, settings: ServerSettings) -> None:
    """Serves from this process until SIGTERM or SIGINT."""
    use_json_logs(settings.log_level)
    settings = settings.completed(bundle_path)
    check_exposure(settings)
    check_free(settings.host, settings.port, "--port")
    check_free(settings.metrics_host, settings.metrics_port, "--metrics-port")
    run(bundle_path, store_location, settings, _OwnPorts(settings))


def run(
    bundle_path: Path, store_location: str, settings: ServerSettings, front: Front, *, joins: bool = False
) -> None:
    """A process that `joins` other workers serves what the store wants, and not what the path now holds."""
    use_threads(settings.threads)
    credentials = server_credentials(settings)
    options = EngineOptions(
        settings.cache_bytes, resolve_device(settings.device), settings.attention, settings.search
    )
    named = None if joins else Bundle.load(bundle_path)  # First, so that a wrong path creates no store.
    with closing(open_store(store_location, create=not (joins or settings.require_store))) as store:
        start = (wanted_model(bundle_path, store, options, settings) if joins else None) or starting_model(
            named or Bundle.load(bundle_path), bundle_path, store, options, settings
        )
        app = _App(*start, bundle_path, store, options, settings)
        del named, start  # So that a swap can free them.
        with exit_if_device_fails(options.device):
            uvloop.run(app.run(front, credentials))


class _App:
    def __init__(
        self,
        model: ServedModel,
        deployment: Deployment,
        bundle_path: Path,
        store: Store,
        options: EngineOptions,
        settings: ServerSettings,
    ) -> None:
        self._deployment, self._store, self._options, self._settings = deployment, store, options, settings
        self._bundle_path, self._metrics = bundle_path, Metrics()
        self._saver = CodeSaver(store, settings.saved_codes_bytes, self._metrics)
        self._scheduler = Scheduler(model, store, self._saver, self._metrics)

    async def run(self, front: Front, credentials: grpc.ServerCredentials | None) -> None:
        settings, stop, version = self._settings, asyncio.Event(), self._deployment.current
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        server, drain = grpc.aio.server(options=_GRPC_OPTIONS + front.grpc_options), Drain()

        def bind(place: str) -> int:
            return (
                server.add_secure_port(place, credentials) if credentials else server.add_insecure_port(place)
            )

        async with AsyncExitStack() as stack:  # What starts last stops first.
            names = self._add_services(server, drain, stack)
            checks = Health(self._store, self._metrics, names, drain.announced)
            health_pb2_grpc.add_HealthServicer_to_server(checks.service, server)
            reflection.enable_server_reflection(
                (*names, health.SERVICE_NAME, reflection.SERVICE_NAME), server
            )
            started = stack.enter_context(front.opened(version, bind, self._metrics.registry, checks))
            await checks.start()
            await server.start()
            stack.push_async_callback(drain.stop, server, settings.drain_seconds)
            stack.push_async_callback(checks.drain)
            gc.freeze()  # Full collections would otherwise walk all of torch's objects, and stall requests.
            log.info("serving model %s", version)
            started()
            await stop.wait()
            log.info("draining")
        self._scheduler.runner.save_residents(settings.drain_seconds)
        log.info("stopped")

    def _add_services(self, server: grpc.aio.Server, drain: Drain, stack: AsyncExitStack) -> list[str]:
        """Starts the threads that they need, and returns their names."""
        settings, metrics, store, scheduler = self._settings, self._metrics, self._store, self._scheduler
        dispatcher = Dispatcher(scheduler, settings, metrics)
        batcher = dispatcher.batcher
        reads, writes, swaps = (SideThread(name, settings, metrics) for name in ("read", "write", "swap"))
        swapper = Swapper(
            self._deployment, self._bundle_path, scheduler, batcher, store, self._options, settings, metrics
        )
        upkeep = Upkeep(scheduler, batcher, self._saver, swapper, store, settings, metrics)
        warmer = Warmer(scheduler, batcher, settings, metrics)
        for close in (batcher.close, warmer.close, reads.close, writes.close, swaps.close, upkeep.close):
            stack.push_async_callback(asyncio.to_thread, close)
        stack.callback(swapper.stopping.set)
        metrics.watch(
            lambda: scheduler.model.engine,
            lambda: batcher.waiting,
            lambda reason: scheduler.backlog.count(Reason(reason)),
        )
        metrics.registry.register(DriftGauges(lambda: scheduler.runner.drift))

        parser = Parser(settings, lambda: scheduler.model.item_sizes)
        services: list[Service] = [
            RecommenderService(parser, dispatcher, reads, scheduler, store, metrics),
            CatalogueService(parser, writes, scheduler, store),
            AdminService(swaps, swapper),
        ]
        for service in services:
            ServiceRoutes(service, settings, metrics, drain).add_to(server)
        return [service.descriptor.full_name for service in services]
