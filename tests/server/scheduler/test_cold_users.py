"""Partial replies, and warming with no request waiting. Rebuilds are held or forecast, not timed."""

import queue
import threading
import time
from time import perf_counter

import pytest

from ckv_server.control import warming
from ckv_server.control.starting import prepare_model
from ckv_server.control.warming import Warmer
from ckv_server.engine.footprint import footprint
from ckv_server.engine.options import EngineOptions
from ckv_server.errors import Overloaded
from ckv_server.metrics import Metrics
from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.batcher import Batcher
from ckv_server.scheduler.deadlines import Rate
from ckv_server.scheduler.jobs import DeleteJob, Lane, RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_server.settings import ServerSettings
from ckv_store.base import open_store
from ckv_store.events import Event
from service_harness import ITEMS, eventually, model_scores

HISTORY = [n * 7 % 150 for n in range(120)]
NEWEST = 20
HOUR = 3600.0


class Rig:
    """It forecasts 40 seconds an event, so a deadline in an hour allows for 20 events and not for all."""

    def __init__(self, bundle, store, room=1 << 20, **settings):
        self.bundle, self.store, self.metrics, self.finished = bundle, store, Metrics(), queue.Queue()
        self.settings = ServerSettings(**{"partial_events": NEWEST} | settings)
        self.saver = CodeSaver(store, 1 << 20, self.metrics)
        model = prepare_model(bundle, EngineOptions(room), store)
        self.scheduler = Scheduler(model, store, self.saver, self.metrics)
        self.backlog, self.cache = self.scheduler.backlog, model.engine.cache
        self.scheduler.runner.loader.pace.encoding = Rate(40e30, 10**30)
        self.batcher = Batcher(
            self.scheduler, self.settings, self.metrics, lambda j: [*map(self.finished.put, j)]
        )
        self.warmer, self.reads, self.gate = None, [], threading.Event()
        self.gate.set()
        read = model.read_user

        def held_read(user):
            history = read(user)
            self.reads.append(user)
            if user.startswith("held"):
                self.gate.wait()
            return history

        model.read_user = held_read

    def close(self):
        self.gate.set()
        if self.warmer:
            self.warmer.close()
        self.batcher.close()

    def add(self, *users):
        self.store.append(
            [Event(u, f"item-{item}", 100 + n) for u in users for n, item in enumerate(HISTORY)]
        )

    def submit(self, user, seconds=float("inf"), **fields):
        fields = {"wanted": RecommendParams(ITEMS), "time": 0, "deadline": perf_counter() + seconds} | fields
        self.batcher.submit(job := RecommendJob(user_id=user, **fields))
        return job

    def ask(self, *arguments, **fields):
        job = self.submit(*arguments, **fields)
        assert self.finished.get(timeout=120) is job
        if job.error:
            raise job.error
        return job

    def warm(self, users):
        """Until that many have been warmed in all."""
        self.warmer = self.warmer or Warmer(self.scheduler, self.batcher, self.settings, self.metrics)
        eventually(lambda: sum(self.count("warmed_users", reason=r.value) for r in Reason) >= users)

    def count(self, name, **labels):
        return self.metrics.registry.get_sample_value(f"ckv_{name}_total", labels)

    def residents(self):
        return self.batcher.control(self.scheduler.runner.residents)

    def is_from(self, job, items):
        scores = model_scores(self.bundle.model, items)
        return job.scores == pytest.approx([scores[int(i[5:])].item() for i in job.item_ids], abs=1e-4)


@pytest.fixture
def rig_with(bundle, tmp_path, request):
    store = open_store(tmp_path)
    request.addfinalizer(store.close)

    def make(**settings):
        request.addfinalizer((made := Rig(bundle, store, **settings)).close)
        return made

    return make


@pytest.fixture
def rig(rig_with):
    return rig_with()


def test_a_late_rebuild_gives_a_partial_reply_that_is_filtered_and_never_cached(rig):
    rig.add("u")
    job = rig.ask("u", HOUR, events=[Event("u", "item-199")], wanted=RecommendParams(ITEMS, ["item-180"]))
    history = [*HISTORY, 199]
    assert job.partial and not job.popular and rig.is_from(job, history[-NEWEST:])
    assert not rig.is_from(job, history)
    assert set(job.item_ids) == {f"item-{n}" for n in set(range(ITEMS)) - {*history, 180}}
    assert len(rig.store.history("u", 1000)) == len(history)
    assert (rig.residents(), rig.saver.pending_users(), rig.scheduler.runner.drift.user_ids()) == ([], [], [])
    assert (rig.count("partial_replies"), rig.count("cache_rebuilds")) == (1, 0)

    rig.warm(1)
    job = rig.ask("u", HOUR, events=[Event("u", "item-198")])
    assert not job.partial and rig.is_from(job, [*history, 198])
    assert [rig.count(name) for name in ("partial_replies", "cache_rebuilds", "cache_hits")] == [1, 1, 1]
    assert rig.saver.pending_users() == ["u"]


@pytest.mark.parametrize(("seconds", "most"), [(float("inf"), NEWEST), (10 * HOUR, NEWEST), (HOUR, 0)])
def test_a_reply_is_whole_if_there_is_time_or_the_server_is_told_so(rig_with, seconds, most):
    (rig := rig_with(partial_events=most)).add("u")
    job = rig.ask("u", seconds)
    assert not job.partial and rig.is_from(job, HISTORY) and rig.residents() == ["u"]


def test_a_history_that_fits_whole_is_not_partial_and_is_kept(rig):
    rig.store.append([Event("u", "unknown")] * 100 + [Event("u", f"item-{n}") for n in range(NEWEST)])
    job = rig.ask("u", HOUR)
    assert job.newest and not job.partial and rig.residents() == ["u"]


def test_less_time_means_fewer_events(rig_with):
    (rig := rig_with(partial_events=50)).add("u", "v")
    assert rig.is_from(rig.ask("u", 4 * 40 * 25.5), HISTORY[-25:])
    assert rig.is_from(rig.ask("v", 120), HISTORY[-16:])


def test_the_rebuilds_ahead_count_against_a_deadline(rig):
    rig.add("held", "u", "v")
    rig.gate.clear()
    held = rig.submit("held")
    eventually(lambda: rig.reads)
    assert rig.ask("u", 2 * HOUR).partial
    rig.gate.set()
    assert rig.finished.get(timeout=120) is held
    assert not rig.ask("v", 2 * HOUR).partial


def test_a_full_lane_refuses_only_callers_without_a_deadline(rig_with):
    (rig := rig_with(max_queue=8)).add("held", "held too", "u")
    rig.gate.clear()
    rig.submit("held"), rig.submit("held too")
    eventually(lambda: rig.batcher.admission.is_full(Lane.REBUILD))
    with pytest.raises(Overloaded):
        rig.ask("u")
    assert rig.ask("u", 1000 * HOUR).partial


def test_a_user_whose_caller_gave_up_before_the_partial_reply_is_warmed_too(rig):
    rig.add("held", "u")
    rig.gate.clear()
    rig.submit("held", HOUR)
    eventually(lambda: rig.reads)
    job = rig.submit("u", HOUR)
    eventually(lambda: job.newest)
    job.abandoned = True
    rig.gate.set()
    rig.warm(2)
    assert sorted(rig.residents()) == ["held", "u"] and not job.item_ids


def test_a_long_session_is_cut_too(rig):
    job = rig.ask(None, HOUR, session=[Event("", f"item-{item}", n) for n, item in enumerate(HISTORY)])
    assert job.partial and rig.is_from(job, HISTORY[-NEWEST:]) and len(job.item_ids) == ITEMS - len(HISTORY)
    assert not rig.backlog.count(Reason.PARTIAL)


def test_a_very_late_event_does_not_leave_a_user_partial_for_ever(rig):
    rig.add("u")
    rig.ask("u")
    assert rig.ask("u", HOUR, events=[Event("u", "item-199", 0)]).partial
    rig.warm(1)
    assert not rig.ask("u", HOUR).partial


def test_users_are_warmed_by_urgency_and_then_by_recency(rig):
    rig.add(*"abcdef")
    rig.ask("f")
    rig.backlog.add(Reason.RECENT, "abf")
    rig.backlog.add(Reason.PREFETCH, ["dropped", "c", "nobody", "d"], 3)
    rig.backlog.add(Reason.PARTIAL, "e")
    rig.warm(5)
    assert rig.reads == [*"fedcba"]
    assert rig.residents() == [*"abfedc"]  # Being rebuilt after a swap is no use of the cache.


def test_recent_users_evict_nobody_and_are_saved_all_the_same(rig_with, bundle):
    sizes = footprint(bundle.model)
    (rig := rig_with(room=sizes.pool_bytes + 5000)).add(*"abcdef")
    rig.ask("f")
    rig.backlog.add(Reason.RECENT, "abcde")
    rig.warm(5)
    assert rig.residents()[-2:] == ["e", "f"] and "a" not in rig.residents() and not rig.cache.evictions
    assert set(rig.saver.pending_users()) == {*"abcdef"}


def test_recent_users_get_only_their_share_of_the_time(rig_with, monkeypatch):
    (rig := rig_with(rebuild_percent=1)).add("held", "later", "urgent")
    rig.backlog.add(Reason.RECENT, ["later", "held"])
    rig.gate.clear()
    rig.warm(0)
    eventually(lambda: rig.reads)
    monkeypatch.setattr(warming, "perf_counter", lambda: perf_counter() + 60)  # So it took a minute.
    rig.gate.set()
    rig.warm(1)
    rig.backlog.add(Reason.PREFETCH, ["urgent"])
    rig.warm(2)
    time.sleep(0.2)
    assert rig.reads == ["held", "urgent"]


def test_a_prefetch_waits_for_every_request_and_a_partial_reply_does_not(rig):
    rig.add("held", "u", "v")
    rig.gate.clear()
    held = rig.submit("held")
    eventually(lambda: rig.reads)
    rig.ask("v", HOUR)
    rig.backlog.add(Reason.PREFETCH, ["u"])
    rig.warm(1)
    time.sleep(0.2)
    assert rig.residents() == ["v"] and "u" not in rig.reads
    rig.gate.set()
    assert rig.finished.get(timeout=120) is held
    rig.warm(2)


def test_a_request_joins_the_rebuild_that_a_prefetch_began(rig):
    rig.add("held")
    rig.gate.clear()
    rig.backlog.add(Reason.PREFETCH, ["held"])
    rig.warm(0)
    eventually(lambda: rig.reads)
    job = rig.submit("held", events=[Event("held", "item-199")])
    eventually(lambda: rig.backlog.is_awaited)
    rig.gate.set()
    assert rig.finished.get(timeout=120) is job and rig.is_from(job, [*HISTORY, 199])
    assert rig.count("cache_rebuilds") == 1


def test_a_user_who_is_deleted_while_being_warmed_is_not_kept(rig):
    rig.add("held", "waiting")
    rig.gate.clear()
    rig.backlog.add(Reason.PREFETCH, ["waiting", "held"])
    rig.warm(0)
    eventually(lambda: rig.reads)
    for user in ("held", "waiting"):
        rig.batcher.submit(DeleteJob(user_id=user))
        rig.finished.get(timeout=120)
    assert not rig.backlog.count(Reason.PREFETCH)
    rig.gate.set()
    rig.warm(1)
    assert (rig.residents(), rig.saver.pending_users()) == ([], [])
