"""Two schedulers share a real store under random traffic, and must equal the model's own forward pass."""

import copy
import random
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from ckv_models.cache_layout import CacheLayout
from ckv_models.rules import Rules
from ckv_server.control.retention import Retention
from ckv_server.engine.core import Engine
from ckv_server.engine.footprint import pool_bytes
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.jobs import DeleteJob, IngestJob, RecommendJob, RequestState
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.model import ServedModel
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_server.serving.snapshots import layout_name
from ckv_store.base import open_store
from ckv_store.embedded import erasure
from ckv_store.events import Event, SavedCodes, Status
from service_harness import model_scores, small_bundle
from valkey_harness import Valkey, fresh

ITEMS = 60
USERS = [f"user-{n}" for n in range(6)]
SECOND = 1_000_000


class Worker:
    """What one server process holds, without its threads."""

    def __init__(self, bundle, directory, page_size):
        self.bundle, self.directory, self.metrics = bundle, directory, Metrics()
        room = pool_bytes(copy.deepcopy(bundle.model).double()) + 5000  # About three users.
        self.options = EngineOptions(room, dtype=torch.float64, page_size=page_size)
        self.start()

    def start(self):
        self.store = open_store(self.directory)
        self.saver = CodeSaver(self.store, 1 << 20, self.metrics)
        model = ServedModel(Engine(self.bundle, self.options), self.store)
        self.scheduler = Scheduler(model, self.store, self.saver, self.metrics)

    def close(self):
        self.store.close()

    def run(self, jobs):
        waiting = jobs
        while waiting := self.scheduler.process(waiting):
            for job in waiting:
                self.scheduler.run_background(job)
        for job in jobs:
            if job.error:
                raise job.error

    def follow(self):
        self.scheduler.follow_deletions(lambda action: action())

    def expire(self, until, now=0):
        return sum(
            Retention(self.scheduler, lambda action: action(), self.saver, self.store).expire(until, now)
        )

    def held(self):
        return {*dict(self.scheduler.model.engine.cache.residents()), *self.saver.pending_users()}

    def count(self, name):
        return self.metrics.registry.get_sample_value(f"ckv_cache_{name}_total")


class World:
    """The events that were acknowledged, in plain lists."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.arrivals = {user: [] for user in USERS}
        self.clock, self.sent = 10**9 * SECOND, 0
        self.deleted = {user: [] for user in USERS}
        self.live = set()  # Users whose events carry no past time.

    def new_events(self, user):
        rng, events = self.rng, []
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 5, 40 if rng.random() < 0.4 else 3])):
            self.clock, self.sent = self.clock + rng.choice([0, 1, 60, 9999]) * SECOND, self.sent + 1
            given, past = self.clock, self.arrivals[user]
            if user in self.live:
                given = rng.choice([None, 2**55])
            elif past and rng.random() < 0.1:
                given = rng.choice(past[-rng.choice([3, 12, 400]) :]).time - rng.choice([0, SECOND])
            item = "unknown" if rng.random() < 0.1 else f"item-{rng.randrange(ITEMS)}"
            event = Event(user, item, given, str(self.sent), rng.choice(["", "buy", "buy", "view"]))
            past = past + self.deleted[user]
            events.append(rng.choice(past) if past and rng.random() < 0.1 else event)
        return events

    def acknowledge(self, job):
        for event, outcome in zip(job.events, job.outcomes or (), strict=True):
            if event in self.deleted[event.user_id]:
                assert outcome.status == Status.ERASED
                continue
            repeated = event in self.arrivals[event.user_id]
            assert outcome.status == (Status.DUPLICATE if repeated else Status.ACCEPTED)
            if not repeated:
                self.arrivals[event.user_id].append(event)

    def history(self, user, store):
        """(time, item) for the events that count. Only receipt times come from the store."""
        received = {entry.event_id: entry.time for entry in store.history(user, 10**6)}
        assert received.keys() == {event.event_id for event in self.arrivals[user]}
        assert max(received.values(), default=0) <= time.time_ns() // 1000
        counted = [e for e in self.arrivals[user] if e.item_id != "unknown" and e.event_type != "view"]
        steps = [(received[e.event_id] if user in self.live else e.time, int(e.item_id[5:])) for e in counted]
        return sorted(steps, key=lambda step: step[0])


def check(job, history, model):
    if not history:
        assert job.popular
        return
    times, items = map(list, zip(*history, strict=True))
    scores = model_scores(model, items, times, job.time)
    eligible = set(range(ITEMS)) - (set() if job.include_seen else set(items))
    expected = {f"item-{item}": scores[item].item() for item in eligible}
    assert dict(zip(job.item_ids, job.scores, strict=True)) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def location(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path
    else:
        with Valkey() as valkey:
            yield fresh(valkey.url)


@pytest.mark.parametrize(
    ("seed", "kind", "page_size", "location"),
    [(0, "sasrec", 4, "sqlite"), (1, "hstu", 7, "sqlite"), (2, "hstu", 16, "valkey")],
    indirect=["location"],
)
def test_every_answer_equals_the_forward_pass_over_the_acknowledged_events(location, seed, kind, page_size):
    bundle = replace(small_bundle(seed, kind, items=ITEMS, window=6), rules=Rules(event_types=("buy",)))
    model, world = copy.deepcopy(bundle.model).double(), World(seed)
    rng = world.rng
    world.live.add(USERS[0])
    with (
        closing(Worker(bundle, location, page_size)) as first,
        closing(Worker(bundle, location, 5)) as second,
    ):
        for _ in range(150):
            worker, chance = rng.choice([first, first, first, second]), rng.random()
            if chance < 0.05:
                if chance < 0.03:
                    worker.scheduler.runner.save_residents(60)
                worker.close()
                worker.start()
            elif chance < 0.07:
                user = rng.choice(USERS[:2])
                worker.run([DeleteJob(user_id=user)])
                world.arrivals[user] = []
                world.live.add(user)
            elif chance < 0.09:
                until = world.clock - 200_000 * SECOND
                worker.expire(until)
                for user in set(USERS) - world.live:
                    world.arrivals[user] = [event for event in world.arrivals[user] if event.time > until]
            elif chance < 0.15 and (past := world.arrivals[user := rng.choice(USERS)]):
                gone = rng.sample(past[-10:], min(len(past), rng.choice([1, 3])))
                job = DeleteJob(user_id=user, event_ids=[event.event_id for event in gone])
                worker.run([job])
                assert job.deleted == len(gone)
                world.arrivals[user] = [event for event in past if event not in gone]
                world.deleted[user] += gone
                if rng.random() < 0.5:  # Answers must be right whether or not this has happened yet.
                    for each in (first, second):
                        each.follow()
                        assert user not in each.held()
            elif chance < 0.45:
                worker.scheduler.runner.save_unsaved(3)
                worker.saver.flush()
            jobs = [
                IngestJob(events=world.new_events(user))
                if rng.random() < 0.2
                else RecommendJob(
                    user_id=user,
                    events=world.new_events(user),
                    wanted=RecommendParams(ITEMS),
                    time=world.clock + rng.choice([0, 10**5]) * SECOND,
                    include_seen=rng.random() < 0.7,
                )
                for user in rng.sample(USERS, rng.choice([1, 2, 4]))
            ]
            worker.run(jobs)
            for job in jobs:
                world.acknowledge(job)
                if job.user_id:
                    check(job, world.history(job.user_id, worker.store), model)
            assert worker.scheduler.model.engine.cache.nbytes <= worker.options.cache_bytes
    assert min(map(first.count, ("hits", "loads", "rebuilds", "evictions"))) >= 10


@pytest.mark.parametrize("location", ["sqlite", "valkey"], indirect=True)
def test_retention_keeps_the_codes_that_it_does_not_affect_and_forgets_the_seen_items(location):
    def ask(worker, user, events=()):
        worker.run([job := RecommendJob(user_id=user, events=events, wanted=RecommendParams(ITEMS), time=0)])
        return job

    bundle = small_bundle(kind="hstu", items=ITEMS, window=6)
    model, reach = copy.deepcopy(bundle.model).double(), CacheLayout(bundle.config).needed_events
    kept = {"far": reach + 9, "just": reach + 1, "edge": reach, "near": reach - 1, "raced": reach + 9}
    with closing(Worker(bundle, location, 4)) as first, closing(Worker(bundle, location, 5)) as second:
        histories = {user: [((5000 + n) * SECOND, n % 40) for n in range(kept[user])] for user in kept}
        for user, history in histories.items():
            old = [(n * SECOND, 40 + n % 20) for n in range(1200 if user == "far" else 30)]
            events = [Event(user, f"item-{item}", time, str(time)) for time, item in old + history]
            ask(second, user, events[:-3])
            second.saver.flush()
            ask(second, user, events[-3:])  # The saved codes are now behind.
            if user != "far":
                second.scheduler.runner.forget(user)
        expire_user = first.store.expire_user

        def race(user, until):
            if user == "raced":
                second.store.delete_events(user, [str(histories[user].pop(-5)[0])])
            return expire_user(user, until)

        first.store.expire_user = race
        assert first.expire(4000 * SECOND, now=6000 * SECOND) == 1200 + 4 * 30
        first.saver.flush()
        rebuilt = []
        for user, history in histories.items():
            before = second.count("rebuilds")
            check(ask(second, user), history, model)
            rebuilt += [user] * int(second.count("rebuilds") - before)
        assert rebuilt == ["near", "raced"] and not first.count("rebuilds")
        assert first.scheduler.backlog.count(Reason.RECENT) == len(kept)


def test_a_request_that_breaks_the_engine_fails_no_other(tmp_path):
    with closing(Worker(small_bundle(items=ITEMS, window=6), tmp_path, 4)) as worker:
        jobs = [
            RecommendJob(user_id=user, events=[Event(user, "item-1")], wanted=RecommendParams(5), time=when)
            for user, when in zip(USERS, [0, 2**70, 0], strict=False)
        ]
        with pytest.raises(OverflowError):
            worker.run(jobs)
    assert [len(job.item_ids) for job in jobs] == [5, 0, 5]


@pytest.mark.parametrize("kept", [1, 100])
def test_a_deletion_reaches_the_memory_of_other_processes_and_spares_the_rest(tmp_path, monkeypatch, kept):
    """With one deletion kept, the follower has missed some, and must check every resident."""
    monkeypatch.setattr(erasure, "KEPT_DELETIONS", kept)
    with closing(Worker(small_bundle(items=ITEMS, window=6), tmp_path, 4)) as worker:

        def ask(user, count):
            events = [Event(user, f"item-{n}", n, str(n)) for n in range(count)]
            worker.run([RecommendJob(user_id=user, events=events, wanted=RecommendParams(5), time=0)])

        for user, count in {"deleted": 40, "rebuilt": 3, "other": 3}.items():
            ask(user, count)
        assert worker.held() == {"deleted", "rebuilt", "other"} and worker.saver.pending_users()
        with closing(open_store(tmp_path)) as elsewhere:
            elsewhere.delete_user("deleted")
            elsewhere.delete_events("rebuilt", ["1"])
        ask("rebuilt", 0)
        worker.follow()
        assert worker.held() == {"rebuilt", "other"}


@pytest.mark.parametrize("warming", [True, False])
def test_a_rebuild_that_follows_a_deletion_keeps_not_even_the_id(tmp_path, warming):
    with closing(Worker(small_bundle(items=ITEMS, window=6), tmp_path, 4)) as worker:
        events = [Event("ann", f"item-{n}", n, str(n)) for n in range(40)]
        job = RecommendJob(user_id="ann", events=events, wanted=RecommendParams(5), time=0)
        if warming:
            worker.run([job])
        else:
            while worker.scheduler.process([job]) and job.state is not RequestState.REBUILDING:
                worker.scheduler.run_background(job)
        with closing(open_store(tmp_path)) as elsewhere:
            elsewhere.delete_user("ann")
        if warming:
            runner = worker.scheduler.runner
            runner.adopt("ann", runner.loader.load_or_rebuild("ann", lambda: None), used=False)
        else:
            worker.scheduler.run_background(job)
            worker.run([job])
        assert not worker.held()


@pytest.mark.parametrize("fault", [None, "bit", "user", "store", "model"])
def test_damaged_or_foreign_saved_codes_cost_a_rebuild(tmp_path, fault):
    """The record's maker has the same events, so the history's version cannot tell it from the right one."""
    bundle = small_bundle(items=ITEMS, window=6)
    making = small_bundle(1, items=ITEMS, window=6) if fault == "model" else bundle
    with (
        closing(Worker(bundle, tmp_path / "ours", 4)) as worker,
        closing(Worker(making, tmp_path / ("theirs" if fault == "store" else "ours"), 4)) as maker,
    ):
        owner = "v" if fault == "user" else "u"
        for store, user in ((worker.store, "u"), (maker.store, owner)):
            store.append([Event(user, f"item-{n}", n + 1, str(n)) for n in range(40)])
        before, made, after = (
            RecommendJob(user_id=user, wanted=RecommendParams(5), time=0) for user in ("u", owner, "u")
        )
        for each, job in ((worker, before), (maker, made)):
            each.run([job])
        for each in (worker, maker):
            each.saver.flush()
        data = bytearray(maker.store.load_codes([owner], layout_name(maker.scheduler.model.engine))[0])
        data[-20] ^= fault == "bit"
        name = layout_name(worker.scheduler.model.engine)
        worker.store.save_codes([SavedCodes("u", 40, name, bytes(data))], 1 << 20)
        worker.scheduler.model.engine.cache.drop("u")
        worker.run([after])
    assert worker.metrics.registry.get_sample_value("ckv_saved_codes_total", {"result": "rejected"}) == bool(
        fault
    )
    assert (after.scores, worker.count("loads"), worker.count("rebuilds")) == (
        before.scores,
        not fault,
        1 + bool(fault),
    )
