"""What surrounds every call over HTTP: decoding, access, counting, timing, and each failure's status."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from time import perf_counter
from typing import Any

from connectrpc import server
from connectrpc.code import Code as ConnectCode
from connectrpc.compression.gzip import GzipCompression
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.request import RequestContext
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message

from ckv_server.errors import Forbidden
from ckv_server.handlers.access import guard_for
from ckv_server.handlers.endpoints import Endpoint, Service
from ckv_server.handlers.status import Code, Meter, status_of
from ckv_server.http.codecs import BinaryCodec, Body, JsonCodec
from ckv_server.metrics import Metrics
from ckv_server.settings import ServerSettings

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 4 << 20  # As gRPC's.

_SMALL_BODY_BYTES = 16 << 10  # Reading more JSON than this would hold up every other call.


def unary_methods(service: ServiceDescriptor) -> dict[str, MethodDescriptor]:
    """By path."""
    return {
        f"/{service.full_name}/{rpc.name}": rpc
        for rpc in service.methods
        if not (rpc.client_streaming or rpc.server_streaming)
    }


class ConnectRoutes(server.ConnectASGIApplication[None]):
    path = "/"

    def __init__(self, services: Sequence[Service], settings: ServerSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._reader = ThreadPoolExecutor(1, "ckv-json")
        self.routes = {
            path: self._unary(rpc, service.endpoints[rpc.name])
            for service in services
            for path, rpc in unary_methods(service.descriptor).items()
        }
        super().__init__(
            service=None,
            endpoints=lambda _: self.routes,
            read_max_bytes=MAX_BODY_BYTES,
            compressions=[GzipCompression(level=1)],
            codecs=[BinaryCodec(), JsonCodec([service.descriptor.file for service in services], settings)],
        )

    def _unary(self, rpc: MethodDescriptor, endpoint: Endpoint) -> Any:
        kind: Any = message_factory.GetMessageClass(rpc.input_type)
        handler, access, counts_itself, timed = endpoint
        meter, guard = Meter(self._metrics, rpc.name), guard_for(access, self._settings)

        async def read(body: Body, token: bytes) -> Message:
            if body.size <= _SMALL_BODY_BYTES:
                return body.decode()
            if guard:
                with suppress(Forbidden):  # Only the request itself can settle that.
                    guard(token, kind())
            return await asyncio.wrap_future(self._reader.submit(body.decode))

        async def handle(body: Body, context: RequestContext) -> Message:
            began, token = perf_counter(), _bearer(context)
            try:
                request = await read(body, token)
                if guard:
                    guard(token, request)
                reply = await (handler(request, _deadline(context)) if timed else handler(request))
            except asyncio.CancelledError:
                meter.cancelled(0 if counts_itself else 1)
                raise
            except Exception as error:
                raise _failure(meter, error) from None
            if not counts_itself:
                meter.record(began)
            return reply

        method = MethodInfo(
            name=rpc.name,
            service_name=rpc.containing_service.full_name,
            input=kind,
            output=message_factory.GetMessageClass(rpc.output_type),
            idempotency_level=IdempotencyLevel.UNKNOWN,  # So no GET, which would put ids in proxies' logs.
            stream_type=StreamType.UNARY,
        )
        return server.Endpoint.unary(method, handle)


def _failure(meter: Meter, error: Exception) -> ConnectError:
    meter.record(0.0, error)
    code, details = status_of(error)
    if code is Code.INTERNAL:
        log.error("a call failed", exc_info=error)
    error.__traceback__ = None  # It refers to the job, which refers to it.
    return ConnectError(ConnectCode[code.name], details)


def _deadline(context: RequestContext) -> float:
    return inf if (left := context.timeout_ms) is None else perf_counter() + left / 1000


def _bearer(context: RequestContext) -> bytes:
    value = context.request_headers.get("authorization", "")
    return value[7:].strip().encode() if value[:7].lower() == "bearer " else b""
