"""Dynamic batching. The worker takes whatever is waiting, so an idle server never waits for company."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from ckv_models.devices import use_threads
from ckv_server.jobs import Job, Overloaded, RecommendJob
from ckv_server.metrics import Metrics
from ckv_server.recommender import Recommender
from ckv_server.settings import ServerSettings

log = logging.getLogger(__name__)


class Batcher:
    """One thread runs batches, and a second rebuilds histories, so that cold users do not stall warm ones.

    `deliver` is called on the first thread, with each batch's finished jobs.
    """

    def __init__(
        self,
        recommender: Recommender,
        settings: ServerSettings,
        metrics: Metrics,
        deliver: Callable[[list[Job]], None],
    ) -> None:
        self._recommender, self._settings, self._metrics, self._deliver = (
            recommender,
            settings,
            metrics,
            deliver,
        )
        self.waiting = 0  # Submitted and not yet delivered.
        self._ready: deque[Job] = deque()
        self._behind: dict[str, deque[Job]] = {}  # For each user with a job under way, their later jobs.
        self._changed = threading.Condition(threading.Lock())
        self._closing = False
        self._rebuilder = ThreadPoolExecutor(1, "ckv-rebuild", use_threads, (settings.threads,))
        self._thread = threading.Thread(target=self._run, name="ckv-batch", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self.waiting >= self._settings.max_queue:
                raise Overloaded(f"{self.waiting} requests are waiting; retry later")
            self.waiting += 1
            job.submitted = perf_counter()
            if job.user_id in self._behind:
                self._behind[job.user_id].append(job)
                return
            if job.user_id is not None:
                self._behind[job.user_id] = deque()
            self._ready.append(job)
            self._changed.notify()

    def close(self) -> None:
        """Waits for every submitted job."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        self._rebuilder.shutdown()

    def _run(self) -> None:
        use_threads(self._settings.threads)
        while batch := self._next_batch():
            now, observe = perf_counter(), self._metrics.stages["queue"].observe
            live = [job for job in batch if not (job.abandoned or job.error)]
            for job in live:
                if job.submitted:
                    observe(now - job.submitted)
                    job.submitted = 0.0
            try:
                missed = self._recommender.process(live)
            except Exception as error:
                log.exception("a batch failed")
                missed = []
                for job in live:
                    job.error = error
            for job in missed:
                self._rebuilder.submit(self._rebuild, job)
            self._finish([job for job in batch if job not in missed])

    def _next_batch(self) -> list[Job]:
        """Empty once the batcher is closed and has nothing left to do."""
        batch: list[Job] = []
        events = 0
        with self._changed:
            self._changed.wait_for(lambda: self._ready or (self._closing and not self.waiting))
            while (
                self._ready and len(batch) < self._settings.max_batch and events < self._settings.max_events
            ):
                batch.append(self._ready.popleft())
                events += len(batch[-1].events)
        return batch

    def _rebuild(self, job: RecommendJob) -> None:
        try:
            if not job.abandoned:
                self._recommender.rebuild(job)
        except Exception as error:
            log.exception("a rebuild failed")
            job.error = error
        with self._changed:
            self._ready.appendleft(job)
            self._changed.notify()

    def _finish(self, jobs: list[Job]) -> None:
        with self._changed:
            self.waiting -= len(jobs)
            for job in jobs:
                if job.user_id is None:
                    continue
                if later := self._behind[job.user_id]:
                    self._ready.append(later.popleft())
                else:
                    del self._behind[job.user_id]
        if jobs:
            self._deliver(jobs)
