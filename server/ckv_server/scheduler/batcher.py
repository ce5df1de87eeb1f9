"""Dynamic batching and admission. A server that is not saturated never waits for a batch to fill."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, process_time, sleep

from ckv_models.devices import use_threads
from ckv_server.errors import Overloaded, Stopping
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import ControlJob, Job, Lane, RecommendJob, RequestState
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.settings import ServerSettings
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

_YIELD_SECONDS = 0.001
_MOST_YIELDS = 30
_SATURATED = 0.75  # Of a core.


class Batcher:
    """One thread runs batches, and each `Lane` has another, so that cold users do not stall warm ones.

    `deliver` is called on the first thread, with each batch's finished jobs.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        settings: ServerSettings,
        metrics: Metrics,
        deliver: Callable[[list[Job]], None],
    ) -> None:
        self._scheduler, self._settings, self._metrics = scheduler, settings, metrics
        self._deliver = deliver
        self.waiting = 0  # Submitted and not yet delivered.
        self._weight = 0  # Theirs.
        self._ready: deque[Job] = deque()
        self._behind: dict[str, deque[Job]] = {}  # For each user with a job under way, their later jobs.
        self._stalled = 0  # Jobs in a lane, or behind one that is.
        self._stalled_users: set[str] = set()
        self._in_lane = dict.fromkeys(Lane, 0)
        self._backlog_limit = settings.max_queue
        self._seconds_per_job = self._seconds_per_batch = 0.0
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._idle = self._closing = False
        self._lanes = {
            lane: ThreadPoolExecutor(1, f"ckv-{lane.value}", use_threads, (settings.threads,))
            for lane in Lane
        }
        self._thread = threading.Thread(target=self._run, name="ckv-batch", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        """Raises `Overloaded`, with nothing stored, rather than let a queue grow."""
        settings = self._settings
        with self._lock:
            if self.waiting - self._stalled >= self._backlog_limit or self._weight >= settings.max_queue:
                raise Overloaded(f"{self.waiting} requests are waiting; retry later")
            if job.user_id is None:
                self._ready.append(job)
            elif (later := self._behind.get(job.user_id)) is None:
                self._behind[job.user_id] = deque()
                self._ready.append(job)
            else:
                stalls = job.user_id in self._stalled_users
                if self._user_is_full(later, stalls):
                    raise Overloaded(f"{len(later) + 1} requests are waiting for this user; retry later")
                later.append(job)
                self._stalled += stalls
            self.waiting += 1
            self._weight += job.weight
            job.submitted = perf_counter()
            if self._idle:
                self._changed.notify()

    def _user_is_full(self, later: deque[Job], stalls: bool) -> bool:
        settings = self._settings
        if len(later) >= settings.max_batch_requests:
            return True
        if stalls:
            return 2 * self._stalled >= settings.max_queue
        # A user gets one turn a batch, so in a crowd a long queue of their own moves slower than the rest.
        crowded = self.waiting - self._stalled - len(later) >= settings.max_batch_requests // 2
        return crowded and len(later) * self._seconds_per_batch > settings.max_wait_ms / 1000

    def control(self, action: Callable[[], object]) -> None:
        """Runs `action` before the next batch, on that thread, and waits for it."""
        job, done = ControlJob(action=action), threading.Event()
        job.waiter = done.set
        with self._lock:
            if self._closing:
                raise Stopping("the server is stopping")
            self.waiting += 1
            self._weight += job.weight
            self._ready.appendleft(job)
            self._changed.notify()
        done.wait()
        if job.error:
            raise job.error

    def close(self) -> None:
        """Waits for every submitted job."""
        with self._lock:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        for lane in self._lanes.values():
            lane.shutdown()

    def _run(self) -> None:
        use_threads(self._settings.threads)
        observe = self._metrics.stages["queue"].observe
        while batch := self._next_batch():
            began = perf_counter()
            live = [job for job in batch if not (job.abandoned or job.error) or _must_finish(job)]
            for job in live:
                if job.submitted:
                    observe(began - job.submitted)
                    job.submitted = 0.0
            try:
                unfinished = self._scheduler.process(live)
            except Exception as error:
                log.exception("a batch failed")
                unfinished = []
                for job in live:
                    job.error = error
            self._time(len(live), perf_counter() - began)
            if away := self._send_to_lanes(unfinished):
                batch = [job for job in batch if job not in away]
            self._finish(batch)

    def _next_batch(self) -> list[Job]:
        """Empty once the batcher is closed and has nothing left to do."""
        settings, ready = self._settings, self._ready
        batch: list[Job] = []
        events = 0
        self._yield_to_transport()
        with self._lock:
            while not ready and (self.waiting or not self._closing):
                self._idle = True
                self._changed.wait()
            self._idle = False
            while ready and len(batch) < settings.max_batch and events < settings.max_events:
                batch.append(ready.popleft())
                events += len(batch[-1].events)
        return batch

    def _yield_to_transport(self) -> None:
        """Stands aside while requests are queueing and the transport is busy taking in more.

        The two share the interpreter lock. Without this, a saturated server runs many small batches, which
        cost more for each request, while calls pile up inside gRPC, where no limit of ours can see them.
        """
        for _ in range(_MOST_YIELDS):
            if self._stalled or not 2 <= len(self._ready) < self._settings.max_batch:
                return
            began, used = perf_counter(), process_time()
            sleep(_YIELD_SECONDS)
            if process_time() - used < _SATURATED * (perf_counter() - began):
                return

    def _time(self, jobs: int, seconds: float) -> None:
        """Sizes the backlog to --max-wait-ms. Small batches are no guide: a busy server runs large ones."""
        settings = self._settings
        self._seconds_per_batch += (seconds - self._seconds_per_batch) / 8
        if 2 * jobs >= settings.max_batch:
            self._seconds_per_job += (seconds / jobs - self._seconds_per_job) / 8
            affordable = int(settings.max_wait_ms / 1000 / self._seconds_per_job)
            self._backlog_limit = max(
                affordable, 2 * settings.max_batch_requests
            )  # Room for two whole batches.

    def _send_to_lanes(self, jobs: list[Job]) -> set[Job]:
        """Returns those that went. A batch's loads go together, and share one read of the store."""
        admitted = [job for job in jobs if self._admit_to_lane(job)]
        loads = [job for job in admitted if job.lane is Lane.LOAD]
        for group in [loads, *([job] for job in admitted if job.lane is not Lane.LOAD)]:
            if group and (lane := group[0].lane):
                self._lanes[lane].submit(self._run_background, group, lane)
        return set(admitted)

    def _admit_to_lane(self, job: Job) -> bool:
        assert job.lane
        with self._lock:
            if job.abandoned:
                return False
            if 4 * self._in_lane[job.lane] >= self._settings.max_queue:
                stored = "; its events were stored" if job.outcomes else ""
                job.error = Overloaded(
                    f"too many requests are waiting for a {job.lane.value}{stored}; retry later"
                )
                return False
            self._in_lane[job.lane] += 1
            self._stalled += 1
            if job.user_id is not None:
                self._stalled_users.add(job.user_id)
                self._stalled += len(self._behind[job.user_id])
        return True

    def _run_background(self, jobs: list[Job], lane: Lane) -> None:
        failure: Exception | None = None
        try:
            if wanted := [job for job in jobs if not job.abandoned]:
                self._scheduler.run_background(*wanted)
        except StoreError as error:
            self._metrics.store_failed(error)
            failure = error
        except Exception as error:
            log.exception("a %s failed", lane.value)
            failure = error
        with self._lock:
            for job in jobs:
                job.error = failure
                self._in_lane[lane] -= 1
                self._stalled -= 1
                if job.user_id is not None:
                    self._stalled_users.remove(job.user_id)
                    self._stalled -= len(self._behind[job.user_id])
                self._ready.appendleft(job)
            self._changed.notify()

    def _finish(self, jobs: list[Job]) -> None:
        answered = []
        with self._lock:
            self.waiting -= len(jobs)
            for job in jobs:
                self._weight -= job.weight
                if isinstance(job, ControlJob):
                    job.waiter()
                    continue
                answered.append(job)
                if job.user_id is None:
                    continue
                if later := self._behind[job.user_id]:
                    self._ready.append(later.popleft())
                else:
                    del self._behind[job.user_id]
        if answered:
            self._deliver(answered)


def _must_finish(job: Job) -> bool:
    """A rebuild that outlasted its caller is kept, or a user with short deadlines would never get warm."""
    if isinstance(job, RecommendJob):
        return job.prepared is not None
    return job.state is RequestState.DELETING
