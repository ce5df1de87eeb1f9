"""What a request passes before its body is read: its origin, path, type and size."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from ckv_server.http.routes import MAX_BODY_BYTES, ConnectRoutes

Send = Callable[[Any], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

OPENAPI_PATH = "/openapi.json"

_TYPES = (b"application/json", b"application/proto")
_JSON = [(b"content-type", b"application/json")]
_PREFLIGHT = [
    (b"access-control-allow-methods", b"POST"),
    (
        b"access-control-allow-headers",
        b"authorization, connect-protocol-version, connect-timeout-ms, content-encoding, content-type, "
        b"x-ckv-idempotent, x-ckv-user, x-user-agent",
    ),
    (b"access-control-max-age", b"7200"),
]


class Gate:
    """An ASGI application.

    A browser names the page's origin in every POST. One that is not listed is refused, and not merely kept
    from reading the reply. So no page can use a visitor's browser to reach a server that has no token, even
    by pointing its own host name at that server.
    """

    def __init__(self, routes: ConnectRoutes, origins: frozenset[str], openapi: dict[str, Any]) -> None:
        self._routes, self._origins = routes, {origin.encode() for origin in origins}
        self._openapi = json.dumps(openapi, indent=2).encode()

    async def __call__(self, scope: Any, receive: Any, send: Send) -> None:
        # No header that we read is anything else, and Connect fails on one that is not UTF-8.
        headers = dict(scope["headers"])
        scope["headers"] = [pair for pair in scope["headers"] if pair[1].isascii()]
        path, method, origin = scope["path"], scope["method"], headers.get(b"origin")
        if origin in self._origins:
            send = _adding([(b"access-control-allow-origin", origin), (b"vary", b"Origin")], send)
        if origin is not None and origin not in self._origins:
            await _refuse(send, 403, "permission_denied", "this page's origin is not in --http-origins")
        elif path == OPENAPI_PATH and method in ("GET", "HEAD"):
            await _respond(send, 200, _JSON, self._openapi)
        elif path not in self._routes.routes:
            await _refuse(send, 404, "unimplemented", f"no such call; GET {OPENAPI_PATH} lists them")
        elif method == "OPTIONS":
            await _respond(send, 200, _PREFLIGHT, b"")
        elif method != "POST":
            await _refuse(_adding([(b"allow", b"POST")], send), 405, "unimplemented", "calls are POSTs")
        elif headers.get(b"content-type", b"").partition(b";")[0].strip().lower() not in _TYPES:
            await _refuse(send, 415, "invalid_argument", "send the header `Content-Type: application/json`")
        elif (size := int(headers.get(b"content-length", 0))) > MAX_BODY_BYTES:
            message = f"the body has {size} bytes; the limit is {MAX_BODY_BYTES}"
            await _refuse(send, 429, "resource_exhausted", message)
        else:
            await self._routes(scope, receive, send)


def _adding(headers: Headers, send: Send) -> Send:
    async def send_with(message: Any) -> None:
        if message["type"] == "http.response.start":
            message = message | {"headers": [*message["headers"], *headers]}
        await send(message)

    return send_with


async def _refuse(send: Send, status: int, code: str, message: str) -> None:
    await _respond(send, status, _JSON, json.dumps({"code": code, "message": message}).encode())


async def _respond(send: Send, status: int, headers: Headers, body: bytes) -> None:
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
