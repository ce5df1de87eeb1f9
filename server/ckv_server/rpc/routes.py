"""What surrounds every call: decoding, access, counting, timing, and each failure's status."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from time import perf_counter
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError

from ckv_models.errors import InputError
from ckv_server.handlers.access import Access, guard_for
from ckv_server.handlers.replies import ERROR_CODES, status_of
from ckv_server.metrics import Metrics
from ckv_server.settings import ServerSettings

log = logging.getLogger(__name__)

_FAILURES = (grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, *ERROR_CODES.values())


class Meter:
    """One method's series, created up front so that rates start from zero."""

    def __init__(self, metrics: Metrics, method: str) -> None:
        self._ok = metrics.requests.labels(method, "OK")
        self._failures = {code: metrics.requests.labels(method, code.name) for code in _FAILURES}
        self._durations = metrics.durations.labels(method)

    def record(self, began: float, error: Exception | None = None) -> None:
        """Only answers are timed, since quick refusals would make an overloaded server look fast."""
        if error is None:
            self._ok.inc()
            self._durations.observe(perf_counter() - began)
        else:
            self._failures[status_of(error)[0]].inc()

    def cancelled(self, requests: int = 1) -> None:
        """The caller went away, or its deadline passed."""
        self._failures[grpc.StatusCode.CANCELLED].inc(requests)


def decode(kind: Any, data: bytes) -> Any:
    """gRPC would report a message that it could not decode as the server's fault."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"the message is not a valid {kind.DESCRIPTOR.full_name}") from None


class ServiceRoutes:
    """Collects one service's handlers."""

    def __init__(self, service: ServiceDescriptor, settings: ServerSettings, metrics: Metrics) -> None:
        self.name, self._service, self._settings, self._metrics = (
            service.full_name,
            service,
            settings,
            metrics,
        )
        self._handlers: dict[str, grpc.RpcMethodHandler] = {}

    def meter(self, method: str) -> Meter:
        return Meter(self._metrics, method)

    def unary(
        self,
        method: str,
        handler: Callable[[Any], Awaitable[Any]],
        access: Access,
        *,
        counts_itself: bool = False,
    ) -> None:
        """A batch counts each of its requests, so only its failure as a whole is counted here."""
        kind = message_factory.GetMessageClass(self._service.methods_by_name[method].input_type)
        meter, guard = self.meter(method), guard_for(access, self._settings)

        async def handle(data: bytes, context: grpc.aio.ServicerContext) -> bytes:
            began = perf_counter()
            try:
                request = decode(kind, data)
                if guard:
                    guard(context, request)
                reply = await handler(request)
            except asyncio.CancelledError:
                meter.cancelled(0 if counts_itself else 1)
                raise
            except Exception as error:
                self._fail(context, meter, error)
                return b""
            if not counts_itself:
                meter.record(began)
            return reply.SerializeToString()

        self._handlers[method] = grpc.unary_unary_rpc_method_handler(handle)

    def stream(self, method: str, handler: Callable[[Any, Any], Awaitable[None]], access: Access) -> None:
        """The handler reads and writes bytes, and counts each request itself."""
        meter, guard = self.meter(method), guard_for(access, self._settings)

        async def handle(incoming: AsyncIterator[bytes], context: grpc.aio.ServicerContext) -> None:
            try:
                if guard:
                    guard(context, None)
                await handler(incoming, context)
            except Exception as error:
                self._fail(context, meter, error)

        self._handlers[method] = grpc.stream_stream_rpc_method_handler(handle)

    def add_to(self, server: grpc.aio.Server) -> None:
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(self.name, self._handlers)])

    def _fail(self, context: grpc.aio.ServicerContext, meter: Meter, error: Exception) -> None:
        """Sets the status and does not abort, which costs far more; that matters when shedding load."""
        meter.record(0.0, error)
        code, details = status_of(error)
        if code is grpc.StatusCode.INTERNAL:
            log.error("a call failed", exc_info=error)
        error.__traceback__ = None  # It refers to the job, which refers to it.
        context.set_code(code)
        context.set_details(details)
