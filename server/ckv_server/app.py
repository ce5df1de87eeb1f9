"""Starts the server, and stops it in order."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from pathlib import Path

import grpc
import prometheus_client
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ckv_models.bundle import Bundle
from ckv_models.devices import resolve_device, use_threads
from ckv_models.errors import InputError
from ckv_server.engine.core import Engine
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.recommender import Recommender
from ckv_server.rpc.dispatch import Dispatcher
from ckv_server.rpc.parsing import Parser
from ckv_server.rpc.service import RecommenderService
from ckv_server.settings import ServerSettings
from ckv_store.base import open_store
from collectivekv.v1 import recommender_pb2, recommender_pb2_grpc

log = logging.getLogger(__name__)

_SERVICE = recommender_pb2.DESCRIPTOR.services_by_name["RecommenderService"].full_name
_GRPC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


def serve(bundle_path: Path, store_location: str, settings: ServerSettings) -> None:
    """Serves until SIGTERM or SIGINT. Prints one line with its addresses once it is ready."""
    use_threads(settings.threads)
    bundle = Bundle.load(bundle_path)
    _check_free(settings.host, settings.port, "--port")
    _check_free(settings.host, settings.metrics_port, "--metrics-port")
    options = EngineOptions(
        settings.cache_bytes, resolve_device(settings.device), settings.attention, settings.search
    )
    with closing(open_store(store_location)) as store:
        engine, metrics = Engine(bundle, options), Metrics()
        engine.warm_up()
        gc.freeze()  # Full collections would otherwise walk all of torch's objects, and stall requests.
        uvloop.run(_run(Recommender(engine, store, metrics), settings, metrics))


async def _run(recommender: Recommender, settings: ServerSettings, metrics: Metrics) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        dispatcher = Dispatcher(recommender, settings, metrics)
        stack.push_async_callback(asyncio.to_thread, dispatcher.batcher.close)
        metrics.watch(lambda: recommender.engine, lambda: dispatcher.batcher.waiting)

        server, checks = grpc.aio.server(options=_GRPC_OPTIONS), health.aio.HealthServicer()
        parser = Parser(settings, recommender.engine.bundle.item_ids)
        service = RecommenderService(dispatcher, parser, settings, metrics)
        recommender_pb2_grpc.add_RecommenderServiceServicer_to_server(service, server)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        reflection.enable_server_reflection((_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        with _listening(settings.host, settings.port, "--port"):
            port = server.add_insecure_port(_address(settings.host, settings.port))
        metrics_port = stack.enter_context(_metrics_endpoint(settings, metrics))
        await checks.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await server.start()
        stack.push_async_callback(server.stop, settings.drain_seconds)
        stack.push_async_callback(checks.enter_graceful_shutdown)
        print(
            f"Serving model {recommender.engine.bundle.version} on {_address(settings.host, port)}, "
            f"with metrics at http://{_address(settings.host, metrics_port)}/metrics",
            flush=True,
        )
        await stop.wait()
        log.info("draining")


@contextmanager
def _metrics_endpoint(settings: ServerSettings, metrics: Metrics) -> Iterator[int]:
    prometheus_client.disable_created_metrics()
    with _listening(settings.host, settings.metrics_port, "--metrics-port"):
        endpoint, _ = prometheus_client.start_http_server(
            settings.metrics_port, settings.host, metrics.registry
        )
    with endpoint:
        try:
            yield endpoint.server_port
        finally:
            endpoint.shutdown()


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _check_free(host: str, port: int, flag: str) -> None:
    """Fails before the model warms up, and with the system's reason, which gRPC does not report."""
    with _listening(host, port, flag):
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()


@contextmanager
def _listening(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"cannot listen on {_address(host, port)} ({flag}): {reason}") from error
