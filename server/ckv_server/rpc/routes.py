"""What surrounds every gRPC call: decoding, access, counting, timing, and each failure's status."""

import asyncio
import logging
from collections.abc import AsyncIterator
from math import inf
from time import perf_counter

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor

from ckv_server.handlers.access import guard_for
from ckv_server.handlers.endpoints import Endpoint, Service
from ckv_server.handlers.parsing import decode
from ckv_server.handlers.status import Code, Meter, status_of
from ckv_server.metrics import Metrics
from ckv_server.rpc.drain import Drain
from ckv_server.rpc.streaming import answer_stream
from ckv_server.settings import ServerSettings

log = logging.getLogger(__name__)


class ServiceRoutes:
    def __init__(self, service: Service, settings: ServerSettings, metrics: Metrics, drain: Drain) -> None:
        self._drain = drain
        self.name, self._settings, self._metrics = service.descriptor.full_name, settings, metrics
        self._handlers = {
            rpc.name: (self._stream if rpc.client_streaming else self._unary)(
                rpc, service.endpoints[rpc.name]
            )
            for rpc in service.descriptor.methods
        }

    def add_to(self, server: grpc.aio.Server) -> None:
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(self.name, self._handlers)])

    def _unary(self, rpc: MethodDescriptor, endpoint: Endpoint) -> grpc.RpcMethodHandler:
        kind, (handler, access, counts_itself, timed) = (
            message_factory.GetMessageClass(rpc.input_type),
            endpoint,
        )
        meter, guard = Meter(self._metrics, rpc.name), guard_for(access, self._settings)
        drain = self._drain

        async def handle(data: bytes, context: grpc.aio.ServicerContext) -> bytes:
            began = perf_counter()
            try:
                request = decode(kind, data)
                if guard:
                    guard(_bearer(context), request)
                reply = await (handler(request, _deadline(context)) if timed else handler(request))
                if drain.holding:
                    await drain.hold()
            except asyncio.CancelledError:
                meter.cancelled(0 if counts_itself else 1)
                raise
            except Exception as error:
                await self._fail(context, meter, error)
                return b""
            if not counts_itself:
                meter.record(began)
            return reply.SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    def _stream(self, rpc: MethodDescriptor, endpoint: Endpoint) -> grpc.RpcMethodHandler:
        meter, guard = Meter(self._metrics, rpc.name), guard_for(endpoint.access, self._settings)

        async def handle(incoming: AsyncIterator[bytes], context: grpc.aio.ServicerContext) -> None:
            try:
                if guard:
                    guard(_bearer(context), None)
                most_owed, stopping = self._settings.max_batch_requests, self._drain.announced
                requests = endpoint.handler(_deadline(context))
                await answer_stream(requests, most_owed, incoming, context, stopping)
            except Exception as error:
                await self._fail(context, meter, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _fail(self, context: grpc.aio.ServicerContext, meter: Meter, error: Exception) -> None:
        """Proxies and gRPC's own policies retry only a status that comes before any headers, as an abort's
        does. Merely setting it costs far less, which matters when shedding load."""
        meter.record(0.0, error)
        code, details = status_of(error)
        if code is Code.INTERNAL:
            log.error("a call failed", exc_info=error)
        error.__traceback__ = None  # It refers to the job, which refers to it.
        if self._drain.holding:
            await self._drain.hold()
        if code is Code.UNAVAILABLE:
            await context.abort(grpc.StatusCode.UNAVAILABLE, details)
        context.set_code(grpc.StatusCode[code.name])
        context.set_details(details)


def _deadline(context: grpc.aio.ServicerContext) -> float:
    return inf if (left := context.time_remaining()) is None else perf_counter() + left


def _bearer(context: grpc.aio.ServicerContext) -> bytes:
    for key, value in context.invocation_metadata() or ():
        if key == "authorization" and value[:7].lower() == "bearer ":
            return value[7:].strip().encode(errors="replace")
    return b""
