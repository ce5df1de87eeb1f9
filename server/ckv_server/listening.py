"""Taking the server's two ports, with a clear reason when one cannot be had."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import prometheus_client

from ckv_models.errors import InputError


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_free(host: str, port: int, flag: str) -> None:
    """Fails before the model warms up, and with the system's reason, which gRPC does not report."""
    with listening(host, port, flag):
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()


@contextmanager
def listening(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"cannot listen on {address(host, port)} ({flag}): {reason}") from error


@contextmanager
def metrics_endpoint(host: str, port: int, registry: prometheus_client.CollectorRegistry) -> Iterator[str]:
    """Yields its URL."""
    prometheus_client.disable_created_metrics()
    with listening(host, port, "--metrics-port"):
        endpoint, _ = prometheus_client.start_http_server(port, host, registry)
    with endpoint:
        try:
            yield f"http://{address(host, endpoint.server_port)}/metrics"
        finally:
            endpoint.shutdown()
