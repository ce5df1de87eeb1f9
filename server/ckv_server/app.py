"""Starts one serving process, and stops it in order."""

import asyncio
import logging
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path

import uvloop

from ckv_models.bundle import Bundle
from ckv_models.devices import resolve_device, use_threads
from ckv_server.control.deployment import Deployment
from ckv_server.control.device_watch import exit_if_device_fails
from ckv_server.control.starting import starting_model, wanted_model
from ckv_server.control.swaps import Swapper
from ckv_server.control.upkeep import Upkeep
from ckv_server.control.warming import Warmer
from ckv_server.engine.options import EngineOptions
from ckv_server.frontends.hub import Hub
from ckv_server.handlers.access import check_exposure
from ckv_server.handlers.endpoints import Service
from ckv_server.handlers.management import AdminService, CatalogueService
from ckv_server.handlers.parsing import Parser
from ckv_server.handlers.recommender import RecommenderService
from ckv_server.listening import check_free
from ckv_server.logs import use_json_logs
from ckv_server.metrics import Metrics
from ckv_server.rpc.health import ping_store
from ckv_server.rpc.tls import server_credentials
from ckv_server.scheduler.dispatch import Dispatcher, SideThread
from ckv_server.scheduler.gauges import Gauges
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.model import ServedModel
from ckv_server.serving.saved_codes import CodeSaver
from ckv_server.settings import ServerSettings
from ckv_server.transports import OwnPorts, Ports, answering, stop_signal
from ckv_store.base import Store, open_store

log = logging.getLogger(__name__)


def serve(bundle_path: Path, store_location: str, settings: ServerSettings) -> None:
    """Serves from this process until SIGTERM or SIGINT."""
    use_json_logs(settings.log_level)
    settings = settings.completed(bundle_path)
    check_exposure(settings)
    check_free(settings.host, settings.port, "--port")
    if settings.http_port:
        check_free(settings.host, settings.http_port, "--http-port")
    check_free(settings.metrics_host, settings.metrics_port, "--metrics-port")
    run(bundle_path, store_location, settings, OwnPorts(settings))


def run(
    bundle_path: Path, store_location: str, settings: ServerSettings, ports: Ports, *, joins: bool = False
) -> None:
    """A process that `joins` other workers serves what the store wants, and not what the path now holds."""
    use_threads(settings.threads)
    server_credentials(settings)  # Unusable files are reported before the model warms up.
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
            uvloop.run(app.run(ports))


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
        self._saver = CodeSaver(store, settings.saved_codes_bytes, self._metrics, settings.save_policy)
        self._scheduler = Scheduler(model, store, self._saver, self._metrics)

    async def run(self, ports: Ports) -> None:
        settings, metrics, version = self._settings, self._metrics, self._deployment.current
        stop, ping = stop_signal(), partial(ping_store, self._store, metrics)
        async with AsyncExitStack() as stack:  # What starts last stops first.
            dispatcher = Dispatcher(self._scheduler, settings, metrics)
            services = self._start_services(dispatcher, stack)
            await stack.enter_async_context(
                Hub(services, dispatcher, self._item_sizes, ping).answering(version, ports, metrics)
                if settings.frontends
                else answering(services, version, ping, ports, settings, metrics)
            )
            await stop.wait()
            log.info("draining")
        self._scheduler.save_residents(settings.drain_seconds)
        log.info("stopped")

    def _item_sizes(self) -> tuple[int, int, int]:
        return self._scheduler.item_sizes

    def _start_services(self, dispatcher: Dispatcher, stack: AsyncExitStack) -> list[Service]:
        """And the threads that they need."""
        settings, metrics, store, scheduler = self._settings, self._metrics, self._store, self._scheduler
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
        metrics.registry.register(Gauges(scheduler, lambda: batcher.waiting))

        parser = Parser(settings, self._item_sizes)
        return [
            RecommenderService(parser, dispatcher, reads, scheduler, store, metrics),
            CatalogueService(parser, writes, scheduler, store),
            AdminService(swaps, swapper),
        ]
