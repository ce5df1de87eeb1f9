"""Does a batch of jobs: stores their events, brings users' codes up to date, and searches the items."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

from ckv_server.engine.core import MAX_STEP_EVENTS, Encoded, Update
from ckv_server.engine.retrieval import NO_ITEMS, Filter, Ranking
from ckv_server.engine.state import Token, UserState
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import ControlJob, DeleteJob, Job, Lane, RecommendJob
from ckv_server.serving.deletions import MarkIndex
from ckv_server.serving.drift import DriftMonitor
from ckv_server.serving.model import ServedModel
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import Store
from ckv_store.events import Advance, Exchanged, HistoryVersion, Known, Status, StoreError

log = logging.getLogger(__name__)

_LONG_HISTORY = 20_000
_SAVE_EVERY = MAX_STEP_EVENTS // 2  # So that after a crash, one step brings saved codes up to date.
_MOST_ACTIONS_BEHIND = 8 * MAX_STEP_EVENTS  # Many may be events that the model skips.
_USERS_PER_CHECK = 256


class Recommender:
    """One thread owns the cache."""

    def __init__(self, model: ServedModel, store: Store, saver: CodeSaver, metrics: Metrics) -> None:
        self._store, self._saver, self._metrics = store, saver, metrics
        self._unsaved: OrderedDict[str, None] = OrderedDict()  # Residents whose saved codes are far behind.
        # While the next model's cache is being filled: sets of marks, where None stands for everybody's.
        self._deleted: list[set[bytes] | None] | None = None
        self._deletions, _ = store.deletions(None)
        self._adopt(model)

    def process(self, jobs: Sequence[Job]) -> list[Job]:
        """Fills in each job's result or error. No two may name one user.

        Returns the jobs that are unfinished: pass each to `run_background`, and then here again.
        """
        began = perf_counter()
        asking: list[RecommendJob] = []
        unfinished: list[Job] = []
        for job in jobs:
            if isinstance(job, RecommendJob):
                if not job.error:
                    asking.append(job)
            elif isinstance(job, DeleteJob):
                self._forget(job.user_id)  # On both sides of the deletion, since it may fail part way.
                if self._deleted is not None:
                    self._deleted.append({self._store.mark(job.user_id)})
                if job.lane is None:
                    job.lane = Lane.DELETE
                    unfinished.append(job)
            elif isinstance(job, ControlJob):
                try:
                    job.action()
                except Exception as error:
                    job.error = error
        advances = self._exchange(jobs, asking)
        updates, missed = self._plan(asking, advances)
        if advances:
            self._metrics.stages["store"].observe(perf_counter() - began)
        for job in missed + self._answer_all(updates):
            self._route(job)
            unfinished.append(job)
        return unfinished

    def run_background(self, *jobs: Job) -> None:
        """Does the slow part of jobs of one `lane`. The users' histories already hold their events."""
        asking = [job for job in jobs if isinstance(job, RecommendJob)]
        if jobs[0].lane is Lane.LOAD:
            self._load(asking)
            return
        for job in jobs:
            if isinstance(job, DeleteJob):
                self._delete(job)
        for job in asking:
            self._rebuild(job)

    def follow_deletions(self, control: Callable[[Callable[[], object]], None]) -> None:
        """Drops what this process holds of events that any process has deleted since the last call.

        `control` runs an action on the thread that owns the cache, and waits for it.
        """
        number, listed = self._store.deletions(self._deletions)
        if listed != []:
            marks, suspects = None if listed is None else set(listed), []
            held = self._saver.pending_users() + self.drift.user_ids()
            traced = [user_id for user_id in held if marks is None or self._store.mark(user_id) in marks]

            def begin() -> None:
                for user_id in traced:
                    self._saver.forget(user_id)
                    self.drift.forget(user_id)
                suspects.extend(self._suspects(marks))

            control(begin)
            for first in range(0, len(suspects), _USERS_PER_CHECK):
                control(partial(self._drop_stale, suspects[first : first + _USERS_PER_CHECK]))
        self._deletions = number

    def _suspects(self, marks: set[bytes] | None) -> list[str]:
        if self._deleted is not None:
            self._deleted.append(marks)
        if marks is None:
            return [user_id for user_id, _ in self.model.engine.cache.residents()]
        return self._residents.find(marks)

    def _drop_stale(self, user_ids: list[str]) -> None:
        """Those who have been rebuilt since their deletion stay."""
        latest = self._store.exchange((), dict.fromkeys(user_ids, Known(0, 0))).advances
        for user_id in user_ids:
            state = self.model.engine.cache.peek(user_id)
            if state and user_id in latest and state.history_version == latest[user_id].after:
                self._unsaved[user_id] = None
            else:
                self._forget(user_id)

    def _delete(self, job: DeleteJob) -> None:
        if job.event_ids is None:
            job.erased = self._store.delete_user(job.user_id)
        else:
            job.deleted, job.erased = self._store.delete_events(job.user_id, job.event_ids)
        self._metrics.deletions[job.erased].inc()

    def _load(self, jobs: list[RecommendJob]) -> None:
        began, model = perf_counter(), self.model
        snapshots = self._saver.load([job.user_id or "" for job in jobs], model.engine)
        for job, snapshot in zip(jobs, snapshots, strict=True):
            job.model_version = model.version
            job.prepared = (
                Update(job.user_id, snapshot, (), snapshot.history_version, job.time) if snapshot else None
            )
            self._metrics.stages["load"].observe(perf_counter() - began)

    def _rebuild(self, job: RecommendJob) -> None:
        began, model = perf_counter(), self.model
        job.model_version = model.version
        snapshot = (
            model.encode_session(job.session) if job.user_id is None else model.encode_user(job.user_id)
        )
        job.prepared = Update(job.user_id, snapshot, (), snapshot.history_version, job.time)
        if job.user_id is not None and self._saver.wants(snapshot.history_version):
            self._saver.offer(job.user_id, model.engine, snapshot)
        self._metrics.rebuilds.inc()
        self._metrics.stages["rebuild"].observe(perf_counter() - began)

    def begin_swap(self) -> list[str]:
        """Returns the resident users, most recent first. `end_swap` must follow."""
        self._deleted = []
        return [user_id for user_id, _ in self.model.engine.cache.residents()][::-1]

    def end_swap(self, model: ServedModel | None) -> None:
        """Serves `model` from the next batch on. None calls the swap off."""
        deleted, self._deleted = self._deleted, None
        if model:
            self.model.engine.cache.on_evict = None  # Breaks a cycle, so that its memory is freed now.
            self._adopt(model)
            for marks in deleted or ():
                for user_id in self._suspects(marks):
                    self._forget(user_id)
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
        self.model, self.drift = model, DriftMonitor(model.bundle)
        model.engine.cache.on_evict = self._evicting
        self._unsaved = OrderedDict.fromkeys(user_id for user_id, _ in model.engine.cache.residents())
        self._residents = MarkIndex(self._store.mark, self._unsaved)

    def _evicting(self, user_id: str, state: UserState) -> None:
        self._metrics.evictions.inc()
        self._residents.discard(user_id)
        self._unsaved.pop(user_id, None)
        self._save(user_id, state)

    def _save(self, user_id: str, state: UserState) -> None:
        if self._saver.wants(state.history_version):
            self._saver.offer(user_id, self.model.engine, self.model.engine.snapshot(state))

    def _forget(self, user_id: str) -> None:
        self.model.engine.cache.drop(user_id)
        self._saver.forget(user_id)
        self.drift.forget(user_id)
        self._unsaved.pop(user_id, None)
        self._residents.discard(user_id)

    def _exchange(self, jobs: Sequence[Job], asking: list[RecommendJob]) -> dict[str, Advance]:
        """The batch's one call to the store, so that its events share a sync to disk and a round trip."""
        known = {}
        for job in asking:
            if job.lane and job.model_version != self.model.version:  # A swap overtook it.
                job.lane = job.prepared = None
            if job.user_id is not None and (job.prepared or not job.lane):
                held = job.prepared or self.model.engine.cache.peek(job.user_id)
                seq = (
                    held.history_version.seq
                    if held and isinstance(held.history_version, HistoryVersion)
                    else 0
                )
                known[job.user_id] = Known(seq, _MOST_ACTIONS_BEHIND if held else MAX_STEP_EVENTS)
        writers = [job for job in jobs if job.events and job.outcomes is None]
        if not (writers or known):
            return {}
        result = self._store.exchange([event for job in writers for event in job.events], known)
        for error in set(result.failures.values()):
            self._metrics.store_failed(error)
        outcomes = iter(result.outcomes)
        for writer in writers:
            own = [(event.user_id, next(outcomes)) for event in writer.events]
            writer.outcomes = [outcome for _, outcome in own if outcome]
            if len(writer.outcomes) < len(own):
                writer.error = next(result.failures[user_id] for user_id, outcome in own if not outcome)
        for job in asking:
            if job.user_id in known and job.user_id not in result.advances:
                job.error = result.failures[job.user_id]
        if writers:
            self._count(result)
        return result.advances

    def _count(self, result: Exchanged) -> None:
        metrics = self._metrics
        accepted = [action.item_id for advance in result.advances.values() for action in advance.actions]
        if len(accepted) == len(result.outcomes):
            metrics.events[Status.ACCEPTED].inc(len(accepted))
        else:
            for status, count in Counter(outcome.status for outcome in result.outcomes if outcome).items():
                metrics.events[status].inc(count)
        if unknown := len(accepted) - sum(map(self.model.index.__contains__, accepted)):
            metrics.unknown_items.inc(unknown)

    def _plan(
        self, jobs: list[RecommendJob], advances: dict[str, Advance]
    ) -> tuple[dict[RecommendJob, Update], list[RecommendJob]]:
        """How to bring each user's codes up to date, and the jobs for which the cache cannot."""
        updates, missed = {}, []
        for job in jobs:
            if job.error:
                continue
            if update := self._resumed(job, advances) if job.lane else self._update(job, advances):
                updates[job] = update
            else:
                missed.append(job)
        return updates, missed

    def _update(self, job: RecommendJob, advances: dict[str, Advance]) -> Update | None:
        model, user_id = self.model, job.user_id
        if user_id is None:
            return Update(None, None, model.tokens(job.session), None, job.time)
        advance = advances[user_id]
        job.length = advance.after.seq
        if not job.length:
            self._forget(user_id)
            return Update(None, None, (), None, job.time)
        state = model.engine.cache.peek(user_id)
        if state is None and job.length > MAX_STEP_EVENTS:
            return None
        start = (
            state.history_version
            if state and isinstance(state.history_version, HistoryVersion)
            else HistoryVersion()
        )
        if (tokens := self._tokens(start, advance)) is None:
            return None
        if start.seq // _SAVE_EVERY != job.length // _SAVE_EVERY and self._saver.wants(advance.after):
            self._unsaved[user_id] = None
        return Update(user_id, start if state else None, tokens, advance.after, job.time)

    def _resumed(self, job: RecommendJob, advances: dict[str, Advance]) -> Update | None:
        """Checks what a lane prepared against the store, which another process may have changed since."""
        if (prepared := job.prepared) is None or job.user_id is None:
            return prepared
        assert isinstance(prepared.history_version, HistoryVersion)
        tokens = self._tokens(prepared.history_version, advance := advances[job.user_id])
        if job.lane is Lane.LOAD:
            return None if tokens is None else replace(prepared, tokens=tokens, history_version=advance.after)
        # A rebuild began after its request, so it can answer it. But it may hold events deleted since.
        return replace(prepared, user_id=None) if tokens is None else prepared

    def _tokens(self, start: HistoryVersion, advance: Advance) -> list[Token] | None:
        """None unless appends lead from exactly that history to the store's."""
        if start == advance.before:
            return self.model.tokens(advance.actions)
        if start.after(advance.earlier) != advance.before:
            return None
        return self.model.tokens(advance.earlier + advance.actions)

    def _route(self, job: RecommendJob) -> None:
        job.prepared = None
        if job.lane is None and job.user_id is not None:
            self._metrics.misses.inc()
            if self._saver.wants(HistoryVersion(job.length)):
                job.lane = Lane.LOAD
                return
        job.lane = Lane.LONG_REBUILD if job.length > _LONG_HISTORY else Lane.REBUILD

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
        for job, update in updates.items():
            if update.user_id is not None and (job.lane or update.start is None):
                self._residents.add(update.user_id)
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
            self.drift.observe((job.user_id for job in searched), vectors)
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
