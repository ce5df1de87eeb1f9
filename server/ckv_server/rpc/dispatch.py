"""The bridge between the event loop and the batcher's thread."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from ckv_server.batcher import Batcher
from ckv_server.jobs import Job
from ckv_server.metrics import Metrics
from ckv_server.recommender import Recommender
from ckv_server.settings import ServerSettings

SomeJob = TypeVar("SomeJob", bound=Job)


class Dispatcher:
    """Use it on the event loop only. The loop is woken once for each batch, not for each job."""

    def __init__(self, recommender: Recommender, settings: ServerSettings, metrics: Metrics) -> None:
        self._loop = asyncio.get_running_loop()
        self.batcher = Batcher(recommender, settings, metrics, self._deliver)

    def start(self, job: SomeJob, done: Callable[[SomeJob], object]) -> None:
        """`done` is called on the loop, unless the job has been abandoned by then."""
        job.waiter = done
        self.batcher.submit(job)

    async def run(self, job: SomeJob) -> SomeJob:
        """Raises the job's error, if it has one."""
        finished = self._loop.create_future()
        self.start(job, lambda _: None if finished.done() else finished.set_result(None))
        try:
            await finished
        except asyncio.CancelledError:
            job.abandoned = True
            raise
        if job.error:
            raise job.error
        return job

    def _deliver(self, jobs: list[Job]) -> None:
        self._loop.call_soon_threadsafe(_wake, jobs)


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        done, job.waiter = job.waiter, None
        if not job.abandoned:
            done(job)
