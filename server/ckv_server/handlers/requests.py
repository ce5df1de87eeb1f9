"""The many requests of one batch call or stream."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from time import perf_counter

from ckv_models.errors import InputError
from ckv_server.errors import Overloaded
from ckv_server.handlers import replies
from ckv_server.handlers.intake import Intake, is_long_session
from ckv_server.handlers.parsing import Parser, decode
from ckv_server.handlers.status import Meter
from ckv_server.scheduler.jobs import RecommendJob, weight_of
from collectivekv.v1 import recommender_pb2 as pb

Send = Callable[[pb.RecommendResponse], None]
Message = pb.RecommendRequest | bytes

_MOST_HELD_BYTES = 32 << 20


class Requests:
    """Each gets a reply or an error, unless the call ends first.

    The call has requests of about `most_weight` under way. The rest are held here, unparsed and in order, so
    that it goes at the pace of its answers.
    """

    def __init__(
        self, intake: Intake, parser: Parser, meter: Meter, most_weight: int, deadline: float = inf
    ) -> None:
        self._intake, self._parser, self._meter = intake, parser, meter
        self._running: set[RecommendJob] = set()
        self._sessions: set[asyncio.Task[RecommendJob]] = set()
        self._room, self._deadline = most_weight, deadline
        self._held: deque[tuple[Message, Send, float]] = deque()
        self._held_bytes = 0

    def start(self, message: Message, send: Send) -> None:
        if self._room > 0 or self._held_bytes >= _MOST_HELD_BYTES:
            self._submit(message, send, perf_counter())
        else:
            self._held.append((message, send, perf_counter()))
            self._held_bytes += _size(message)

    def _submit(self, message: Message, send: Send, began: float) -> None:
        request_id, parse = "", self._parser.recommend
        try:
            request = decode(pb.RecommendRequest, message) if isinstance(message, bytes) else message
            request_id = self._parser.id("request_id", request.request_id)
            if self._room <= 0:
                raise Overloaded("too many large requests are waiting on this stream; retry later")
            if is_long_session(request):
                weight = weight_of(len(request.events))
                self._sessions.add(
                    task := asyncio.create_task(self._intake.run(request, parse, self._deadline))
                )
                task.add_done_callback(partial(self._session_done, began, request_id, send, weight))
            else:
                done = partial(self._job_done, began, request_id, send)
                self._running.add(job := self._intake.start(request, parse, self._deadline, done))
                weight = job.weight
            self._room -= weight
        except (InputError, Overloaded) as error:
            self._reply(began, request_id, send, error)

    def _job_done(self, began: float, request_id: str, send: Send, job: RecommendJob) -> None:
        self._running.remove(job)
        self._reply(began, request_id, send, job.error or job)
        self._go_on(job.weight)

    def _session_done(
        self, began: float, request_id: str, send: Send, weight: int, task: asyncio.Task[RecommendJob]
    ) -> None:
        if task.cancelled():
            return
        error = task.exception()
        if task in self._sessions:
            self._sessions.remove(task)
            self._reply(began, request_id, send, error if isinstance(error, Exception) else task.result())
            self._go_on(weight)

    def _reply(self, began: float, request_id: str, send: Send, result: RecommendJob | Exception) -> None:
        if isinstance(result, Exception):
            self._meter.record(began, result)
            send(replies.error_reply(result, request_id))
        else:
            self._meter.record(began)
            send(replies.recommend_reply(result, request_id))

    def _go_on(self, freed: int) -> None:
        self._room += freed
        while self._held and self._room > 0:
            self._held_bytes -= _size(self._held[0][0])
            self._submit(*self._held.popleft())

    def __enter__(self) -> "Requests":
        return self

    def __exit__(self, *_: object) -> None:
        self._meter.cancelled(len(self._running) + len(self._sessions) + len(self._held))
        for job in self._running:
            job.abandoned = True
        while self._sessions:
            self._sessions.pop().cancel()


def _size(message: Message) -> int:
    """A batch's requests are in memory already."""
    return len(message) if isinstance(message, bytes) else 0
