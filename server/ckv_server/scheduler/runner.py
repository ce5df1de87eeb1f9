"""One model at work: it brings users' codes up to date, searches the items, and saves what it holds."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter

from ckv_server.engine.core import MAX_STEP_EVENTS, Update
from ckv_server.engine.filters import Filter, Ranking
from ckv_server.engine.state import Snapshot, UserState
from ckv_server.metrics import Metrics
from ckv_server.scheduler.deadlines import Pace
from ckv_server.scheduler.jobs import RecommendJob, RequestState
from ckv_server.scheduler.loader import MOST_ACTIONS_BEHIND, CodeLoader
from ckv_server.serving.deletions import MarkIndex
from ckv_server.serving.drift import DriftMonitor
from ckv_server.serving.live_quality import LiveQuality
from ckv_server.serving.model import ServedModel
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import Store
from ckv_store.events import Advance, HistoryVersion, Known, StoreError

log = logging.getLogger(__name__)

_SAVE_EVERY = MAX_STEP_EVENTS // 2  # So that after a crash, one step brings saved codes up to date.
_NO_EVENTS = HistoryVersion()  # Such a user may have been deleted, so not even their id is kept.

Marks = set[bytes] | None
"""Users, as the store's list of deletions names them. None stands for everybody."""


class ModelRunner:
    """Its cache belongs to the thread that calls `warm` until `start`, and then to the scheduler's."""

    def __init__(
        self,
        model: ServedModel,
        store: Store,
        saver: CodeSaver,
        metrics: Metrics,
        pace: Pace,
        quality: LiveQuality,
    ) -> None:
        self.model, self.drift, self._quality = model, DriftMonitor(model.bundle), quality
        self.loader = CodeLoader(model, store, saver, metrics, pace)
        self._cache, self._store, self._saver, self._metrics = model.engine.cache, store, saver, metrics
        self._unsaved: OrderedDict[str, None] = OrderedDict()  # Residents whose saved codes are far behind.
        self._index = MarkIndex(store.mark)
        self._deleted_while_warming: list[Marks] = []
        self._reading: list[tuple[str, Callable[[], Snapshot]]] | None = None

    def warm(self, user_ids: Iterable[str], goes_on: Callable[[], bool]) -> None:
        """Fills the cache while another model serves, so that the switch finds these users warm."""
        self._cache.on_evict = lambda user_id, _: self._note_gone(user_id)
        warmed = []
        for user_id in user_ids:
            if self._cache.evictions or not goes_on():
                break
            snapshot = self.model.engine.encoder(*self.model.read_user(user_id))
            self.model.engine.advance([Update(user_id, snapshot, (), snapshot.history_version, 0)])
            warmed.append(user_id)
        for user_id in reversed(warmed):  # Restores their order of use.
            if self._cache.peek(user_id):
                self._note_resident(user_id)

    def take(self, snapshots: list[tuple[str, Snapshot]]) -> None:
        """As `warm`, from another cache's codes, the most recent first. Those with no room are saved."""
        for user_id, snapshot in snapshots:
            if self._cache.has_room(snapshot.state()):
                self.model.engine.install(user_id, snapshot)
                self._cache.evict_next(user_id)
                self._note_resident(user_id)
            elif self._saver.wants(snapshot.history_version):
                self._saver.offer(user_id, self.model.engine, snapshot)

    def snapshots(self, user_ids: list[str]) -> list[tuple[str, Snapshot]]:
        """Of those who are resident."""
        later = self.model.engine.snapshot_later
        reading = [(user_id, later(state)) for user_id in user_ids if (state := self._cache.get(user_id))]
        return [(user_id, snapshot()) for user_id, snapshot in reading]

    def _note_resident(self, user_id: str) -> None:
        self._index.add(user_id)
        self._unsaved[user_id] = None

    def _note_gone(self, user_id: str) -> None:
        self._index.discard(user_id)
        self._unsaved.pop(user_id, None)

    def note_deletions(self, marks: Marks) -> None:
        """Another thread is filling the cache, so they take effect at `start`."""
        self._deleted_while_warming.append(marks)

    def start(self) -> None:
        """It may follow `stop`."""
        self._cache.on_evict = self._evicting
        while self._deleted_while_warming:
            for user_id in self.residents(self._deleted_while_warming.pop()):
                self.forget(user_id)
        self._follow_catalogue()

    def succeed(self, other: "ModelRunner") -> None:
        """Before `start`, for a model whose engine is the successor of the other's. Both may serve."""
        self.model.engine.take_cache(other.model.engine)
        self._cache, self._unsaved, self._index = other._cache, other._unsaved, other._index

    def _follow_catalogue(self) -> None:
        try:
            self.model.catalogue.refresh()  # An update may have refreshed only the last model's.
        except StoreError as error:
            self._metrics.store_failed(error)

    def stop(self) -> None:
        self._cache.on_evict = None  # Breaks a cycle, so that its memory is freed now.

    def residents(self, marks: Marks = None) -> list[str]:
        """Everybody comes in order of use, from the least recent."""
        return (
            [user_id for user_id, _ in self._cache.residents()] if marks is None else self._index.find(marks)
        )

    def forget(self, user_id: str) -> None:
        self._cache.drop(user_id)
        self._saver.forget(user_id)
        self.drift.forget(user_id)
        self._note_gone(user_id)

    def drop_stale(self, user_ids: list[str]) -> None:
        """Those who have been rebuilt since their deletion stay."""
        latest = self._store.exchange((), dict.fromkeys(user_ids, Known(0, 0))).advances
        for user_id in user_ids:
            state = self._cache.peek(user_id)
            version = latest[user_id].after if user_id in latest else _NO_EVENTS
            if state and state.history_version == version != _NO_EVENTS:
                self._unsaved[user_id] = None
            else:
                self.forget(user_id)

    def known(self, jobs: list[RecommendJob]) -> dict[str, Known]:
        """What this model has of each user, for the store to send the rest."""
        known = {}
        for job in jobs:
            if job.user_id is not None and (job.prepared or job.state is not RequestState.LOADED):
                held = job.prepared or self._cache.peek(job.user_id)
                version = held.history_version if held else None
                seq = version.seq if isinstance(version, HistoryVersion) else 0
                known[job.user_id] = Known(seq, MOST_ACTIONS_BEHIND if held else MAX_STEP_EVENTS)
        return known

    def plan(
        self, jobs: list[RecommendJob], advances: dict[str, Advance]
    ) -> tuple[dict[RecommendJob, Update], list[RecommendJob]]:
        """How to bring each user's codes up to date, and the jobs for which the cache cannot."""
        updates, missed = {}, []
        for job in jobs:
            if job.error:
                continue
            cached = job.state is RequestState.STORED
            if update := self._update(job, advances) if cached else self._resumed(job, advances):
                updates[job] = update
            else:
                missed.append(job)
        return updates, missed

    def _update(self, job: RecommendJob, advances: dict[str, Advance]) -> Update | None:
        model, user_id = self.model, job.user_id
        if user_id is None:
            job.length = len(job.session)
            return Update(None, None, model.tokens(job.session), None, job.time)
        advance = advances[user_id]
        job.length = advance.after.seq
        if not job.length:
            self.forget(user_id)
            return Update(None, None, (), None, job.time)
        state = self._cache.peek(user_id)
        if state is None and job.length > MAX_STEP_EVENTS:
            return None
        start = (
            state.history_version
            if state and isinstance(state.history_version, HistoryVersion)
            else HistoryVersion()
        )
        if (tokens := self.loader.tokens_since(start, advance)) is None:
            return None
        if start.seq // _SAVE_EVERY != job.length // _SAVE_EVERY and self._saver.wants(advance.after):
            self._unsaved[user_id] = None
        return Update(user_id, start if state else None, tokens, advance.after, job.time)

    def _resumed(self, job: RecommendJob, advances: dict[str, Advance]) -> Update | None:
        """Checks what a lane prepared against the store, which another process may have changed since."""
        if (prepared := job.prepared) is None or job.user_id is None:
            return prepared
        assert isinstance(prepared.history_version, HistoryVersion)
        tokens = self.loader.tokens_since(prepared.history_version, advance := advances[job.user_id])
        if job.state is RequestState.LOADED:
            return None if tokens is None else replace(prepared, tokens=tokens, history_version=advance.after)
        # A rebuild began after its request, so it can answer it. But it may hold events deleted since.
        kept = tokens is not None and prepared.history_version != _NO_EVENTS
        return prepared if kept else replace(prepared, user_id=None)

    def answer(self, updates: dict[RecommendJob, Update]) -> list[RecommendJob]:
        """If the batch fails, its jobs are tried singly, so that one cannot fail the others.

        Returns the jobs whose users turned out to need a rebuild.
        """
        try:
            with self._saving_together():
                return self._answer(updates) if updates else []
        except Exception as error:
            if len(updates) > 1:
                left = [pair for pair in updates.items() if pair[0].state is not RequestState.DONE]
                return [missed for job, update in left for missed in self.answer({job: update})]
            log.exception("a request failed in the engine")
            next(iter(updates)).error = error
            return []

    def _answer(self, updates: dict[RecommendJob, Update]) -> list[RecommendJob]:
        engine, metrics, began = self.model.engine, self._metrics, perf_counter()
        for job, update in updates.items():
            if update.user_id is not None and (job.state is not RequestState.STORED or update.start is None):
                self._index.add(update.user_id)
        vectors, results = engine.advance(list(updates.values()))
        encoded = perf_counter()
        missed, searched, users, filters = [], [], [], []
        hits = 0
        for (job, update), result in zip(updates.items(), results, strict=True):
            if result is None:
                missed.append(job)
                continue
            if job.state is RequestState.LOADED:
                metrics.loads.inc()
            elif job.state is RequestState.STORED and update.user_id is not None:
                if update.start is None:
                    metrics.misses.inc()
                else:
                    hits += 1
            if job.partial:
                metrics.partial.inc()
            if result.row is None:
                job.popular = True
                asked = job.wanted, result.past.unknown
                self._fill(job, self.model.replies.popular(self._filter(job, result), asked), result)
                metrics.sources["popular"].inc()
            else:
                searched.append(job)
                users.append(result)
                filters.append(self._filter(job, result))
        if searched:
            wanted = [(job.wanted, user.past.unknown) for job, user in zip(searched, users, strict=True)]
            rankings = self.model.replies.best(vectors, filters, wanted)
            for job, ranking, user in zip(searched, rankings, users, strict=True):
                self._fill(job, ranking, user)
            metrics.stages["model"].observe(encoded - began)
            metrics.stages["search"].observe(perf_counter() - encoded)
            metrics.batch_size.observe(len(searched))
            metrics.sources["model"].inc(len(searched))
            self.drift.observe((None if job.partial else job.user_id for job in searched), vectors)
        metrics.hits.inc(hits)
        return missed

    def _filter(self, job: RecommendJob, user: UserState) -> Filter:
        include_seen = self.model.bundle.rules.include_seen if job.include_seen is None else job.include_seen
        return self.model.replies.filter(job.wanted, user, include_seen)

    def _fill(self, job: RecommendJob, ranking: Ranking, user: UserState) -> None:
        job.items = self.model.replies.packed(ranking, user.past.unknown)
        job.model_version, job.prepared = self.model.version, None
        if job.ranks:
            job.unscored = self.model.replies.unscored(job.wanted, job.item_ids)
        if job.wanted.include_tags:
            job.tags = self.model.replies.tags((*job.item_ids, *job.unscored))
        if job.sampled and job.user_id is not None:
            self._quality.record(
                job.user_id, job.length, self.model, ranking, user.past.unknown, job.ranks, job.popular
            )
        job.move(RequestState.DONE)

    def is_warm(self, user_id: str, used: bool) -> bool:
        """Whether a request would be answered within its batch, as it is for a very short history."""
        state = self._cache.peek(user_id) if used else self._cache.get(user_id)
        return bool(self.loader.catch_up(user_id, state or UserState()))

    def adopt(self, user_id: str, snapshot: Snapshot, used: bool) -> None:
        """Keeps and saves codes, unless they have been overtaken. If not `used`, they evict nobody."""
        if self.is_warm(user_id, used) or not self.loader.catch_up(user_id, snapshot.state()):
            return
        used = used or self._cache.get(user_id) is not None
        self.forget(user_id)
        if snapshot.history_version == _NO_EVENTS:
            return
        if self._saver.wants(snapshot.history_version):
            self._saver.offer(user_id, self.model.engine, snapshot)
        if used or self._cache.has_room(snapshot.state()):
            self._index.add(user_id)
            self.model.engine.install(user_id, snapshot)
            if not used:
                self._cache.evict_next(user_id)

    def save_unsaved(self, most: int) -> None:
        with self._saving_together():
            for _ in range(min(most, len(self._unsaved))):
                user_id, _ = self._unsaved.popitem(last=False)
                if state := self._cache.peek(user_id):
                    self._save(user_id, state)

    def save_residents(self, seconds: float) -> None:
        """For a shutdown. The most recently used go first."""
        deadline = perf_counter() + seconds
        for count, (user_id, state) in enumerate(list(self._cache.residents())[::-1], 1):
            if perf_counter() >= deadline:
                break
            self._save(user_id, state)
            if count % 128 == 0:
                self._saver.flush()
        self._saver.flush()

    def _evicting(self, user_id: str, state: UserState) -> None:
        self._metrics.evictions.inc()
        if user_id in self._unsaved or not self._saver.skips(user_id, state.history_version):
            self._save(user_id, state)
        self._note_gone(user_id)

    def _save(self, user_id: str, state: UserState) -> None:
        if not self._saver.wants(state.history_version):
            return
        if self._reading is None:
            self._saver.offer(user_id, self.model.engine, self.model.engine.snapshot(state))
        else:
            self._reading.append((user_id, self.model.engine.snapshot_later(state)))

    @contextmanager
    def _saving_together(self) -> Iterator[None]:
        """Codes leave a GPU in one copy, and are offered at the end. Nobody may be deleted within it."""
        self._reading = []
        try:
            yield
        finally:
            reading, self._reading = self._reading, None
            for user_id, snapshot in reading:
                self._saver.offer(user_id, self.model.engine, snapshot())
