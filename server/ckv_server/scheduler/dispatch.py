"""The bridge between the event loop and the threads that do the work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ckv_models.devices import use_threads
from ckv_server.errors import Overloaded
from ckv_server.metrics import Metrics
from ckv_server.scheduler.admission import Place
from ckv_server.scheduler.batcher import Batcher
from ckv_server.scheduler.job_queue import JobQueue, SomeJob
from ckv_server.scheduler.jobs import Job
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.settings import ServerSettings
from ckv_store.events import StoreError

Result = TypeVar("Result")


class Dispatcher(JobQueue):
    """The loop is woken once for each batch, not for each job."""

    def __init__(self, scheduler: Scheduler, settings: ServerSettings, metrics: Metrics) -> None:
        self._loop, self.settings = asyncio.get_running_loop(), settings
        self.batcher = Batcher(scheduler, settings, metrics, self._deliver)

    @property
    def is_refusing(self) -> bool:
        return self.batcher.admission.is_closed or self.batcher.admission.is_shedding

    def check(self, user_id: str | None, place: Place, deadline: float) -> None:
        self.batcher.check(user_id, place, deadline)

    def start(self, job: SomeJob, done: Callable[[SomeJob], object]) -> None:
        job.waiter = done
        self.batcher.submit(job)

    def _deliver(self, jobs: list[Job]) -> None:
        self._loop.call_soon_threadsafe(_wake, jobs)


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        done, job.waiter = job.waiter, None
        if not job.abandoned:
            done(job)


class SideThread:
    """Runs blocking calls that need no batch, one at a time, from a bounded queue. Use it on the loop."""

    def __init__(self, name: str, settings: ServerSettings, metrics: Metrics) -> None:
        self.waiting = 0
        self._limit, self._metrics = settings.max_batch_requests, metrics
        self._executor = ThreadPoolExecutor(1, f"ckv-{name}", use_threads, (settings.threads,))

    async def run(self, work: Callable[[], Result]) -> Result:
        """Work whose caller has gone is dropped if it has not begun."""
        if self.waiting >= self._limit:
            raise Overloaded(f"{self.waiting} such calls are waiting; retry later")
        loop, future = asyncio.get_running_loop(), self._executor.submit(work)
        self.waiting += 1
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(self._finished))
        try:
            return await asyncio.wrap_future(future)
        except StoreError as error:
            self._metrics.store_failed(error)
            raise

    def _finished(self) -> None:
        self.waiting -= 1

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
