"""The engine's side: it takes jobs and calls from its front ends, and sends back their results."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from google.protobuf import message_factory

from ckv_server.errors import Overloaded
from ckv_server.frontends import wire
from ckv_server.frontends.packing import pack_result
from ckv_server.handlers.endpoints import Service
from ckv_server.handlers.status import Code, portable, status_of
from ckv_server.listening import private_socket
from ckv_server.metrics import Metrics
from ckv_server.rpc.health import Health
from ckv_server.scheduler.admission import Place, Queue
from ckv_server.scheduler.dispatch import Dispatcher
from ckv_server.scheduler.jobs import Job, Lane
from ckv_server.transports import Ports, begin

log = logging.getLogger(__name__)

_STATUS_SECONDS = 0.1
_YOUNG_OBJECTS = 20_000  # More than a batch makes, so that the collector seldom looks at jobs under way.
_LEAVING_SECONDS = 2  # Beyond its drain, for a front end to end.
_SHARED_PLACES: tuple[Place, ...] = (Queue.LARGE, Lane.SESSION)  # Those that a front end asks about.


class Hub:
    def __init__(
        self,
        services: Sequence[Service],
        dispatcher: Dispatcher,
        item_sizes: Callable[[], tuple[int, ...]],
        ping: Callable[[], bool],
    ) -> None:
        self.dispatcher, self._services, self._item_sizes = dispatcher, services, item_sizes
        self.methods = {
            rpc.full_name: (message_factory.GetMessageClass(rpc.input_type), service.endpoints[rpc.name])
            for service in services
            for rpc in service.descriptor.methods
        }
        self.links: set[_Link] = set()
        self.status = wire.Status()
        self._checks = Health(ping, (), asyncio.Event())

    @asynccontextmanager
    async def answering(self, version: str, ports: Ports, metrics: Metrics) -> AsyncIterator[None]:
        """At its end, it goes on answering while the front ends drain."""
        traits = {
            service.descriptor.full_name: {
                name: wire.Traits(*each[1:]) for name, each in service.endpoints.items()
            }
            for service in self._services
        }
        hello, listeners = wire.Hello(version, traits), list[socket.socket]()

        def bind(place: str) -> int:
            listeners.append(private_socket(place.removeprefix("unix:")))
            return 0

        with ports.opened(version, bind, metrics.registry, self._checks) as opened:
            await self._checks.start()
            self.tell()
            server = await asyncio.get_running_loop().create_unix_server(
                partial(_Link, self, hello), sock=listeners[0]
            )
            telling = asyncio.create_task(self._keep_telling())
            try:
                gc.set_threshold(_YOUNG_OBJECTS)
                begin(opened, version)
                yield
            finally:
                await self._checks.drain()
                server.close()
                deadline = time.monotonic() + self.dispatcher.settings.drain_seconds + _LEAVING_SECONDS
                while self.links and time.monotonic() < deadline:
                    await asyncio.sleep(_STATUS_SECONDS)
                telling.cancel()
                for link in self.links:
                    link.transport.close()

    def tell(self) -> None:
        admission = self.dispatcher.batcher.admission
        full = tuple(filter(admission.is_full, _SHARED_PLACES))
        status = wire.Status(self._checks.ready(), self._item_sizes(), admission.is_closed, full)
        if status != self.status:
            self.status = status
            for link in self.links:
                link.send(status)

    async def _keep_telling(self) -> None:
        while True:
            await asyncio.sleep(_STATUS_SECONDS)
            self.tell()


class _Link(wire.Wire):
    """To one front end."""

    def __init__(self, hub: Hub, hello: wire.Hello) -> None:
        super().__init__()
        self._hub, self._hello, self._loop = hub, hello, asyncio.get_running_loop()
        self._jobs: dict[int, Job] = {}
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._finished = wire.Results([], [])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._hub.links.add(self)
        self.send(self._hub.status)
        self.send(self._hello)

    def connection_lost(self, error: Exception | None) -> None:
        self._hub.links.remove(self)
        self._abandon([*self._jobs, *self._calls])

    def received(self, message: wire.Jobs | wire.Call | wire.Abandoned) -> None:
        match message:
            case wire.Jobs():
                self._submit(message)
            case wire.Call():
                self._calls[message.number] = asyncio.create_task(self._answer(message))
            case wire.Abandoned():
                self._abandon(message.numbers)

    def _submit(self, message: wire.Jobs) -> None:
        start, jobs, finish, refused = self._hub.dispatcher.start, self._jobs, self._finish, False
        for number, (kind, arguments) in enumerate(message.jobs, message.first):
            jobs[number] = job = kind(**arguments)
            try:
                start(job, partial(finish, number))
            except Overloaded as error:
                job.error, refused = error.with_traceback(None), True
                finish(number, job)
        if refused:
            self._hub.tell()

    def _finish(self, number: int, job: Job) -> None:
        numbers, results = self._finished
        if not numbers:
            self._loop.call_soon(self._send_results)
        del self._jobs[number]
        numbers.append(number)
        results.append(pack_result(job))

    def _send_results(self) -> None:
        """News of room goes first, since the results let callers send more."""
        if self._hub.status.is_closed or self._hub.status.full:
            self._hub.tell()
        finished, self._finished = self._finished, wire.Results([], [])
        self.send(finished)

    async def _answer(self, call: wire.Call) -> None:
        kind, endpoint = self._hub.methods[call.method]
        try:
            arguments = kind.FromString(call.request), *[call.deadline] * endpoint.timed
            reply = (await endpoint.handler(*arguments)).SerializeToString()
        except Exception as error:
            if status_of(error)[0] is Code.INTERNAL:
                log.exception("a call failed")
            reply = portable(error)
        self._calls.pop(call.number, None)
        self._hub.tell()  # It may have changed the model or the catalogue.
        self.send(wire.Reply(call.number, reply))

    def _abandon(self, numbers: list[int]) -> None:
        """From the last, or the batch thread could drop one of a user's jobs and then run the next."""
        for number in sorted(numbers, reverse=True):
            if job := self._jobs.pop(number, None):
                job.abandoned = True
            elif call := self._calls.pop(number, None):
                call.cancel()
