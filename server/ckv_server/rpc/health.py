"""Readiness, which follows the store, and liveness, which does not."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

import grpc
from grpc_health.v1 import health, health_pb2

from ckv_server.metrics import Metrics
from ckv_store.base import Store
from ckv_store.events import StoreError
from ckv_store.valkey.errors import Wiped

log = logging.getLogger(__name__)

_PING_SECONDS = 0.5
_SILENT_SECONDS = 5  # A store that takes longer to answer counts as unreachable.
_STUCK_SECONDS = 60


class _Service(health.aio.HealthServicer):
    def __init__(self, stopping: asyncio.Event) -> None:
        super().__init__()
        self._stopping = stopping

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: grpc.aio.ServicerContext) -> None:
        """Ends when the server stops, which it would otherwise hold up."""
        tasks = [
            asyncio.create_task(work) for work in (super().Watch(request, context), self._stopping.wait())
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")


def ping_store(store: Store, metrics: Metrics) -> bool:
    try:
        store.ping()
    except Wiped:  # The store has logged it. Refusing every call would bring nothing back.
        metrics.store_losses.inc()
    except StoreError as error:
        metrics.store_failed(error)
        return False
    return True


class Health:
    """Any thread may call `ready` and `live`. The gRPC service reports readiness."""

    def __init__(self, ping: Callable[[], bool], services: Sequence[str], stopping: asyncio.Event) -> None:
        self.service = _Service(stopping)
        self._ping, self._names = ping, ("", *services)
        self._reachable, self._draining, self._beat = False, False, time.monotonic()

    def ready(self) -> bool:
        return self._reachable and not self._draining

    def live(self) -> bool:
        return self._draining or time.monotonic() - self._beat < _STUCK_SECONDS

    async def start(self) -> None:
        await self._report(True)
        self._watching = asyncio.create_task(self._watch())

    async def drain(self) -> None:
        self._draining = True
        self._watching.cancel()
        await self.service.enter_graceful_shutdown()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_PING_SECONDS)
            ping = asyncio.get_running_loop().run_in_executor(None, self._ping)
            while not ping.done():
                await asyncio.wait([ping], timeout=_SILENT_SECONDS)
                self._beat = time.monotonic()
                if (reachable := ping.done() and ping.result()) != self._reachable:
                    log.warning("ready again" if reachable else "not ready: the store is unreachable")
                    await self._report(reachable)

    async def _report(self, reachable: bool) -> None:
        self._reachable, statuses = reachable, health_pb2.HealthCheckResponse
        for name in self._names:
            await self.service.set(name, statuses.SERVING if reachable else statuses.NOT_SERVING)
