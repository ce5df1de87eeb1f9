"""Counts and times every request, and gives each failure its status."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import grpc

from ckv_server.metrics import Metrics
from ckv_server.rpc.replies import ERROR_CODES, status_of

log = logging.getLogger(__name__)

Handler = Callable[[Any, Any], Awaitable[Any]]

_CODES = (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, *ERROR_CODES.values())


class Meter:
    """One method's series, created up front so that rates start from zero."""

    def __init__(self, metrics: Metrics, method: str) -> None:
        self._counts = {code: metrics.requests.labels(method, code.name) for code in _CODES}
        self._durations = metrics.durations.labels(method)

    def record(self, began: float, error: Exception | None = None) -> None:
        self._counts[grpc.StatusCode.OK if error is None else status_of(error)[0]].inc()
        self._durations.observe(perf_counter() - began)

    def cancelled(self, requests: int = 1) -> None:
        """The caller went away, or its deadline passed."""
        self._counts[grpc.StatusCode.CANCELLED].inc(requests)


def unary(handler: Callable[[Any], Awaitable[Any]], meter: Meter, *, counts_itself: bool = False) -> Handler:
    """A batch counts each of its requests, so only its failure as a whole is counted here."""

    @functools.wraps(handler)
    async def handle(request: Any, context: grpc.aio.ServicerContext) -> Any:
        began = perf_counter()
        try:
            reply = await handler(request)
        except asyncio.CancelledError:
            meter.cancelled(0 if counts_itself else 1)
            raise
        except Exception as error:
            meter.record(began, error)
            if not isinstance(error, tuple(ERROR_CODES)):
                log.exception("a call failed")
            await context.abort(*status_of(error))
        if not counts_itself:
            meter.record(began)
        return reply

    return handle
