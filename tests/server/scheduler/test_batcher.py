"""Admission and lanes. The real scheduler is held at chosen points, so nothing depends on timing."""

import queue
import random
import threading
from contextlib import closing, nullcontext
from math import inf
from unittest.mock import Mock

import pytest

from ckv_server.control.starting import prepare_model
from ckv_server.engine.options import EngineOptions
from ckv_server.errors import Overloaded
from ckv_server.metrics import Metrics
from ckv_server.scheduler import batcher
from ckv_server.scheduler.admission import Admission, Queue
from ckv_server.scheduler.batcher import Batcher
from ckv_server.scheduler.jobs import Job, Lane, RecommendJob
from ckv_server.scheduler.lineup import Lineup
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_server.settings import ServerSettings
from ckv_store.base import open_store
from ckv_store.events import Event
from service_harness import eventually, small_bundle

OPTIONS = EngineOptions(1 << 20)


class Rig(Scheduler):
    def __init__(self, bundle, store, max_queue=16):
        metrics = Metrics()
        super().__init__(
            prepare_model(bundle, OPTIONS, store), store, CodeSaver(store, 1 << 20, metrics), metrics
        )
        self.store, self.finished = store, queue.Queue()
        self.gates = {place: threading.Event() for place in ("batch", *Lane)}
        self.reached, self.batches = set(), []
        self.release()
        settings = ServerSettings(max_queue=max_queue, max_batch_requests=6)
        self.batcher = Batcher(self, settings, metrics, lambda jobs: [*map(self.finished.put, jobs)])

    def _pass(self, place):
        if not self.gates[place].is_set():
            self.reached.add(place)
            self.gates[place].wait()

    def process(self, jobs):
        self._pass("batch")
        self.batches.append(jobs)
        return super().process(jobs)

    def run_background(self, *jobs):
        lane = jobs[0].lane
        super().run_background(*jobs)
        self._pass(lane)

    def release(self):
        for gate in self.gates.values():
            gate.set()

    def close(self):
        self.release()
        self.batcher.close()

    def ask(self, user, events=0, weight=1, deadline=inf):
        stored = [Event(user, f"item-{n % 100}") for n in range(events)]
        job = RecommendJob(user_id=user, events=stored, wanted=RecommendParams(3), time=0, weight=weight)
        job.deadline = deadline
        self.batcher.submit(job)
        return job

    def browse(self, weight=1):
        """An anonymous session too long for a batch."""
        session = [Event("", f"item-{n}", n) for n in range(50)]
        job = RecommendJob(session=session, wanted=RecommendParams(3), time=0, weight=weight)
        self.batcher.submit(job)
        return job

    def hold_a_batch(self):
        self.gates["batch"].clear()
        first = self.ask("first")
        eventually(lambda: "batch" in self.reached)
        return first

    def answered(self, *jobs):
        """Whether these are the next to finish, and have items."""
        return {self.finished.get(timeout=120) for _ in jobs} == set(jobs) and all(
            job.item_ids for job in jobs
        )


@pytest.fixture
def rig(bundle, tmp_path):
    with closing(open_store(tmp_path)) as store, closing(Rig(bundle, store)) as made:
        yield made


def test_a_full_queue_refuses_and_expired_requests_store_nothing(rig):
    first = rig.hold_a_batch()
    expired, large = rig.ask("expired", 1), rig.ask("large", 1, weight=14)
    with pytest.raises(Overloaded):
        rig.ask("refused", 1)
    expired.abandoned = True
    rig.release()
    assert [rig.finished.get(timeout=120) for _ in range(3)] == [first, large, expired]
    assert list(rig.store.user_ids()) == ["large"]
    assert rig.answered(rig.ask("refused", 1))


def test_one_user_cannot_fill_the_queue(rig):
    rig.gates["batch"].clear()
    jobs = [rig.ask("bot") for _ in range(7)]
    with pytest.raises(Overloaded, match="for this user"):
        rig.ask("bot")
    jobs.append(rig.ask("person"))
    rig.release()
    assert rig.answered(*jobs)


def test_in_a_crowd_a_users_own_queue_is_kept_within_the_longest_wait(rig):
    jobs = [rig.hold_a_batch()]
    rig.batcher.admission.time(1, 8 * 0.4)  # As if batches took 0.4 s, so that 1 s allows three turns.
    jobs += [rig.ask(user) for user in ("a", "b", "hot", "hot", "hot", "hot")]
    with pytest.raises(Overloaded, match="for this user"):
        rig.ask("hot")
    rig.release()
    assert rig.answered(*jobs)


def test_rebuilds_hold_up_neither_warm_users_nor_saved_codes(rig):
    assert rig.answered(rig.ask("warm", 50), rig.ask("saved", 50))
    rig.batcher.control(lambda: rig.model.engine.cache.drop("saved"))
    rig.gates[Lane.REBUILD].clear()
    cold = []
    for n in range(4):
        cold.append(rig.ask(f"cold-{n}", 50))
        assert rig.answered(rig.ask("saved")) and rig.answered(rig.ask("warm"))
        rig.batcher.control(lambda: rig.model.engine.cache.drop("saved"))
    shed = rig.ask("one too many", 50)
    assert rig.finished.get(timeout=120) is shed and "its events were stored" in str(shed.error)
    cold += [rig.ask(f"cold-{n}") for n in range(4)]
    with pytest.raises(Overloaded):
        rig.ask("cold-0")
    assert rig.answered(rig.ask("warm", 1))
    rig.release()
    assert rig.answered(*cold)


def flood(send):
    jobs = []
    with pytest.raises(Overloaded):
        for number in range(100):
            jobs.append(send(number))
    return jobs


def test_a_lane_is_filled_by_weight_and_sessions_delay_no_cold_user(rig):
    rig.gates[Lane.SESSION].clear()
    sessions = [rig.browse(weight=4)]
    for _ in range(8):  # Twice the whole queue.
        shed = rig.browse(weight=4)
        assert rig.finished.get(timeout=120) is shed and "session rebuild" in str(shed.error)
    with pytest.raises(Overloaded, match="session rebuild"):
        rig.batcher.check(None, Lane.SESSION, inf)
    assert rig.answered(rig.ask("cold", 50)) and rig.answered(*(rig.ask(str(n), 1) for n in range(12)))
    rig.release()
    assert rig.answered(*sessions)


def test_large_requests_leave_room_for_plain_ones_and_take_turns_with_them(bundle, tmp_path):
    with closing(open_store(tmp_path)) as store, closing(Rig(bundle, store, max_queue=128)) as rig:
        first = rig.hold_a_batch()
        large = flood(lambda n: rig.ask(f"large-{n}", 1000, weight=16))
        plain = [rig.ask(f"plain-{n}") for n in range(32)]
        rig.release()
        for _ in [first, *large, *plain]:
            rig.finished.get(timeout=120)
        assert len(large) == 5 and rig.batches[1] == large[:1] and set(plain) <= set(rig.batches[2])


@pytest.mark.parametrize("seed", range(20))
def test_no_mix_of_large_and_slow_work_takes_the_room_of_plain_requests(seed):
    rng, admission, jobs = random.Random(seed), Admission(ServerSettings()), []
    places = rng.sample([Queue.LARGE, Queue.STALLED, *Lane], rng.randint(1, 7))
    for _ in range(5000):
        if jobs and rng.random() < 0.1:
            admission.remove(jobs.pop(rng.randrange(len(jobs))))
        if not admission.is_full(place := rng.choice(places)):
            jobs.append(Job(weight=rng.choice([1, 16, 173])))
            admission.put(jobs[-1], place)
    for _ in range(4096 // 4 - 173):
        admission.check(Queue.PLAIN)
        admission.put(Job(), Queue.PLAIN)


def test_once_callers_give_up_in_a_long_queue_it_refuses_those_who_would_be_late(monkeypatch):
    clock = Mock(return_value=0.0)
    monkeypatch.setattr("ckv_server.scheduler.admission.perf_counter", clock)
    admission, jobs = Admission(ServerSettings()), [Job() for _ in range(200)]
    for _ in range(100):
        admission.time(64, 0.064)
    for job in jobs:
        admission.put(job, Queue.PLAIN)

    def admits(seconds, queued=0):
        try:
            admission.check_deadline(clock() + seconds, queued)
        except Overloaded:
            return False
        return True

    assert admits(0.1)  # Nobody has given up yet.
    admission.start_shedding()
    assert [admits(seconds) for seconds in (0.1, 0.5, 0.7, inf)] == [False, False, True, True]
    assert not admits(0.7, queued=4)  # A user gets one turn a batch.
    for clock.return_value in (0.9, 1.8):  # Refusals keep it going.
        assert not admits(0.1)
    clock.return_value = 3.0
    assert admits(0.1)
    admission.start_shedding()
    for job in jobs[63:]:
        admission.remove(job)
    assert admits(0.001)  # Less than a batch is no queue.


@pytest.mark.parametrize("gave_up", [True, False])
def test_a_caller_who_gives_up_in_the_queue_starts_the_shedding(bundle, tmp_path, monkeypatch, gave_up):
    monkeypatch.setattr("ckv_server.scheduler.admission.perf_counter", lambda: 0.0)
    with closing(open_store(tmp_path)) as store, closing(Rig(bundle, store, max_queue=128)) as rig:
        first = rig.hold_a_batch()
        (second := rig.ask("second")).abandoned = gave_up
        rig.release()
        assert [rig.finished.get(timeout=120) for _ in range(2)] == [first, second]
        rig.reached.clear()
        rig.hold_a_batch()
        for number in range(64):
            rig.ask(str(number))
        with pytest.raises(Overloaded, match="deadline") if gave_up else nullcontext():
            rig.ask("hurried", 1, deadline=-1.0)
    with closing(open_store(tmp_path)) as store:
        assert list(store.user_ids()) == ([] if gave_up else ["hurried"])


@pytest.mark.parametrize(("waiting", "yields"), [(3, True), (64, False)])
def test_the_engine_stands_aside_only_while_less_than_a_batch_is_waiting(
    bundle, tmp_path, monkeypatch, waiting, yields
):
    """A user gets one turn a batch, so the ready jobs alone do not show how much is waiting."""
    monkeypatch.setattr(batcher, "sleep", sleep := Mock())
    with closing(open_store(tmp_path)) as store, closing(Rig(bundle, store, max_queue=128)) as rig:
        rig.hold_a_batch()
        for number in range(waiting):
            rig.ask(str(number % 32))
        rig.batcher._yield_to_transport()
        assert sleep.called == yields


def test_a_bots_rebuild_holds_up_no_other(rig):
    rig.gates[Lane.LONG_REBUILD].clear()
    bot = rig.ask("bot", 20_001)
    eventually(lambda: rig.reached)
    assert rig.answered(rig.ask("person", 50))
    rig.release()
    assert rig.answered(bot)


def test_a_rebuild_that_outlasts_its_caller_still_warms_the_user(rig):
    rig.gates[Lane.REBUILD].clear()
    job = rig.ask("u", 50)
    eventually(lambda: rig.reached)
    job.abandoned = True
    rig.release()
    rig.finished.get(timeout=120)
    assert len(rig.model.engine.cache) == 1


def test_a_rebuild_that_a_swap_overtakes_is_done_again(rig):
    rig.gates[Lane.REBUILD].clear()
    overtaken, newer = rig.ask("u", 50), prepare_model(small_bundle(1), OPTIONS, rig.store)
    eventually(lambda: rig.reached)
    rig.batcher.control(lambda: rig.serve(Lineup(rig.runner_for(newer)), {}))
    rig.release()
    fresh = rig.ask("v", 50)
    assert rig.answered(overtaken, fresh)
    assert (overtaken.model_version, overtaken.scores) == (
        newer.version,
        pytest.approx(fresh.scores, abs=1e-5),
    )


def test_a_rebuild_that_another_process_s_deletion_overtakes_is_not_kept(rig):
    rig.gates[Lane.REBUILD].clear()
    job = rig.ask("u", 50)
    eventually(lambda: rig.reached)
    rig.store.delete_events("u", [job.outcomes[0].event_id])
    rig.follow_deletions(rig.batcher.control)
    rig.release()
    assert rig.answered(job) and len(rig.model.engine.cache) == 0


def test_a_deletion_elsewhere_during_a_swap_reaches_the_new_models_cache(rig):
    assert rig.answered(rig.ask("u", 5), rig.ask("v", 5))
    newer = prepare_model(small_bundle(1), OPTIONS, rig.store)
    runner = rig.runner_for(newer)
    rig.batcher.control(lambda: rig.begin_swap([runner]))
    runner.warm("uv", lambda: True)
    rig.store.delete_user("u")
    rig.follow_deletions(rig.batcher.control)
    rig.batcher.control(lambda: rig.serve(Lineup(runner), {}))
    assert [user for user, _ in newer.engine.cache.residents()] == ["v"]


def test_a_batch_calls_the_store_once_and_its_loads_share_one_read(rig):
    def one_batch(asks):
        rig.reached.clear()
        rig.gates["batch"].clear()
        first = rig.ask(None)
        eventually(lambda: rig.reached)
        store.reset_mock()
        jobs = [rig.ask(user, events) for user, events in asks]
        rig.release()
        assert rig.answered(first, *jobs)
        return [name for name, _, _ in store.method_calls]

    users = "abcd"
    assert rig.answered(*(rig.ask(user, 50) for user in users))
    rig._saver.flush()
    rig.store.append([Event(user, "item-1") for user in users])  # As another replica would.
    store = rig._store = rig.runner._store = rig.runner.loader._store = rig._saver._store = (
        rig.model._store
    ) = Mock(wraps=rig.store, code_tagger=rig.store.code_tagger)
    assert one_batch(zip(users, [0, 1] * 2, strict=True)) == ["exchange"]
    rig.batcher.control(lambda: [*map(rig.model.engine.cache.drop, users)])
    assert one_batch(zip(users, [0, 1] * 2, strict=True)) == ["exchange", "load_codes", "exchange"]
