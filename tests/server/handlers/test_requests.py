"""How requests get into the queue. Jobs end, and time passes, only when a test says so."""

import asyncio
from functools import partial
from unittest.mock import Mock

import pytest

from ckv_server.errors import Overloaded
from ckv_server.handlers import intake, requests
from ckv_server.handlers.parsing import Parser
from ckv_server.handlers.status import Code, Meter
from ckv_server.metrics import Metrics
from ckv_server.scheduler.dispatch import Dispatcher
from ckv_server.settings import ServerSettings
from collectivekv.v1 import recommender_pb2 as pb

SETTINGS = ServerSettings()


def request(number, events=1000, user="u"):
    return pb.RecommendRequest(user_id=user, request_id=str(number), events=[pb.Event(item_id="i")] * events)


class Stream(Dispatcher):
    def __init__(self):
        self._loop, self.batcher, self.metrics = asyncio.get_running_loop(), Mock(), Metrics()
        self.running, self.replies = [], []
        self.batcher.submit = self.running.append
        self.intake, parser = intake.Intake(self, SETTINGS), Parser(SETTINGS, lambda: (9, 9, 0))
        self.requests = requests.Requests(self.intake, parser, Meter(self.metrics, "Stream"), 256)

    async def send(self, messages):
        for message in messages:
            self.requests.start(message.SerializeToString(), self.replies.append)
        await settle()

    async def finish_one(self):
        self._deliver([self.running.pop(0)])
        await settle()


async def settle(sleep=asyncio.sleep):
    for _ in range(300):
        await sleep(0)


def on_a_loop(test):
    def run(*arguments, **named):
        asyncio.run(test(*arguments, **named))

    run.__wrapped__ = test
    return run


@on_a_loop
async def test_plain_requests_are_never_held():
    await (stream := Stream()).send(request(n, 1) for n in range(256))
    assert len(stream.running) == 256


@pytest.mark.parametrize("user", ["u", ""])
@on_a_loop
async def test_large_requests_go_at_the_pace_of_their_answers_and_in_order(user):
    messages = [request(n, user=user) for n in range(40)]
    messages[20].events[-1].item_id = ""
    await (stream := Stream()).send(messages)
    assert len(stream.running) == 16
    while stream.running:
        assert len(stream.running) <= 16
        await stream.finish_one()
    answered = [int(reply.request_id) for reply in stream.replies if not reply.error.code]
    assert answered == [n for n in range(40) if n != 20] and len(stream.replies) == 40


@pytest.mark.parametrize("user", ["u", ""])
@on_a_loop
async def test_what_is_held_is_bounded_and_ends_with_the_call(monkeypatch, user):
    monkeypatch.setattr(requests, "_MOST_HELD_BYTES", 2 * request(10, user=user).ByteSize())
    with (stream := Stream()).requests:
        await stream.send(request(n, user=user) for n in range(19))
    await settle()
    assert [(r.request_id, r.error.code) for r in stream.replies] == [("18", Code.RESOURCE_EXHAUSTED)]
    assert [job.abandoned for job in stream.running] == [True] * 16
    labels = {"method": "Stream", "code": "CANCELLED"}
    assert stream.metrics.registry.get_sample_value("ckv_requests_total", labels) == 18


@pytest.mark.parametrize("message", [pb.IngestRequest(), pb.RankRequest(), request(0), request(0, user="")])
@on_a_loop
async def test_a_call_that_finds_no_room_is_not_parsed(message):
    (stream := Stream()).batcher.check.side_effect = Overloaded
    with pytest.raises(Overloaded):
        await stream.intake.run(message, parse := Mock())
    assert not parse.called


@pytest.mark.parametrize(("others", "starts"), [(False, [0, 0.004, 0.008]), (True, [0, 0.04, 0.08])])
@on_a_loop
async def test_sessions_get_a_tenth_of_the_time_only_while_others_want_it(monkeypatch, others, starts):
    now, parsed = [0.0], []

    async def sleep(seconds, real=asyncio.sleep):
        now[0] += seconds
        await real(0)

    def parse(_):
        parsed.append(now[0])
        now[0] += 0.004
        return Mock()

    monkeypatch.setattr(intake, "monotonic", lambda: now[0])
    monkeypatch.setattr(intake.asyncio, "sleep", sleep)
    await (stream := Stream()).send([request(0, 1)] * others)
    ask = partial(stream.intake.run, request(0, user=""), parse)
    calls = [asyncio.create_task(ask()) for _ in range(70)]
    await settle()
    assert parsed[:3] == pytest.approx(starts)
    assert [type(call.exception()) for call in calls if call.done()] == [Overloaded] * 6
