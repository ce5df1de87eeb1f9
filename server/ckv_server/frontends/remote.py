"""A front end's hold on the engine. What one turn of the event loop submits goes in one message."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckv_server.errors import Overloaded, Stopping
from ckv_server.frontends import wire
from ckv_server.frontends.packing import PackedJob, pack_job, unpack_result
from ckv_server.scheduler.admission import Admission, Place, queue_for, refusal
from ckv_server.scheduler.job_queue import JobQueue, SomeJob
from ckv_server.scheduler.jobs import Job, RecommendJob
from ckv_server.serving.params import RecommendParams
from ckv_server.settings import ServerSettings

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 0.1
_SWEEP_SECONDS = 0.01  # Between looks for jobs whose callers have gone.
_MOST_UNSENT_BYTES = 64 << 20
_GONE = "the engine process has ended; retry"


class RemoteEngine(JobQueue):
    """The engine decides who may wait. This refuses early what it is sure to refuse, and never has more
    under way than the engine's queue could hold, so that no queue grows between them."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._loop = settings, asyncio.get_running_loop()
        self.hello: asyncio.Future[wire.Hello] = self._loop.create_future()
        self.status = wire.Status()
        self._link: _Link | None = None
        self._admission = Admission(settings)
        self._job_numbers, self._call_numbers = 0, itertools.count(-1, -1)
        self._jobs: dict[int, Job] = {}
        self._calls: dict[int, asyncio.Future[bytes | Exception]] = {}
        self._unsent: list[PackedJob] = []
        self._wanted = RecommendParams(0)
        self._sweeping = False

    async def stay_connected(self, path: Path) -> None:
        """Until it is cancelled. An engine that ends is replaced by one at the same path."""
        while True:
            with suppress(OSError):
                _, link = await self._loop.create_unix_connection(lambda: _Link(self), str(path))
                try:
                    await link.lost.wait()
                finally:
                    link.transport.close()
                log.warning("the engine has gone")
            await asyncio.sleep(_CONNECT_SECONDS)

    @property
    def is_refusing(self) -> bool:
        return self.status.is_closed or self._admission.is_closed

    def check(self, user_id: str | None, place: Place, deadline: float) -> None:
        self._admission.check(place)
        self._check_link()
        if self.status.is_closed:
            raise Overloaded("too many requests are waiting; retry later")
        if place in self.status.full:
            raise refusal(place)

    def start(self, job: SomeJob, done: Callable[[SomeJob], object]) -> None:
        self.check(job.user_id, place := queue_for(job.weight), job.deadline)
        if not self._unsent:
            self._loop.call_soon(self._send_jobs)
        if isinstance(job, RecommendJob):  # Pickle sends an object once, however many jobs share it.
            self._wanted = job.wanted = self._wanted if job.wanted == self._wanted else job.wanted
        self._unsent.append(pack_job(job))
        self._admission.put(job, place)
        self._jobs[self._job_numbers], job.waiter = job, done
        self._job_numbers += 1

    async def call(self, method: str, request: bytes, deadline: float) -> bytes:
        """Has the engine's own handler answer it."""
        if not self._link:
            raise Stopping(_GONE)
        if len(self._calls) >= self._settings.max_queue:
            raise Overloaded(f"{len(self._calls)} such calls are waiting; retry later")
        self._check_link()
        self._calls[number := next(self._call_numbers)] = answered = self._loop.create_future()
        self._link.send(wire.Call(number, method, request, deadline))
        try:
            reply = await answered
        finally:
            if self._calls.pop(number, None) and self._link:
                self._link.send(wire.Abandoned([number]))
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _check_link(self) -> None:
        if self._link and self._link.congested:
            raise Overloaded("the engine is behind; retry later")

    def _send_jobs(self) -> None:
        jobs, self._unsent = self._unsent, []
        first = self._job_numbers - len(jobs)
        if not self._link:
            self._fail(list(range(first, self._job_numbers)))
            return
        self._link.send(wire.Jobs(first, jobs))
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        sent = self._job_numbers - len(self._unsent)
        if gone := [number for number, job in self._jobs.items() if job.abandoned and number < sent]:
            for number in gone:
                self._finish(self._jobs.pop(number))
            if self._link:
                self._link.send(wire.Abandoned(gone))
        self._sweeping = bool(self._jobs)
        if self._sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _finish(self, job: Job) -> None:
        self._admission.remove(job)
        done, job.waiter = job.waiter, None
        if not job.abandoned:
            done(job)

    def _fail(self, numbers: list[int]) -> None:
        for number in numbers:
            (job := self._jobs.pop(number)).error = Stopping(_GONE)
            self._finish(job)

    def _answer(self, number: int, reply: bytes | Exception) -> None:
        if (answered := self._calls.pop(number, None)) and not answered.done():
            answered.set_result(reply)

    def received(self, link: "_Link", message: wire.Results | wire.Reply | wire.Status | wire.Hello) -> None:
        match message:
            case wire.Results(numbers, results):
                for number, result in zip(numbers, results, strict=True):
                    if job := self._jobs.pop(number, None):
                        unpack_result(job, result)
                        self._finish(job)
            case wire.Reply(number, reply):
                self._answer(number, reply)
            case wire.Status():
                self.status = message
            case wire.Hello():
                self._link = link
                if not self.hello.done():
                    self.hello.set_result(message)

    def lost(self) -> None:
        """What was sent may have been stored, as with any call that fails with UNAVAILABLE."""
        self._link, self.status = None, wire.Status(item_sizes=self.status.item_sizes)
        sent = self._job_numbers - len(self._unsent)
        self._fail([number for number in self._jobs if number < sent])
        for number in list(self._calls):
            self._answer(number, Stopping(_GONE))


class _Link(wire.Wire):
    def __init__(self, engine: RemoteEngine) -> None:
        super().__init__()
        self._engine, self.lost, self.congested = engine, asyncio.Event(), False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport.set_write_buffer_limits(_MOST_UNSENT_BYTES)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False

    def received(self, message: Any) -> None:
        self._engine.received(self, message)

    def connection_lost(self, error: Exception | None) -> None:
        self.lost.set()
        self._engine.lost()
