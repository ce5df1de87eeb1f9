"""Answering calls over gRPC, and perhaps HTTP, and stopping both in order. It imports no torch."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client.registry import Collector

from ckv_server.handlers.endpoints import Service
from ckv_server.listening import Probes, address, announce, http_port, listening, metrics_endpoint
from ckv_server.metrics import Metrics
from ckv_server.rpc.drain import Drain
from ckv_server.rpc.health import Health
from ckv_server.rpc.routes import ServiceRoutes
from ckv_server.rpc.tls import server_credentials
from ckv_server.settings import ServerSettings

log = logging.getLogger(__name__)


def _grpc_options(settings: ServerSettings, connection_seconds: int | None) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
        # Calls that Python has not picked up yet. gRPC cancels those past a limit with no reason given, so a
        # burst must fit. But a standing queue there makes every call late, and the least time that gRPC can
        # bound it by is a second. So callers with short deadlines need a lower count.
        ("grpc.server_max_unrequested_time_in_server", 2),
        ("grpc.server.max_pending_requests", settings.max_pending_calls),
        ("grpc.server.max_pending_requests_hard_limit", settings.max_pending_calls),
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
        *([("grpc.max_connection_age_ms", 1000 * connection_seconds)] if connection_seconds else []),
    ]


class Opened(NamedTuple):
    http: socket.socket | None
    started: Callable[[], None]  # Call it once calls are being answered.


class Ports(Protocol):
    """Where a process's calls and scrapes come from: ports of its own, or a supervisor."""

    connection_seconds: int | None  # After about this long, a client is asked to connect again.

    def opened(
        self, version: str, bind: Callable[[str], int], registry: Collector, probes: Probes
    ) -> AbstractContextManager[Opened]:
        """`bind` takes an address as gRPC writes it, and returns the port."""


@dataclass
class OwnPorts:
    settings: ServerSettings
    connection_seconds: int | None = None

    @contextmanager
    def opened(
        self, version: str, bind: Callable[[str], int], registry: Collector, probes: Probes
    ) -> Iterator[Opened]:
        settings = self.settings
        with listening(settings.host, settings.port, "--port"):
            port = bind(address(settings.host, settings.port))
        with (
            http_port(settings) as http,
            metrics_endpoint(settings.metrics_host, settings.metrics_port, registry, probes) as url,
        ):
            yield Opened(http, partial(announce, version, settings, port, url, http))


def stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def begin(opened: Opened, version: str) -> None:
    gc.freeze()  # Full collections would otherwise walk all of torch's objects, and stall requests.
    log.info("serving model %s", version)
    opened.started()


@asynccontextmanager
async def answering(
    services: Sequence[Service],
    version: str,
    ping: Callable[[], bool],
    ports: Ports,
    settings: ServerSettings,
    metrics: Metrics,
) -> AsyncIterator[None]:
    """At its end, running calls have --drain-seconds to finish. `ping` says if the store can be reached."""
    age = ports.connection_seconds
    server = grpc.aio.server(options=_grpc_options(settings, age))
    credentials, drain = server_credentials(settings), Drain()
    names = [service.descriptor.full_name for service in services]
    for service in services:
        ServiceRoutes(service, settings, metrics, drain).add_to(server)
    checks = Health(ping, names, drain.announced)
    health_pb2_grpc.add_HealthServicer_to_server(checks.service, server)
    reflection.enable_server_reflection((*names, health.SERVICE_NAME, reflection.SERVICE_NAME), server)

    def bind(place: str) -> int:
        return server.add_secure_port(place, credentials) if credentials else server.add_insecure_port(place)

    async with AsyncExitStack() as stack:  # What starts last stops first.
        opened = stack.enter_context(ports.opened(version, bind, metrics.registry, checks))
        await checks.start()
        await server.start()
        stops: list[Callable] = [partial(drain.stop, server, settings.drain_seconds)]
        stack.push_async_callback(lambda: asyncio.gather(*(stop() for stop in stops)))
        stack.push_async_callback(checks.drain)
        if opened.http:
            from ckv_server.http.server import HttpServer  # So that gRPC alone needs none of its libraries.

            stops.append(HttpServer(services, opened.http, age, settings, metrics).stop)
        begin(opened, version)
        yield
