"""Uvicorn, on the event loop that gRPC uses."""

import asyncio
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn

from ckv_server.handlers.endpoints import Service
from ckv_server.http.gate import Gate
from ckv_server.http.openapi import openapi
from ckv_server.http.routes import ConnectRoutes
from ckv_server.metrics import Metrics
from ckv_server.settings import ServerSettings

_IDLE_SECONDS = 620  # Longer than load balancers keep a connection, so that none is closed as they reuse it.


class HttpServer(uvicorn.Server):
    """It answers on `listener` from now until `stop`."""

    def __init__(
        self,
        services: Sequence[Service],
        listener: socket.socket,
        connection_seconds: int | None,
        settings: ServerSettings,
        metrics: Metrics,
    ) -> None:
        description = openapi([service.descriptor for service in services])
        config = uvicorn.Config(
            Gate(ConnectRoutes(services, settings, metrics), settings.origins, description),
            http="h11",  # httptools is quicker, but takes headers of any size.
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_connection_max_age=connection_seconds,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            ssl_ca_certs=settings.tls_client_ca,
            ssl_cert_reqs=ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
        )
        config.load()
        super().__init__(config)
        self._serving = asyncio.create_task(self.serve([listener]))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the process's."""
        yield

    async def stop(self) -> None:
        self.should_exit = True
        await self._serving
