"""How a request gets into the queue. Parsing holds up every other call, so it is spared or rationed."""

import asyncio
from collections.abc import Callable, Coroutine
from math import inf
from time import monotonic
from typing import Any, TypeVar

from ckv_server.engine.limits import MAX_STEP_EVENTS
from ckv_server.scheduler.admission import queue_for, refusal
from ckv_server.scheduler.job_queue import JobQueue, SomeJob
from ckv_server.scheduler.jobs import Lane, weight_of
from ckv_server.settings import ServerSettings
from collectivekv.v1 import recommender_pb2 as pb

Message = pb.IngestRequest | pb.RecommendRequest | pb.RankRequest
Request = TypeVar("Request", bound=Message)

_SESSIONS_SHARE = 0.1  # Of the event loop's time, while there are other requests.
_RECENT_SECONDS = 1.0
_FEW_IDS = 4  # Parsing these costs about as much as asking first whether there is room for them.


def is_long_session(request: Message) -> bool:
    return (
        not (isinstance(request, pb.IngestRequest) or request.user_id)
        and len(request.events) > MAX_STEP_EVENTS
    )


class Intake:
    """Use it on the event loop only."""

    def __init__(self, dispatcher: JobQueue, settings: ServerSettings) -> None:
        self._dispatcher, self._settings = dispatcher, settings
        self._turn = asyncio.Lock()
        self._unparsed = 0  # The weight of the sessions that await their turn.
        self._next_turn = self._last_other = float("-inf")

    def run(
        self, request: Request, parse: Callable[[Request], SomeJob], deadline: float = inf
    ) -> Coroutine[Any, Any, SomeJob]:
        """Await it at once. It raises the job's error, if it has one."""
        if is_long_session(request):
            return self._run_in_turn(request, parse, deadline)
        return self._dispatcher.run(self._parse_now(request, parse, deadline))

    async def _run_in_turn(
        self, request: Request, parse: Callable[[Request], SomeJob], deadline: float
    ) -> SomeJob:
        job = await self._parse_in_turn(request, parse, deadline)
        job.deadline = deadline
        return await self._dispatcher.run(job)

    def start(
        self,
        request: Request,
        parse: Callable[[Request], SomeJob],
        deadline: float,
        done: Callable[[SomeJob], object],
    ) -> SomeJob:
        """As `JobQueue.start`. It keeps requests in order, so it is not for a long session."""
        self._dispatcher.start(job := self._parse_now(request, parse, deadline), done)
        return job

    def _parse_now(self, request: Request, parse: Callable[[Request], SomeJob], deadline: float) -> SomeJob:
        self._last_other = monotonic()
        ids = len(request.events) + (len(request.item_ids) if isinstance(request, pb.RankRequest) else 0)
        if ids > _FEW_IDS or self._dispatcher.is_refusing:  # `start` checks every job again.
            user_id = None if isinstance(request, pb.IngestRequest) else request.user_id or None
            self._dispatcher.check(user_id, queue_for(weight_of(ids)), deadline)
        job = parse(request)
        job.deadline = deadline
        return job

    async def _parse_in_turn(
        self, request: Request, parse: Callable[[Request], SomeJob], deadline: float
    ) -> SomeJob:
        if 4 * self._unparsed >= self._settings.max_queue:
            raise refusal(Lane.SESSION)
        self._unparsed += (weight := weight_of(len(request.events)))
        try:
            async with self._turn:
                await asyncio.sleep(max(0.0, self._next_turn - monotonic()))
                self._dispatcher.check(None, Lane.SESSION, deadline)
                began = monotonic()
                try:
                    return parse(request)
                finally:
                    if began - self._last_other < _RECENT_SECONDS:
                        self._next_turn = began + (monotonic() - began) / _SESSIONS_SHARE
        finally:
            self._unparsed -= weight
