"""Does a batch of jobs: stores their events in one call, and takes each through its `RequestState`s."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter

from ckv_server.errors import WrongState
from ckv_server.metrics import Metrics
from ckv_server.scheduler.backlog import Backlog, Reason
from ckv_server.scheduler.deadlines import Pace
from ckv_server.scheduler.jobs import ControlJob, DeleteJob, Job, MergeJob, RecommendJob, RequestState
from ckv_server.scheduler.lineup import Lineup
from ckv_server.scheduler.runner import ModelRunner
from ckv_server.serving.live_quality import LiveQuality
from ckv_server.serving.model import ServedModel
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import Store
from ckv_store.events import (
    MOST_MERGED_EVENTS,
    Advance,
    Event,
    Exchanged,
    HistoryVersion,
    Known,
    Status,
    StoreError,
    TooManyEvents,
)

_USERS_PER_CHECK = 256
_MOST_OWED = 100_000  # Users who got a partial reply, and are not yet warm.
_PREPARED = (RequestState.LOADED, RequestState.REBUILT)


class Scheduler:
    """One thread owns it. Others may read `lineup`, and call `run_background`, `warm_later`, `follow_*`."""

    def __init__(self, model: ServedModel, store: Store, saver: CodeSaver, metrics: Metrics) -> None:
        self._store, self._saver, self._metrics = store, saver, metrics
        self._deletions, _ = store.deletions(None)
        self._warming: Sequence[ModelRunner] = ()
        self.backlog, self.quality = Backlog(), LiveQuality(store.mark, metrics)
        self.lineup = Lineup(
            ModelRunner(model, store, saver, metrics, Pace(model.engine.encoder), self.quality)
        )
        self.serve(self.lineup, {})

    @property
    def runner(self) -> ModelRunner:
        """The main one."""
        return self.lineup.main

    @property
    def model(self) -> ServedModel:
        return self.lineup.main.model

    @property
    def models(self) -> list[ServedModel]:
        return [runner.model for runner in self.lineup.runners]

    @property
    def item_sizes(self) -> tuple[int, int, int]:
        """As `ServedModel`'s, whichever model replies."""
        lineup = self.lineup
        if not lineup.canary:
            return lineup.main.model.item_sizes
        items, id_bytes, tag_bytes = map(max, lineup.main.model.item_sizes, lineup.canary.model.item_sizes)
        return items, id_bytes, tag_bytes

    def runner_for(self, model: ServedModel) -> ModelRunner:
        paces = {runner.model.encoder_version: runner.loader.pace for runner in self.lineup.runners}
        pace = paces.get(model.encoder_version) or Pace(model.engine.encoder)
        return ModelRunner(model, self._store, self._saver, self._metrics, pace, self.quality)

    def process(self, jobs: Sequence[Job]) -> list[Job]:
        """Fills in each job's result or error. No two may name one user.

        Returns the jobs that now have a `lane`: pass each to `run_background`, and then here again.
        """
        began, asking = perf_counter(), []
        for job in jobs:
            if isinstance(job, RecommendJob):
                if not job.error:
                    asking.append(job)
                if job.session and job.state is RequestState.NEW:
                    self._count_session(job.session)
            elif isinstance(job, DeleteJob):
                self._forget(job.user_id)  # On both sides of the deletion, since it may fail part way.
                job.move(RequestState.DELETING if job.state is RequestState.NEW else RequestState.DONE)
            elif isinstance(job, MergeJob):
                self._forget(job.user_id)
                self.quality.supersede(job.to_user_id)
                job.move(RequestState.MERGING if job.state is RequestState.NEW else RequestState.DONE)
            elif isinstance(job, ControlJob):
                try:
                    job.result = job.action()
                except Exception as error:
                    job.error = error
        groups = self.lineup.split(asking)  # After the control jobs, one of which may be a swap.
        known: dict[str, Known] = {}
        for runner, own in groups:
            for job in own:
                if job.state in _PREPARED and job.prepared_by != runner.model.encoder_version:
                    job.prepared, job.partial = None, False
                    job.move(RequestState.STORED)
            known |= runner.known(own)
        advances = self._exchange(jobs, asking, known)
        if asking:
            self.follow_new_items()
        self._follow_quality(asking, advances)
        plans = [(runner, *runner.plan(own, advances)) for runner, own in groups]
        if advances:
            self._metrics.stages["store"].observe(perf_counter() - began)
        for runner, updates, missed in plans:
            for job in missed + runner.answer(updates):
                self._route(job)
        return [job for job in jobs if job.lane and not job.error]

    def _follow_quality(self, asking: list[RecommendJob], advances: dict[str, Advance]) -> None:
        if waiting := self.quality.judge(advances):
            counts_ranks = self.model.engine.config.click
            for user_id in {job.user_id for job in asking if counts_ranks or not job.ranks} & {*waiting}:
                self.quality.supersede(user_id or "")
        for position in self.quality.sample(len(asking)):
            if asking[position].state is RequestState.STORED:  # One back from a lane has had its chance.
                asking[position].sampled = True

    def run_background(self, *jobs: Job) -> None:
        """Does the slow part of jobs of one `lane`. The users' histories already hold their events."""
        asking = [job for job in jobs if isinstance(job, RecommendJob)]
        if jobs[0].state is RequestState.LOADING:
            for runner, own in self.lineup.split(asking):
                runner.loader.load(own)
            return
        for job in jobs:
            if isinstance(job, DeleteJob):
                self._delete(job)
            elif isinstance(job, MergeJob):
                self._merge(job)
        for job in asking:
            self._rebuild(job)

    def _rebuild(self, job: RecommendJob) -> None:
        if job.user_id is not None and not job.newest and self.backlog.join(job.user_id):
            job.prepared_by = ""  # So that it tries the cache again.
            job.move(RequestState.REBUILT)
            return
        self.lineup.runner_of(job.user_id).loader.rebuild(job)
        if job.partial:
            self.warm_later(job)

    def warm_later(self, job: RecommendJob) -> None:
        if job.user_id is not None:
            self.backlog.add(Reason.PARTIAL, [job.user_id], _MOST_OWED)

    def follow_new_items(self) -> None:
        """A model that scores new items reads the catalogue for each batch, since any process may add one.

        Any thread may call it. If the store fails, the catalogue stays as it was.
        """
        try:
            for runner in self.lineup.runners:
                if runner.model.bundle.content:
                    runner.model.catalogue.refresh()
        except StoreError as error:
            self._metrics.store_failed(error)

    def follow_deletions(self, control: Callable[[Callable[[], object]], object]) -> None:
        """Drops what this process holds of events that any process has deleted since the last call.

        `control` runs an action on the thread that owns the cache, and waits for it.
        """
        number, listed = self._store.deletions(self._deletions)
        if listed != []:
            marks, suspects = None if listed is None else set(listed), []
            held = self._saver.pending_users()
            for runner in self.lineup.runners:
                held += runner.drift.user_ids()
            traced = [user_id for user_id in held if marks is None or self._store.mark(user_id) in marks]
            traced += self.quality.find(marks)

            def begin() -> None:
                for user_id in traced:
                    self._saver.forget(user_id)
                    self.quality.forget(user_id)
                    for runner in self.lineup.runners:
                        runner.drift.forget(user_id)
                if self._saver.bandit:
                    self._saver.bandit.forget(marks)
                for runner in self._warming:
                    runner.note_deletions(marks)
                for runner in self.lineup.holders:
                    suspects.extend(runner.residents(marks))

            control(begin)
            for first in range(0, len(suspects), _USERS_PER_CHECK):
                control(partial(self._drop_stale, suspects[first : first + _USERS_PER_CHECK]))
        self._deletions = number

    def begin_swap(self, runners: Sequence[ModelRunner]) -> dict[ModelRunner, list[str]]:
        """Until `serve`, deletions reach these too. Returns each cache's residents, most recent first."""
        self._warming = runners
        return {runner: runner.residents()[::-1] for runner in self.lineup.holders}

    def serve(self, lineup: Lineup, predecessors: Mapping[ModelRunner, ModelRunner]) -> None:
        """From the next batch on. A runner takes up its predecessor's cache, with every resident as it is."""
        for runner in self.lineup.runners:
            runner.stop()
        for runner in lineup.runners:
            if runner in predecessors:
                runner.succeed(predecessors[runner])
            runner.start()
        self.lineup, self._warming = lineup, ()
        self.quality.serve(self.models)

    def save_residents(self, seconds: float) -> None:
        """For a shutdown."""
        for runner in (holders := self.lineup.holders):
            runner.save_residents(seconds / len(holders))

    def _drop_stale(self, user_ids: list[str]) -> None:
        for runner in self.lineup.holders:  # Not bound earlier, since a swap may come between.
            runner.drop_stale(user_ids)

    def _forget(self, user_id: str) -> None:
        for runner in self.lineup.runners:
            runner.forget(user_id)
        self.quality.forget(user_id)
        self.backlog.discard(user_id)
        for runner in self._warming:
            runner.note_deletions({self._store.mark(user_id)})

    def _delete(self, job: DeleteJob) -> None:
        if job.event_ids is None:
            job.erased = self._store.delete_user(job.user_id)
        else:
            job.deleted, job.erased = self._store.delete_events(job.user_id, job.event_ids)
        self._metrics.deletions[job.erased].inc()

    def _merge(self, job: MergeJob) -> None:
        try:
            job.merged = self._store.merge_users(job.user_id, job.to_user_id)
        except TooManyEvents:
            raise WrongState(
                f"from_user_id has over {MOST_MERGED_EVENTS} events, too many to merge"
            ) from None
        for status, count in job.merged._asdict().items():
            self._metrics.merged[status].inc(count)

    def _exchange(
        self, jobs: Sequence[Job], asking: list[RecommendJob], known: dict[str, Known]
    ) -> dict[str, Advance]:
        """The batch's one call to the store, so that its events share a sync to disk and a round trip."""
        writers = []
        for job in jobs:
            if job.state is RequestState.NEW:
                job.move(RequestState.STORED if isinstance(job, RecommendJob) else RequestState.DONE)
                if job.events:
                    writers.append(job)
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
        accepted = [action for advance in result.advances.values() for action in advance.actions]
        if len(accepted) == len(result.outcomes):
            metrics.events[Status.ACCEPTED].inc(len(accepted))
        else:
            for status, count in Counter(outcome.status for outcome in result.outcomes if outcome).items():
                metrics.events[status].inc(count)
        index, counts = self.model.index, self.model.reads_type
        if unknown := sum(action.item_id not in index for action in accepted):
            metrics.unknown_items.inc(unknown)
        if ignored := sum(not counts(action.event_type) for action in accepted):
            metrics.ignored_types.inc(ignored)

    def _count_session(self, session: Sequence[Event]) -> None:
        index, counts = self.model.index, self.model.reads_type
        known = [event.item_id in index for event in session if counts(event.event_type)]
        counters = self._metrics.session_events
        counters["counted"].inc(counted := sum(known))
        if counted < len(session):
            counters["ignored_type"].inc(len(session) - len(known))
            counters["unknown_item"].inc(len(known) - counted)

    def _route(self, job: RecommendJob) -> None:
        """For a job that neither the cache nor what was prepared could answer."""
        job.prepared, job.newest, job.partial = None, 0, False
        if job.state is RequestState.STORED and job.user_id is not None:
            self._metrics.misses.inc()
            if self._saver.wants(HistoryVersion(job.length)):
                job.move(RequestState.LOADING)
                return
        job.move(RequestState.REBUILDING)
