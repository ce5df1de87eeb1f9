"""Does a batch of jobs: stores their events, brings users' codes up to date, and searches the items."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Sequence
from time import perf_counter

from ckv_server.engine.core import MAX_STEP_EVENTS, Encoded, Update
from ckv_server.engine.retrieval import NO_ITEMS, Filter, Ranking
from ckv_server.engine.state import UserState
from ckv_server.jobs import ControlJob, DeleteJob, Job, Lane, RecommendJob
from ckv_server.metrics import Metrics
from ckv_server.model import ServedModel
from ckv_server.saved_codes import CodeSaver
from ckv_store.base import Store
from ckv_store.events import Advance, Head, Status, StoreError

log = logging.getLogger(__name__)

_LONG_HISTORY = 20_000
_SAVE_EVERY = MAX_STEP_EVENTS // 2  # So that after a crash, one step brings saved codes up to date.


class Recommender:
    """One thread owns the cache. Other threads may call only `detour`, and read `model`."""

    def __init__(self, model: ServedModel, store: Store, saver: CodeSaver, metrics: Metrics) -> None:
        self._store, self._saver, self._metrics = store, saver, metrics
        self._unsaved: OrderedDict[str, None] = OrderedDict()  # Residents whose saved codes are far behind.
        self._deleted: set[str] | None = None  # While the next model's cache is being filled.
        self._adopt(model)

    def process(self, jobs: Sequence[Job]) -> list[Job]:
        """Fills in each job's result or error. No two may name one user.

        Returns the jobs that are unfinished: pass each to `detour`, and then here again.
        """
        began = perf_counter()
        advances = self._write(jobs)
        asking: list[RecommendJob] = []
        unfinished: list[Job] = []
        for job in jobs:
            if isinstance(job, RecommendJob):
                if not job.error:
                    asking.append(job)
            elif isinstance(job, DeleteJob):
                self._forget(job.user_id)  # On both sides of the deletion, since it may fail part way.
                if job.lane is None:
                    job.lane = Lane.DELETE
                    unfinished.append(job)
            elif isinstance(job, ControlJob):
                try:
                    job.action()
                except Exception as error:
                    job.error = error
        updates, missed = self._plan(asking, advances)
        if advances:
            self._metrics.stages["store"].observe(perf_counter() - began)
        for job in missed + self._answer_all(updates):
            self._route(job)
            unfinished.append(job)
        return unfinished

    def detour(self, job: Job) -> None:
        """Does the slow part of a job, for its `lane`. The user's history already holds its events."""
        if isinstance(job, DeleteJob):
            job.erased = self._store.delete_user(job.user_id)
            self._metrics.deletions[job.erased].inc()
            return
        assert isinstance(job, RecommendJob)
        began, model = perf_counter(), self.model
        job.model_version = model.version
        if job.lane is Lane.LOAD:
            job.prepared = self._load(job, model)
            self._metrics.stages["load"].observe(perf_counter() - began)
            return
        snapshot = (
            model.encode_session(job.session) if job.user_id is None else model.encode_user(job.user_id)
        )
        job.prepared = Update(job.user_id, snapshot, (), snapshot.head, job.time)
        if job.user_id is not None and self._saver.wants(snapshot.head):
            self._saver.offer(job.user_id, model.engine, snapshot)
        self._metrics.rebuilds.inc()
        self._metrics.stages["rebuild"].observe(perf_counter() - began)

    def begin_swap(self) -> list[str]:
        """Returns the resident users, most recent first. `end_swap` must follow."""
        self._deleted = set()
        return [user_id for user_id, _ in self.model.engine.cache.residents()][::-1]

    def end_swap(self, model: ServedModel | None) -> None:
        """Serves `model` from the next batch on. None calls the swap off."""
        deleted, self._deleted = self._deleted, None
        if model:
            self.model.engine.cache.on_evict = None  # Breaks a cycle, so that its memory is freed now.
            self._adopt(model)
            for user_id in deleted or ():
                model.engine.cache.drop(user_id)
            try:
                model.catalogue.refresh()  # An update may have refreshed only the old model's.
            except StoreError as error:
                self._metrics.store_failed(error)

    def save_unsaved(self, most: int) -> None:
        for _ in range(min(most, len(self._unsaved))):
            user_id, _ = self._unsaved.popitem(last=False)
            if state := self.model.engine.cache.peek(user_id):
                self._save(user_id, state)

    def save_residents(self, seconds: float) -> None:
        """For a shutdown. The most recently used go first."""
        deadline = perf_counter() + seconds
        for count, (user_id, state) in enumerate(list(self.model.engine.cache.residents())[::-1], 1):
            if perf_counter() >= deadline:
                break
            self._save(user_id, state)
            if count % 128 == 0:
                self._saver.flush()
        self._saver.flush()

    def _adopt(self, model: ServedModel) -> None:
        self.model = model
        model.engine.cache.on_evict = self._evicting
        self._unsaved = OrderedDict.fromkeys(user_id for user_id, _ in model.engine.cache.residents())

    def _evicting(self, user_id: str, state: UserState) -> None:
        self._metrics.evictions.inc()
        self._unsaved.pop(user_id, None)
        self._save(user_id, state)

    def _save(self, user_id: str, state: UserState) -> None:
        if self._saver.wants(state.head):
            self._saver.offer(user_id, self.model.engine, self.model.engine.snapshot(state))

    def _forget(self, user_id: str) -> None:
        self.model.engine.cache.drop(user_id)
        self._saver.forget(user_id)
        self._unsaved.pop(user_id, None)
        if self._deleted is not None:
            self._deleted.add(user_id)

    def _write(self, jobs: Sequence[Job]) -> dict[str, Advance]:
        """Commits all the batch's events together, so that they share one sync to disk."""
        writers = [job for job in jobs if job.events and job.outcomes is None]
        if not writers:
            return {}
        metrics, events = self._metrics, [event for job in writers for event in job.events]
        try:
            written = self._store.append(events)
        except StoreError as error:
            self._fail(writers, error)
            return {}
        first = 0
        for job in writers:
            job.outcomes = written.outcomes[first : first + len(job.events)]
            first += len(job.events)
        accepted = [action.item_id for advance in written.advances.values() for action in advance.actions]
        if len(accepted) == len(events):
            metrics.events[Status.ACCEPTED].inc(len(events))
        else:
            for status, count in Counter(outcome.status for outcome in written.outcomes).items():
                metrics.events[status].inc(count)
        if unknown := len(accepted) - sum(map(self.model.index.__contains__, accepted)):
            metrics.unknown_items.inc(unknown)
        return written.advances

    def _fail(self, jobs: Sequence[Job], error: StoreError) -> None:
        self._metrics.store_failed(error)
        for job in jobs:
            job.error = error

    def _plan(
        self, jobs: list[RecommendJob], advances: dict[str, Advance]
    ) -> tuple[dict[RecommendJob, Update], list[RecommendJob]]:
        """How to bring each user's codes up to the store's head, and the jobs for which the cache cannot."""
        for job in jobs:
            if job.lane and job.model_version != self.model.version:  # A swap overtook it.
                job.lane = job.prepared = None
        unread = [job for job in jobs if job.user_id and job.user_id not in advances and not job.lane]
        if unread:
            user_ids = [job.user_id for job in unread if job.user_id]
            try:
                for user_id, head in zip(user_ids, self._store.heads(user_ids), strict=True):
                    advances[user_id] = Advance(head, head, [])
            except StoreError as error:
                self._fail(unread, error)
        updates, missed = {}, []
        for job in jobs:
            try:
                if job.error:
                    continue
                if update := job.prepared if job.lane else self._update(job, advances):
                    updates[job] = update
                else:
                    missed.append(job)
            except StoreError as error:
                self._fail([job], error)
        return updates, missed

    def _update(self, job: RecommendJob, advances: dict[str, Advance]) -> Update | None:
        model, user_id = self.model, job.user_id
        if user_id is None:
            return Update(None, None, model.steps(job.session), None, job.time)
        advance = advances[user_id]
        job.length = advance.after.seq
        if not job.length:
            model.engine.cache.drop(user_id)
            return Update(None, None, (), None, job.time)
        state = model.engine.cache.peek(user_id)
        if state is None and job.length > MAX_STEP_EVENTS:
            return None
        start = state.head if state and isinstance(state.head, Head) else Head()
        steps = model.steps(advance.actions)
        if start != advance.before:  # Other calls or processes have added events since.
            if (earlier := model.steps_between(user_id, start, advance.before)) is None:
                return None
            steps = earlier + steps
        if start.seq // _SAVE_EVERY != job.length // _SAVE_EVERY and self._saver.wants(advance.after):
            self._unsaved[user_id] = None
        return Update(user_id, start if state else None, steps, advance.after, job.time)

    def _route(self, job: RecommendJob) -> None:
        job.prepared = None
        if job.lane is None and job.user_id is not None:
            self._metrics.misses.inc()
            if self._saver.wants(Head(job.length)):
                job.lane = Lane.LOAD
                return
        job.lane = Lane.LONG_REBUILD if job.length > _LONG_HISTORY else Lane.REBUILD

    def _load(self, job: RecommendJob, model: ServedModel) -> Update | None:
        assert job.user_id is not None
        if (snapshot := self._saver.load(job.user_id, model.engine)) is None:
            return None
        [head] = self._store.heads([job.user_id])
        assert isinstance(snapshot.head, Head)
        steps = model.steps_between(job.user_id, snapshot.head, head)
        return None if steps is None else Update(job.user_id, snapshot, steps, head, job.time)

    def _answer_all(self, updates: dict[RecommendJob, Update]) -> list[RecommendJob]:
        """If the batch fails, its jobs are tried singly, so that one cannot fail the others."""
        try:
            return self._answer(updates) if updates else []
        except Exception as error:
            if len(updates) > 1:
                return [
                    missed for job, update in updates.items() for missed in self._answer_all({job: update})
                ]
            log.exception("a request failed in the engine")
            next(iter(updates)).error = error
            return []

    def _answer(self, updates: dict[RecommendJob, Update]) -> list[RecommendJob]:
        engine, metrics, began = self.model.engine, self._metrics, perf_counter()
        vectors, results = engine.advance(list(updates.values()))
        encoded = perf_counter()
        missed, searched, filters = [], [], []
        hits = 0
        for (job, update), result in zip(updates.items(), results, strict=True):
            if result is None:
                missed.append(job)
                continue
            if job.lane is Lane.LOAD:
                metrics.loads.inc()
            elif job.lane is None and update.user_id is not None:
                if update.start is None:
                    metrics.misses.inc()
                else:
                    hits += 1
            if result.row is None:
                job.popular = True
                self._fill(job, engine.search.popular(self._filter(job, result)))
                metrics.sources["popular"].inc()
            else:
                searched.append(job)
                filters.append(self._filter(job, result))
        if searched:
            for job, ranking in zip(searched, engine.search.search(vectors, filters), strict=True):
                self._fill(job, ranking)
            metrics.stages["model"].observe(encoded - began)
            metrics.stages["search"].observe(perf_counter() - encoded)
            metrics.batch_size.observe(len(searched))
            metrics.sources["model"].inc(len(searched))
        metrics.hits.inc(hits)
        return missed

    def _filter(self, job: RecommendJob, user: Encoded) -> Filter:
        include_seen = self.model.bundle.rules.include_seen if job.include_seen is None else job.include_seen
        return self.model.filter(job.wanted, NO_ITEMS if include_seen else user.seen)

    def _fill(self, job: RecommendJob, ranking: Ranking) -> None:
        job.item_ids, job.scores = self.model.named(ranking)
        job.model_version, job.prepared = self.model.version, None
        if job.ranks:
            job.unscored = self.model.unknown_candidates(job.wanted)
