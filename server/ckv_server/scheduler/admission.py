"""Who may wait. Large and slow work has a bounded share of the queue, so it cannot crowd out the rest."""

from enum import Enum, auto
from math import inf
from time import perf_counter

from ckv_server.errors import Overloaded
from ckv_server.scheduler.jobs import Job, Lane
from ckv_server.settings import ServerSettings

LARGE_WEIGHT = 5
_SHEDDING_SECONDS = 1.0  # After the last job that was late, or was refused so as not to be.
_DEADLINE_SHARE = 1 / 3  # Of a caller's time, what the queue may take. The forecast is rough.


class Queue(Enum):
    """Where a job waits, if not in a lane."""

    PLAIN = auto()
    LARGE = auto()
    STALLED = auto()  # Behind a job of the same user that is in a lane.

    __hash__ = object.__hash__  # Enum's own runs in Python, several times for each request.


Place = Queue | Lane


def queue_for(weight: int) -> Queue:
    return Queue.LARGE if weight >= LARGE_WEIGHT else Queue.PLAIN


class Admission:
    """Counts each waiting job in one place. Only the holder of the batcher's lock may change it.

    A quarter of --max-queue is kept for plain jobs. Of the rest, large jobs leave a sixth. Slow ones
    may hold no more in one place than is still free, so that however many places are full, another has room.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._places: dict[Job, Place] = {}
        self._weights: dict[Place, int] = dict.fromkeys([*Queue, *Lane], 0)
        self._weight = 0
        self.plain = 0  # Jobs.
        self._backlog_limit = settings.max_queue
        self._seconds_per_job = self._seconds_per_batch = 0.0
        self._shedding_until = -inf

    def __len__(self) -> int:
        return len(self._places)

    @property
    def is_closed(self) -> bool:
        return self.plain >= self._backlog_limit or self._weight >= self._settings.max_queue

    @property
    def is_shedding(self) -> bool:
        return self.plain >= self._settings.max_batch and perf_counter() < self._shedding_until

    @property
    def lanes_are_busy(self) -> bool:
        return self._weight > self._weights[Queue.PLAIN] + self._weights[Queue.LARGE]

    def put(self, job: Job, place: Place) -> None:
        """Adds the job, or moves it."""
        if job in self._places:
            self.remove(job)
        self._places[job] = place
        self._weights[place] += job.weight
        self._weight += job.weight
        self.plain += place is Queue.PLAIN

    def remove(self, job: Job) -> None:
        place = self._places.pop(job)
        self._weights[place] -= job.weight
        self._weight -= job.weight
        self.plain -= place is Queue.PLAIN

    def check(self, place: Place) -> None:
        """Raises `Overloaded` if a new job that is bound for this place should be refused."""
        if self.is_closed:
            raise Overloaded(f"{len(self)} requests are waiting; retry later")
        if place is not Queue.PLAIN and self.is_full(place):
            raise refusal(place)

    def is_full(self, place: Place, job: Job | None = None) -> bool:
        """`job` is one that would move there."""
        most, held = self._settings.max_queue, self._weights[place]
        taken = self._weight - self._weights[Queue.PLAIN]
        if job and self._places[job] is not Queue.PLAIN:
            taken -= job.weight
        if place is Queue.LARGE:
            return 8 * held >= 5 * most or 4 * taken >= 3 * most
        return 4 * (held + taken) >= 3 * most or (isinstance(place, Lane) and 4 * held >= most)

    def check_user(self, queued: int) -> None:
        """Raises `Overloaded` if a user with this many jobs behind their current one should add no more."""
        settings = self._settings
        # A user gets one turn a batch, so in a crowd a long queue of their own moves slower than the rest.
        crowded = self.plain - queued >= settings.max_batch_requests // 2
        if queued >= settings.max_batch_requests or (
            crowded and queued * self._seconds_per_batch > settings.max_wait_ms / 1000
        ):
            raise Overloaded(f"{queued + 1} requests are waiting for this user; retry later")

    def check_deadline(self, deadline: float, queued: int) -> None:
        """Raises `Overloaded` if callers are giving up in a long queue, and this one might too.

        A queue that is as long as its callers' deadlines starts each job just too late, and answers nobody.
        `queued` is as for `check_user`.
        """
        if self.is_shedding:
            wait = max(self.plain * self._seconds_per_job, queued * self._seconds_per_batch)
            if wait > _DEADLINE_SHARE * (deadline - perf_counter()):
                self.start_shedding()
                raise Overloaded(f"{len(self)} requests are waiting, too many for this deadline; retry later")

    def start_shedding(self) -> None:
        self._shedding_until = perf_counter() + _SHEDDING_SECONDS

    def time(self, jobs: int, seconds: float) -> None:
        """Sizes the backlog to --max-wait-ms. Small batches are no guide: a busy server runs large ones."""
        settings = self._settings
        self._seconds_per_batch += (seconds - self._seconds_per_batch) / 8
        if 2 * jobs >= settings.max_batch:
            self._seconds_per_job += (seconds / jobs - self._seconds_per_job) / 8
            affordable = int(settings.max_wait_ms / 1000 / self._seconds_per_job)
            self._backlog_limit = max(affordable, 2 * settings.max_batch_requests)  # Two whole batch calls.


def refusal(place: Place, stored: bool = False) -> Overloaded:
    if isinstance(place, Lane):
        what = f"requests are waiting for a {place.value}"
    else:
        what = "large requests are waiting" if place is Queue.LARGE else "requests are waiting for cold users"
    return Overloaded(f"too many {what}{'; its events were stored' * stored}; retry later")
