"""How to reach a server: its address, TLS and token."""

import re
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc

File = str | PathLike[str]
Metadata = tuple[tuple[str, str], ...]

_HEADER_CHARACTERS = 768  # A server must get to refuse a longer id with a reason.
_OPTIONS = (
    ("grpc.keepalive_time_ms", 60_000),
    # By default a channel waits up to two minutes before it tries a restarted server again.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Otherwise all of a process's channels share one connection, and so reach one of a server's workers.
    ("grpc.use_local_subchannel_pool", 1),
)
_THIS_MACHINE = re.compile(
    r"(?i)(dns:(//[^/]*/)?|ipv[46]:/*)?"
    r"(([\w.-]+\.)?localhost\.?|127(\.\d+){3}|0\.0\.0\.0|\[::1?\])(:\d+)?"
)


@dataclass(frozen=True)
class Endpoint:
    """Naming any TLS file turns TLS on. Without `tls_ca`, the usual public authorities are trusted."""

    target: str = "127.0.0.1:50051"
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    tls_ca: File | None = None
    tls_cert: File | None = None
    tls_key: File | None = None


def user_header(request: Any) -> Metadata:
    """Names the request's user, if it has just one, so that a proxy can send it where their codes are."""
    parts = [request] if hasattr(request, "user_id") else getattr(request, "requests", None)
    users = {part.user_id for part in parts or getattr(request, "events", ())}
    users.update(getattr(request, "user_ids", ()))
    if len(users) != 1 or "" in users:
        return ()
    return (("x-ckv-user", quote(users.pop(), safe="")[:_HEADER_CHARACTERS]),)


def open_channel(
    endpoint: Endpoint, *, aio: bool = False, options: tuple[tuple[str, Any], ...] = ()
) -> tuple[Any, Metadata]:
    """A channel, and the metadata to send with each call. Raises `ValueError` or `OSError`."""
    token = endpoint.token
    if token and not (token.isascii() and token.isprintable()):
        raise ValueError("a token must be printable ASCII, with no line break")
    if (endpoint.tls_cert is None) != (endpoint.tls_key is None):
        raise ValueError("a client certificate and its key must be given together")
    metadata = (("authorization", f"Bearer {token}"),) if token else ()
    if _THIS_MACHINE.fullmatch(endpoint.target):  # gRPC would ask https_proxy for its own loopback.
        options += (("grpc.enable_http_proxy", 0),)
    api, files = grpc.aio if aio else grpc, (endpoint.tls_ca, endpoint.tls_key, endpoint.tls_cert)
    if not (endpoint.tls or any(files)):
        return api.insecure_channel(endpoint.target, _OPTIONS + options), metadata
    credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
    return api.secure_channel(endpoint.target, credentials, _OPTIONS + options), metadata
