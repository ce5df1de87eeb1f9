"""Does a batch of jobs: stores their events, brings users' codes up to date, and searches the items."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from time import perf_counter

import numpy as np

from ckv_server.engine.core import MAX_STEP_EVENTS, Encoded, Engine, Update
from ckv_server.engine.retrieval import NO_ITEMS, Filter, Items, Ranking
from ckv_server.engine.state import Step
from ckv_server.jobs import DeleteJob, Job, RecommendJob
from ckv_server.metrics import Metrics
from ckv_store.base import Store
from ckv_store.events import Action, Advance, Event, Head, StoreError

log = logging.getLogger(__name__)


class Recommender:
    """One thread calls `process`, and another may call `rebuild`."""

    def __init__(self, engine: Engine, store: Store, metrics: Metrics) -> None:
        self.engine, self._store, self._metrics = engine, store, metrics

    def process(self, jobs: Sequence[Job]) -> list[RecommendJob]:
        """Fills in each job's result or error. No two may name one user.

        Returns the jobs that are unfinished: pass each to `rebuild`, and then here again.
        """
        began = perf_counter()
        advances = self._write(jobs)
        for job in jobs:
            if isinstance(job, DeleteJob):
                self._delete(job)
                advances.pop(job.user_id, None)
        updates = self._plan(
            [job for job in jobs if isinstance(job, RecommendJob) and not job.error], advances
        )
        self._metrics.stages["store"].observe(perf_counter() - began)
        missed = [job for job, update in updates.items() if update is None]
        missed += self._answer_all({job: update for job, update in updates.items() if update is not None})
        if missed:
            self._metrics.misses.inc(len(missed))
        return missed

    def rebuild(self, job: RecommendJob) -> None:
        """Encodes the user's history, which already holds the job's own events."""
        began, encoder = perf_counter(), self.engine.encoder
        if job.user_id is None:
            steps = sorted(self._steps(job.session), key=lambda step: step[0])
            job.snapshot = encoder(None, steps, (item for _, item in steps))
        else:
            tail = self._store.tail(job.user_id, encoder.needed_events, self._counts)
            job.snapshot = encoder(
                tail.head, self._steps(tail.actions), self._numbers(tail.item_ids).tolist()
            )
        self._metrics.stages["rebuild"].observe(perf_counter() - began)

    def _write(self, jobs: Sequence[Job]) -> dict[str, Advance]:
        """Commits all the batch's events together, so that they share one sync to disk."""
        writers = [job for job in jobs if job.events and job.outcomes is None]
        if not writers:
            return {}
        try:
            written = self._store.append([event for job in writers for event in job.events])
        except StoreError as error:
            for job in writers:
                job.error = error
            return {}
        first = 0
        for job in writers:
            job.outcomes = written.outcomes[first : first + len(job.events)]
            first += len(job.events)
        for status, count in Counter(outcome.status for outcome in written.outcomes).items():
            self._metrics.events[status].inc(count)
        return written.advances

    def _delete(self, job: DeleteJob) -> None:
        self.engine.cache.drop(job.user_id)
        try:
            job.erased = self._store.delete_user(job.user_id)
        except StoreError as error:
            job.error = error

    def _plan(
        self, jobs: list[RecommendJob], advances: dict[str, Advance]
    ) -> dict[RecommendJob, Update | None]:
        """How to bring each user's codes up to the store's head. None where only a rebuild can."""
        unread = [
            job.user_id for job in jobs if job.user_id and job.user_id not in advances and not job.snapshot
        ]
        try:
            for user_id, head in zip(unread, self._store.heads(unread) if unread else (), strict=True):
                advances[user_id] = Advance(head, head, [])
            return {job: self._update(job, advances) for job in jobs}
        except StoreError as error:
            for job in jobs:
                job.error = error
            return {}

    def _update(self, job: RecommendJob, advances: dict[str, Advance]) -> Update | None:
        if job.snapshot:
            return Update(job.user_id, job.snapshot, (), job.snapshot.head, job.time)
        if job.user_id is None:
            return Update(None, None, self._steps(job.session), None, job.time)
        advance = advances[job.user_id]
        if advance.after == Head():
            self.engine.cache.drop(job.user_id)
            return Update(None, None, (), None, job.time)
        state = self.engine.cache.peek(job.user_id)
        start = state.head if state and isinstance(state.head, Head) else Head()
        actions = advance.actions
        if start != advance.before:  # Other calls or processes have added events since.
            if not 0 < advance.before.seq - start.seq <= MAX_STEP_EVENTS:
                return None
            between = self._store.between(job.user_id, start.seq, advance.before.seq)
            if start.after(between) != advance.before:
                return None
            actions = between + actions
        return Update(job.user_id, start if state else None, self._steps(actions), advance.after, job.time)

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
        engine, metrics, began = self.engine, self._metrics, perf_counter()
        vectors, results = engine.advance(list(updates.values()))
        encoded = perf_counter()
        missed, searched, filters = [], [], []
        hits = misses = 0
        for (job, update), result in zip(updates.items(), results, strict=True):
            if result is None:
                missed.append(job)
                continue
            if update.user_id is not None and not job.snapshot:
                hits, misses = (hits, misses + 1) if update.start is None else (hits + 1, misses)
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
        metrics.misses.inc(misses)
        return missed

    def _filter(self, job: RecommendJob, user: Encoded) -> Filter:
        include_seen = self.engine.bundle.rules.include_seen if job.include_seen is None else job.include_seen
        return Filter(
            job.k,
            NO_ITEMS if include_seen else user.seen,
            self._numbers(job.exclude) if job.exclude else NO_ITEMS,
            None if job.allow is None else self._numbers(job.allow),
        )

    def _fill(self, job: RecommendJob, ranking: Ranking) -> None:
        bundle = self.engine.bundle
        job.item_ids = [bundle.item_ids[item] for item in ranking.items.tolist()]
        job.scores, job.model_version = ranking.scores.tolist(), bundle.version

    def _counts(self, item_id: str, event_type: str) -> bool:
        bundle = self.engine.bundle
        return item_id in bundle.item_index and bundle.rules.counts(event_type)

    def _steps(self, events: Iterable[Action | Event]) -> list[Step]:
        index = self.engine.bundle.item_index
        return [(e.time or 0, index[e.item_id]) for e in events if self._counts(e.item_id, e.event_type)]

    def _numbers(self, item_ids: Iterable[str]) -> Items:
        """Sorted, without repeats or unknown items."""
        index = self.engine.bundle.item_index
        return np.array(sorted({index[item_id] for item_id in item_ids if item_id in index}), np.int32)
