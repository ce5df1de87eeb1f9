"""Dynamic batching. A server that is not saturated never waits for a batch to fill."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, process_time, sleep
from typing import TypeVar

from ckv_models.devices import use_threads
from ckv_server.errors import Stopping, WrongState
from ckv_server.metrics import Metrics
from ckv_server.scheduler.admission import LARGE_WEIGHT, Admission, Place, Queue, queue_for, refusal
from ckv_server.scheduler.deadlines import Forecast
from ckv_server.scheduler.jobs import ControlJob, Job, Lane, RecommendJob, RequestState
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.settings import ServerSettings
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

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
        self.admission = Admission(settings)  # Of jobs submitted and not yet delivered.
        self._forecast = Forecast(settings.partial_events)
        self._ready: deque[Job] = deque()
        self._large: deque[Job] = deque()  # Ready too. The two take turns, a batch each.
        self._large_is_next = False
        self._behind: dict[str, deque[Job]] = {}  # For each user with a job under way, their later jobs.
        self._stalled_users: set[str] = set()  # Their job is in a lane.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._idle = self._closing = False
        self._lanes = {
            lane: ThreadPoolExecutor(1, f"ckv-{lane.name.lower()}", use_threads, (settings.threads,))
            for lane in Lane
        }
        self._thread = threading.Thread(target=self._run, name="ckv-batch", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self.admission)

    def check(self, user_id: str | None, place: Place, deadline: float) -> None:
        """Raises `Overloaded` as `submit` would. Without the lock it is only a forecast, but a cheap one."""
        self.admission.check(place)
        if (later := None if user_id is None else self._behind.get(user_id)) is not None:
            if user_id in self._stalled_users:
                self.admission.check(Queue.STALLED)
            self.admission.check_user(len(later))
        self.admission.check_deadline(deadline, len(later or ()))

    def submit(self, job: Job) -> None:
        """Raises `Overloaded`, with nothing stored, rather than let a queue grow."""
        user_id, place = job.user_id, queue_for(job.weight)
        with self._lock:
            self.check(user_id, place, job.deadline)
            self.admission.put(job, Queue.STALLED if user_id in self._stalled_users else place)
            if user_id is None:
                self._make_ready(job)
            elif user_id in self._behind:
                self._behind[user_id].append(job)
            else:
                self._behind[user_id] = deque()
                self._make_ready(job)
            job.submitted = perf_counter()
            if self._idle:
                self._changed.notify()

    def _make_ready(self, job: Job) -> None:
        (self._large if job.weight >= LARGE_WEIGHT else self._ready).append(job)

    def control(self, action: Callable[[], Result]) -> Result:
        """Runs `action` before the next batch, on that thread, and waits for it."""
        job, done = ControlJob(action=action), threading.Event()
        job.waiter = done.set
        with self._lock:
            if self._closing:
                raise Stopping("the server is stopping")
            self.admission.put(job, Queue.PLAIN)
            self._ready.appendleft(job)
            self._changed.notify()
        done.wait()
        if job.error:
            raise job.error
        return job.result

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
            self.admission.time(len(live), perf_counter() - began)
            if away := self._send_to_lanes(unfinished):
                batch = [job for job in batch if job not in away]
            self._finish(batch)

    def _next_batch(self) -> list[Job]:
        """Empty once the batcher is closed and has nothing left to do."""
        settings = self._settings
        batch: list[Job] = []
        events = 0
        self._yield_to_transport()
        with self._lock:
            while not (self._ready or self._large) and (self.waiting or not self._closing):
                self._idle = True
                self._changed.wait()
            self._idle = False
            ready = self._large if self._large and (self._large_is_next or not self._ready) else self._ready
            self._large_is_next = ready is self._ready
            while ready and len(batch) < settings.max_batch and events < settings.max_events:
                batch.append(job := ready.popleft())
                if job.abandoned and job.submitted:  # Its caller left before its first turn.
                    self.admission.start_shedding()
                if job.state is RequestState.NEW:  # One back from a lane has stored its events.
                    events += len(job.events)
        return batch

    def _yield_to_transport(self) -> None:
        """Stands aside while requests are queueing and the transport is busy taking in more.

        The two share the interpreter lock. Without this, a saturated server runs many small batches, which
        cost more for each request, while calls pile up inside gRPC, where no limit of ours can see them.
        But once a batch's worth is waiting, the engine would stand idle only so that more could be refused.
        """
        if self._settings.frontends:  # The transport is in other processes.
            return
        admission = self.admission
        for _ in range(_MOST_YIELDS):
            if (
                len(self._ready) < 2
                or admission.plain >= self._settings.max_batch
                or admission.lanes_are_busy
            ):
                return
            began, used = perf_counter(), process_time()
            sleep(_YIELD_SECONDS)
            if process_time() - used < _SATURATED * (perf_counter() - began):
                return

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
        pace = self._scheduler.lineup.runner_of(job.user_id).loader.pace
        with self._lock:
            if job.abandoned:
                return False
            if isinstance(job, RecommendJob) and job.state is RequestState.REBUILDING:
                self._forecast.shorten(job, pace, self.admission.is_full(job.lane, job))
            if self.admission.is_full(job.lane, job):
                job.error = refusal(job.lane, stored=bool(job.outcomes))
                return False
            self.admission.put(job, job.lane)
            if isinstance(job, RecommendJob) and job.state is RequestState.REBUILDING:
                self._forecast.add(job, job.lane, pace)
            if job.user_id is not None:
                self._stalled_users.add(job.user_id)
                for later in self._behind[job.user_id]:
                    self.admission.put(later, Queue.STALLED)
        return True

    def _run_background(self, jobs: list[Job], lane: Lane) -> None:
        failure: Exception | None = None
        try:
            if wanted := [job for job in jobs if not job.abandoned]:
                self._scheduler.run_background(*wanted)
        except StoreError as error:
            self._metrics.store_failed(error)
            failure = error
        except WrongState as error:
            failure = error
        except Exception as error:
            log.exception("a %s failed", lane.value)
            failure = error
        with self._lock:
            for job in jobs:
                job.error = failure
                if isinstance(job, RecommendJob):
                    self._forecast.remove(job, lane)
                    if job.newest and job.state is RequestState.REBUILDING:  # Even that was too late.
                        self._scheduler.warm_later(job)
                self.admission.put(job, queue_for(job.weight))
                if job.user_id is not None:
                    self._stalled_users.remove(job.user_id)
                    for later in self._behind[job.user_id]:
                        self.admission.put(later, queue_for(later.weight))
                self._ready.appendleft(job)
            self._changed.notify()

    def _finish(self, jobs: list[Job]) -> None:
        answered = []
        with self._lock:
            for job in jobs:
                self.admission.remove(job)
                if isinstance(job, ControlJob):
                    job.waiter()
                    continue
                answered.append(job)
                if job.user_id is None:
                    continue
                if later := self._behind[job.user_id]:
                    self._make_ready(later.popleft())
                else:
                    del self._behind[job.user_id]
        if answered:
            self._deliver(answered)


def _must_finish(job: Job) -> bool:
    """A rebuild that outlasted its caller is kept, or a user with short deadlines would never get warm."""
    if isinstance(job, RecommendJob):
        return job.prepared is not None and not job.partial
    return job.state in (RequestState.DELETING, RequestState.MERGING)
