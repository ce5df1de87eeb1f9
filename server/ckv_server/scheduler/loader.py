"""Getting the codes of a user who is not resident: from saved codes, or from their events."""

from collections.abc import Sequence
from time import perf_counter, thread_time

from ckv_server.engine.core import MAX_STEP_EVENTS, Update
from ckv_server.engine.encoder import Pause, no_pause
from ckv_server.engine.pasts import Arrival, known_only
from ckv_server.engine.state import Snapshot, UserState
from ckv_server.metrics import Metrics
from ckv_server.scheduler.deadlines import Pace
from ckv_server.scheduler.jobs import RecommendJob, RequestState
from ckv_server.serving.model import ServedModel
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import Store
from ckv_store.events import Advance, Event, HistoryVersion, Known

MOST_ACTIONS_BEHIND = 8 * MAX_STEP_EVENTS  # Many may be events that the model skips.


class CodeLoader:
    """It never touches the cache, so any thread may use it."""

    def __init__(
        self, model: ServedModel, store: Store, saver: CodeSaver, metrics: Metrics, pace: Pace
    ) -> None:
        self._model, self.pace = model, pace
        self._store, self._saver, self._metrics = store, saver, metrics

    def load(self, jobs: list[RecommendJob]) -> None:
        began, model = perf_counter(), self._model
        snapshots = self._saver.load([job.user_id or "" for job in jobs], model.engine)
        for job, snapshot in zip(jobs, snapshots, strict=True):
            job.prepared_by = model.encoder_version
            job.prepared = (
                Update(job.user_id, snapshot, (), snapshot.history_version, job.time) if snapshot else None
            )
            job.move(RequestState.LOADED)
            self._metrics.stages["load"].observe(perf_counter() - began)

    def rebuild(self, job: RecommendJob) -> None:
        snapshot, job.partial = self._encode(job.user_id, job.session, job.newest)
        kept_for = None if job.partial else job.user_id
        job.prepared = Update(kept_for, snapshot, (), snapshot.history_version, job.time)
        job.prepared_by = self._model.encoder_version
        if kept_for is not None and self._saver.wants(snapshot.history_version):
            self._saver.offer(kept_for, self._model.engine, snapshot)
        job.move(RequestState.REBUILT)

    def _encode(
        self, user_id: str | None, session: Sequence[Event] = (), newest: int = 0, pause: Pause = no_pause
    ) -> tuple[Snapshot, bool]:
        """Also returns whether `newest` left out any event that matters."""
        began, model, encoder, paused = perf_counter(), self._model, self._model.engine.encoder, 0.0
        cpu = thread_time()

        def timed_pause() -> None:
            nonlocal paused
            paused -= perf_counter()
            pause()
            paused += perf_counter()

        history = model.read_session(session) if user_id is None else model.read_user(user_id)
        if isinstance(history.history_version, HistoryVersion):
            self.pace.reading.record(perf_counter() - began, history.history_version.seq)
        read, whole = perf_counter(), encoder.work(len(known_only(history.tokens)))
        snapshot, partial = encoder(*history, timed_pause, newest), 0 < newest < whole
        ended = perf_counter() - paused
        self.pace.encoding.record(ended - read, newest if partial else whole)
        self._metrics.stages["partial" if partial else "rebuild"].observe(ended - began)
        self._metrics.rebuilds.inc(not partial)
        if user_id and not partial:
            self._saver.note_rebuild(user_id, history.history_version, thread_time() - cpu)
        return snapshot, partial

    def catch_up(self, user_id: str, state: UserState) -> tuple[Sequence[Arrival], HistoryVersion] | None:
        """The events since that state, and the version they lead to. None if one step cannot add them."""
        version = state.history_version or HistoryVersion()
        assert isinstance(version, HistoryVersion)
        result = self._store.exchange((), {user_id: Known(version.seq, MOST_ACTIONS_BEHIND)})
        if user_id in result.failures:
            raise result.failures[user_id]
        tokens = self.tokens_since(version, advance := result.advances[user_id])
        return (
            (tokens, advance.after)
            if tokens is not None and self._model.engine.can_add(state, tokens)
            else None
        )

    def load_or_rebuild(self, user_id: str, pause: Pause) -> Snapshot:
        [saved] = self._saver.load([user_id], self._model.engine)
        if saved and self.catch_up(user_id, saved.state()):
            return saved
        return self._encode(user_id, pause=pause)[0]

    def tokens_since(self, start: HistoryVersion, advance: Advance) -> Sequence[Arrival] | None:
        """None unless appends lead from exactly that history to the store's."""
        if start == advance.before:
            return self._model.tokens(advance.actions)
        # A bulk load chains no digest, but a history with every sequence number is whole.
        whole = not start.seq and len(advance.earlier) == advance.before.seq
        if not whole and start.after(advance.earlier) != advance.before:
            return None
        return self._model.tokens(advance.earlier + advance.actions)
