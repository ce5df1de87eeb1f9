"""A front end's link to the engine, over a real socket. Jobs end only when a test says so."""

import asyncio
import math
import pickle
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, fields
from unittest.mock import Mock

import pytest

from ckv_server.errors import NotFound, Overloaded, Stopping
from ckv_server.frontends import packing
from ckv_server.frontends.hub import Hub
from ckv_server.frontends.remote import RemoteEngine
from ckv_server.handlers.access import Access
from ckv_server.handlers.endpoints import Endpoint
from ckv_server.handlers.status import Code, status_of
from ckv_server.metrics import Metrics
from ckv_server.scheduler.admission import Admission, Queue, queue_for
from ckv_server.scheduler.dispatch import Dispatcher
from ckv_server.scheduler.jobs import IngestJob, Job, RecommendJob
from ckv_server.serving.item_bytes import of_named
from ckv_server.settings import ServerSettings
from ckv_server.transports import Opened
from ckv_store.events import Outcome, Status, StoreError
from collectivekv.v1 import admin_pb2

SETTINGS = ServerSettings(max_queue=80, drain_seconds=0)
ADMIN = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]


@dataclass(eq=False, slots=True, kw_only=True)
class LaterJob(RecommendJob):
    """With fields that nobody has told the link about."""

    asked: str = ""
    listed: list = field(default_factory=list)
    answered: int = 0


@pytest.mark.parametrize("kind", [IngestJob, RecommendJob, LaterJob])
def test_every_field_travels_both_ways_unless_it_is_named(kind):
    names = {each.name for each in fields(kind)} - {"error"} - packing.KEPT_BY_EACH_SIDE
    sent = kind(**{name: {"asked", name} for name in names})
    made, arguments = pickle.loads(pickle.dumps(packing.pack_job(sent)))
    taken = made(**arguments)
    assert {name: getattr(taken, name) for name in names} == {name: {"asked", name} for name in names}
    for name in names:
        setattr(taken, name, {"answered", name})
    packing.unpack_result(sent, pickle.loads(pickle.dumps(packing.pack_result(taken))))
    stayed = {name for name in names if getattr(sent, name) != {"answered", name}}
    assert stayed == names & (packing.KEPT_BY_ENGINE | packing.UNCHANGED_BY_ENGINE)
    assert not stayed & {"asked", "listed", "answered", "outcomes", "model_version"}


@pytest.mark.parametrize("item_ids", [[], [""], ["a"], ["007", "é", ""], ["a\0b", "c"], ["\0"]])
def test_a_result_arrives_exactly_as_it_was(item_ids):
    scores = [1 / 3, -math.inf, -0.0][: len(item_ids)]
    results = {
        "items": of_named(item_ids, scores),
        "outcomes": [Outcome(Status.ERASED, i) for i in item_ids],
    }
    finished, job = RecommendJob(wanted=None, time=0, **results), RecommendJob(wanted=None, time=0)
    packing.unpack_result(job, pickle.loads(pickle.dumps(packing.pack_result(finished))))
    assert repr({name: getattr(job, name) for name in results}) == repr(results)


class Engine(Dispatcher):
    """Real admission, and no model."""

    descriptor, connection_seconds = ADMIN, None

    def __init__(self, path):
        self._loop, self.settings, self.path = asyncio.get_running_loop(), SETTINGS, path
        self.batcher, self.jobs, self.calls = Mock(admission=Admission(SETTINGS), submit=self._submit), [], []
        self.endpoints = {rpc.name: Endpoint(self._answer, Access.ADMIN) for rpc in ADMIN.methods}
        self.hub = Hub([self], self, lambda: (9, 9), lambda: True)

    def _submit(self, job):
        self.batcher.admission.check(queue_for(job.weight))
        self.batcher.admission.put(job, queue_for(job.weight))
        self.jobs.append(job)

    def finish(self):
        jobs, self.jobs = self.jobs, []
        for job in jobs:
            self.batcher.admission.remove(job)
        self._deliver(jobs)

    async def _answer(self, _):
        self.calls.append(reply := self._loop.create_future())
        return await reply

    @contextmanager
    def opened(self, version, bind, registry, probes):
        bind(f"unix:{self.path}")
        yield Opened(None, lambda: None)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


@asynccontextmanager
async def front_end(engine):
    remote = RemoteEngine(SETTINGS)
    remote.task = asyncio.create_task(remote.stay_connected(engine.path))
    await remote.hello
    yield remote
    remote.task.cancel()


@pytest.fixture
def linked(tmp_path_factory, monkeypatch):
    """Runs `test(engine, one front end, another)`."""
    for tuning in ("gc.freeze", "gc.set_threshold"):
        monkeypatch.setattr(tuning, Mock())

    async def run(test):
        engine = Engine(tmp_path_factory.mktemp("s") / "0")
        async with (
            engine.hub.answering("v", engine, Metrics()),
            front_end(engine) as first,
            front_end(engine) as second,
        ):
            await test(engine, first, second)

    return lambda test: asyncio.run(run(test))


def test_one_turns_jobs_go_in_one_message_and_in_order(linked):
    async def test(engine, remote, _):
        done, send = [], Mock(wraps=remote._link.send)
        remote._link.send = send
        for n in range(50):
            remote.start(LaterJob(user_id="u", wanted=None, time=n, asked="x" * 50_000 + str(n)), done.append)
        await until(lambda: len(engine.jobs) == 50)
        for job in engine.jobs:
            job.answered = int(job.asked[50_000:])
        engine.finish()
        await until(lambda: len(done) == 50)
        assert [(job.time, job.answered) for job in done] == [(n, n) for n in range(50)]
        assert send.call_count == 1

    linked(test)


class Unpicklable(StoreError):
    def __reduce__(self):
        raise TypeError


@pytest.mark.parametrize("error", [NotFound("why"), Unpicklable("why"), KeyError("a user's id")])
def test_an_error_keeps_its_status(linked, error):
    async def test(engine, remote, _):
        asked = remote.run(Job()), remote.call(ADMIN.methods[0].full_name, b"", 0)
        results = asyncio.gather(*asked, return_exceptions=True)
        await until(lambda: engine.jobs and engine.calls)
        engine.jobs[0].error = error
        engine.calls[0].set_exception(error)
        engine.finish()
        assert [status_of(each) for each in await results] == [status_of(error)] * 2

    linked(test)


def test_work_is_abandoned_when_its_caller_or_its_front_end_goes(linked):
    async def test(engine, first, second):
        method = ADMIN.methods[0].full_name
        tasks = []
        for remote in (first, second):
            tasks.extend(map(asyncio.create_task, (remote.run(Job()), remote.call(method, b"", 0))))
            await until(lambda: 2 * len(engine.jobs) == 2 * len(engine.calls) == len(tasks))
        for task in tasks[:2]:
            task.cancel()
        await until(lambda: engine.jobs[0].abandoned and engine.calls[0].cancelled())
        assert not (engine.jobs[1].abandoned or engine.calls[1].cancelled() or first._jobs or first._calls)
        second.task.cancel()
        await until(lambda: engine.jobs[1].abandoned and engine.calls[1].cancelled())
        failures = await asyncio.gather(*tasks[2:], second.run(Job()), return_exceptions=True)
        assert [type(each) for each in failures] == [Stopping] * 3
        engine.finish()

    linked(test)


def test_front_ends_share_one_queue_and_refuse_for_the_engine_while_it_is_full(linked):
    async def test(engine, first, second):
        done = []
        for remote in (first, second):
            for _ in range(SETTINGS.max_queue):
                remote.start(Job(), done.append)
            with pytest.raises(Overloaded):  # Before the engine has heard of any.
                remote.start(Job(), done.append)
        await until(lambda: len(done) == SETTINGS.max_queue and first.status.is_closed)
        assert {status_of(job.error)[0] for job in done} == {Code.RESOURCE_EXHAUSTED}
        assert len(engine.jobs) == SETTINGS.max_queue and first.is_refusing and second.is_refusing
        engine.finish()
        await until(lambda: not (first.is_refusing or second.is_refusing))

        first.start(Job(weight=50), done.append)
        await until(lambda: second.status.full)
        with pytest.raises(Overloaded, match="large"):
            second.check(None, Queue.LARGE, math.inf)
        second.check(None, Queue.PLAIN, math.inf)
        engine.finish()

    linked(test)


def test_a_result_that_cannot_travel_fails_its_call_and_the_link_is_made_again(linked):
    async def test(engine, remote, _):
        running = asyncio.create_task(remote.run(LaterJob(wanted=None, time=0)))
        await until(lambda: engine.jobs)
        engine.jobs[0].answered = lambda: None
        engine.finish()
        with pytest.raises(Stopping):
            await running
        await until(lambda: remote.status.ready)

    linked(test)
