"""What handlers need of whatever runs their jobs, in this process or another. It imports no torch."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from ckv_server.scheduler.admission import Place
from ckv_server.scheduler.jobs import Job

SomeJob = TypeVar("SomeJob", bound=Job)


class JobQueue(ABC):
    """Use it on the event loop only."""

    @property
    @abstractmethod
    def is_refusing(self) -> bool:
        """Whether even a plain job may be refused."""

    @abstractmethod
    def check(self, user_id: str | None, place: Place, deadline: float) -> None:
        """Raises `Overloaded` if a job that is bound for this place is likely to be refused."""

    @abstractmethod
    def start(self, job: SomeJob, done: Callable[[SomeJob], object]) -> None:
        """`done` is called later, unless the job has been abandoned by then. It may raise `Overloaded`."""

    async def run(self, job: SomeJob) -> SomeJob:
        """Raises the job's error, if it has one."""
        finished = asyncio.get_running_loop().create_future()
        self.start(job, lambda _: None if finished.done() else finished.set_result(None))
        try:
            await finished
        except asyncio.CancelledError:
            job.abandoned = True
            raise
        if job.error:
            raise job.error
        return job
