"""Taking the server's ports, with a clear reason when one cannot be had."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Protocol
from wsgiref.types import StartResponse, WSGIEnvironment

import prometheus_client
from prometheus_client.registry import Collector

from ckv_models.errors import InputError
from ckv_server.settings import ServerSettings


class Probes(Protocol):
    def ready(self) -> bool:
        """Whether to send it requests."""

    def live(self) -> bool:
        """False if only a restart can help."""


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def take_port(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket that no other process can share."""
    with listening(host, port, flag):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")


def http_port(settings: ServerSettings) -> AbstractContextManager[socket.socket | None]:
    port = settings.http_port
    return nullcontext() if port is None else take_port(settings.host, port, "--http-port")


def private_socket(path: str) -> socket.socket:
    """A listening Unix socket, in place of any that a killed process left there."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    return socket.create_server(path, family=socket.AF_UNIX)


def check_free(host: str, port: int, flag: str) -> None:
    """Fails before the model warms up, and with the system's reason, which gRPC does not report."""
    take_port(host, port, flag).close()


@contextmanager
def listening(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"cannot listen on {address(host, port)} ({flag}): {reason}") from error


@contextmanager
def metrics_endpoint(host: str, port: int, registry: Collector, probes: Probes) -> Iterator[str]:
    """Serves the probes too, since Kubernetes cannot probe gRPC over TLS. Yields the metrics' URL."""
    with listening(host, port, "--metrics-port"):
        endpoint, _ = prometheus_client.start_http_server(port, host, registry)
    metrics = endpoint.get_app()
    assert metrics

    def answer(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if (path := request["PATH_INFO"]) in ("/metrics", "/"):
            return metrics(request, start)
        if probe := {"/readyz": probes.ready, "/livez": probes.live}.get(path):
            status = "200 OK" if probe() else "503 Service Unavailable"
        else:
            status = "404 Not Found"
        start(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    endpoint.set_app(answer)
    with endpoint:
        try:
            yield f"http://{address(host, endpoint.server_port)}/metrics"
        finally:
            endpoint.shutdown()


def announce(
    version: str, settings: ServerSettings, port: int, metrics_url: str, http: socket.socket | None
) -> None:
    """The one line on standard output, which scripts wait for."""
    line = f"Serving model {version} on {address(settings.host, port)}, with metrics at {metrics_url}"
    if http:
        scheme = "https" if settings.tls_cert else "http"
        line += f" and JSON at {scheme}://{address(settings.host, http.getsockname()[1])}"
    print(line, flush=True)
