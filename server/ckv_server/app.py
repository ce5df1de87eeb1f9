"""Starts the server, and stops it in order."""

import asyncio
import gc
import logging
import os
import signal
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from pathlib import Path

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ckv_models.bundle import Bundle
from ckv_models.devices import resolve_device, use_threads
from ckv_server.engine.options import EngineOptions
from ckv_server.listening import address, check_free, listening, metrics_endpoint
from ckv_server.logs import use_json_logs
from ckv_server.metrics import Metrics
from ckv_server.recommender import Recommender
from ckv_server.rpc.dispatch import Dispatcher, SideThread
from ckv_server.rpc.management import AdminService, CatalogueService
from ckv_server.rpc.methods import Methods
from ckv_server.rpc.parsing import Parser
from ckv_server.rpc.security import check_exposure, server_credentials
from ckv_server.rpc.service import RecommenderService
from ckv_server.saved_codes import CodeSaver
from ckv_server.settings import ServerSettings
from ckv_server.swaps import Swapper, prepare_model, starting_bundle
from ckv_server.upkeep import Upkeep
from ckv_store.base import Store, open_store
from collectivekv.v1 import admin_pb2, catalogue_pb2, recommender_pb2

log = logging.getLogger(__name__)

_SERVICES = (
    recommender_pb2.DESCRIPTOR.services_by_name["RecommenderService"],
    catalogue_pb2.DESCRIPTOR.services_by_name["CatalogueService"],
    admin_pb2.DESCRIPTOR.services_by_name["AdminService"],
)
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


def serve(bundle_path: Path, store_location: str, settings: ServerSettings) -> None:
    """Serves until SIGTERM or SIGINT. Prints one line with its addresses once it is ready."""
    use_json_logs(settings.log_level)
    use_threads(settings.threads)
    settings = replace(
        settings,
        metrics_host=settings.metrics_host or settings.host,
        model_root=settings.model_root or Path(os.path.abspath(bundle_path)).parent,
    )
    check_exposure(settings)
    credentials = server_credentials(settings)
    bundle = Bundle.load(bundle_path)
    check_free(settings.host, settings.port, "--port")
    check_free(settings.metrics_host, settings.metrics_port, "--metrics-port")
    with closing(open_store(store_location)) as store:
        app = _App(bundle, bundle_path, store, settings)
        del bundle  # So that a swap can free it.
        uvloop.run(app.run(credentials))


class _App:
    def __init__(self, bundle: Bundle, path: Path, store: Store, settings: ServerSettings) -> None:
        self._store, self._settings, self._metrics = store, settings, Metrics()
        self._options = EngineOptions(
            settings.cache_bytes, resolve_device(settings.device), settings.attention, settings.search
        )
        bundle, self._deployment = starting_bundle(bundle, path, store, settings.forget_swaps)
        self._saver = CodeSaver(store, settings.saved_codes_bytes, self._metrics)
        model = prepare_model(bundle, self._options, store)
        self._recommender = Recommender(model, store, self._saver, self._metrics)

    async def run(self, credentials: grpc.ServerCredentials | None) -> None:
        settings, stop = self._settings, asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with AsyncExitStack() as stack:  # What starts last stops first.
            server, checks = grpc.aio.server(options=_GRPC_OPTIONS), health.aio.HealthServicer()
            names = self._add_services(server, stack)
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            reflection.enable_server_reflection(
                (*names, health.SERVICE_NAME, reflection.SERVICE_NAME), server
            )
            for name in names:
                await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
            with listening(settings.host, settings.port, "--port"):
                place = address(settings.host, settings.port)
                port = (
                    server.add_secure_port(place, credentials)
                    if credentials
                    else server.add_insecure_port(place)
                )
            url = stack.enter_context(
                metrics_endpoint(settings.metrics_host, settings.metrics_port, self._metrics.registry)
            )
            await server.start()
            stack.push_async_callback(server.stop, settings.drain_seconds)
            stack.push_async_callback(checks.enter_graceful_shutdown)
            gc.freeze()  # Full collections would otherwise walk all of torch's objects, and stall requests.
            version = self._recommender.model.version
            log.info("serving model %s", version)
            print(
                f"Serving model {version} on {address(settings.host, port)}, with metrics at {url}",
                flush=True,
            )
            await stop.wait()
            log.info("draining")
        self._recommender.save_residents(settings.drain_seconds)
        log.info("stopped")

    def _add_services(self, server: grpc.aio.Server, stack: AsyncExitStack) -> list[str]:
        """Starts the threads that they need, and returns their names."""
        settings, metrics, store, recommender = self._settings, self._metrics, self._store, self._recommender
        dispatcher = Dispatcher(recommender, settings, metrics)
        batcher = dispatcher.batcher
        reads, writes, swaps = (SideThread(name, settings, metrics) for name in ("read", "write", "swap"))
        upkeep = Upkeep(recommender, batcher, self._saver, store, settings, metrics)
        for close in (batcher.close, reads.close, writes.close, swaps.close, upkeep.close):
            stack.push_async_callback(asyncio.to_thread, close)
        swapper = Swapper(self._deployment, recommender, batcher, store, self._options, settings, metrics)
        stack.callback(swapper.stopping.set)
        metrics.watch(lambda: recommender.model.engine, lambda: batcher.waiting)

        parser = Parser(settings, lambda: recommender.model.item_sizes)
        services = recommending, catalogue, admin = [
            Methods(service, settings, metrics) for service in _SERVICES
        ]
        RecommenderService(recommending, parser, dispatcher, reads, recommender, store, settings)
        CatalogueService(catalogue, parser, writes, recommender, store)
        AdminService(admin, swaps, swapper)
        for service in services:
            service.add_to(server)
        return [service.name for service in services]
