"""The engine: brings users' codes up to date in batches, and returns their vectors."""

import copy
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckv_kernels.ops import fastest_backend
from ckv_models.bundle import Bundle, id_order
from ckv_models.cache_layout import SPARE_EVENTS, TIME, CacheLayout
from ckv_models.click_outcomes import Outcome
from ckv_models.errors import InputError
from ckv_models.transfers import upload
from ckv_server.engine.batch import Forward, ForwardBatch, Gatherer
from ckv_server.engine.cache import UserCache
from ckv_server.engine.encoder import HistoryEncoder
from ckv_server.engine.filters import Filter, best_of, merged
from ckv_server.engine.footprint import default_page_size, pool_bytes
from ckv_server.engine.forward import choose_forward
from ckv_server.engine.limits import MAX_STEP_EVENTS
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.pasts import Arrival, Past, Pasts, Token, known_only
from ckv_server.engine.searches import choose_search
from ckv_server.engine.self_check import SelfCheck
from ckv_server.engine.state import Snapshot, UserState

_ONE_USERS_BOOKKEEPING = 1300
_MOST_UNKNOWN_BYTES = 1 << 20  # A user with more, such as a bot that makes ids up, is never resident.


@dataclass(slots=True)
class Update:
    """Asks for a user's vector after adding `tokens`, in arrival order, to a starting state."""

    user_id: str | None  # None keeps nothing afterwards.
    start: (
        Hashable | Snapshot
    )  # The history version of the resident state, or a snapshot, or None for no history.
    tokens: Sequence[Arrival]
    history_version: Hashable  # Names the history after `tokens`.
    request_time: int


@dataclass(slots=True)
class _Group:
    """The users of one forward pass."""

    updates: list[Update] = field(default_factory=list)
    states: list[UserState] = field(default_factory=list)
    changed: list[tuple[str | None, UserState]] = field(default_factory=list)  # Those that are checked out.
    users: list[int] = field(default_factory=list)  # These two are for `Gatherer`.
    events: list[Any] = field(default_factory=list)


def _visit_order(bundle: Bundle) -> list[int]:
    types, places = (
        bundle.config.type_count,
        id_order(bundle.item_ids[: bundle.config.items]).astype(np.int64),
    )
    return list(np.concatenate([places * types + kind for kind in range(types)]).tolist())


class Engine:
    """One thread may use `advance`, `search` and `cache`, while another uses `encoder`.

    A click model's "vector" is a window of codes, which only `search` can read.
    """

    def __init__(self, bundle: Bundle, options: EngineOptions, successor_of: "Engine | None" = None) -> None:
        """A successor has the same encoder and options. It works in spare pages until `take_cache`."""
        self.bundle, self.config, self.layout = bundle, bundle.config, CacheLayout(bundle.config)
        model = bundle.model
        if options.device.type != "cpu" or options.dtype != torch.float32:
            model = copy.deepcopy(model).to(options.device, options.dtype)
        self.model = model.eval().requires_grad_(False)
        backend = options.backend or fastest_backend(options.device, options.dtype)
        self._order = _visit_order(bundle) if self.config.visits else None
        self._pasts = Pasts(self.config, bundle.item_ids)

        page_size = options.page_size or default_page_size(self.config)
        page_bytes = page_size * self.layout.event_bytes
        pools = pool_bytes(model)
        self.most_pages = most_pages = (self.layout.kept_events + MAX_STEP_EVENTS) // page_size + 2
        host = (
            _ONE_USERS_BOOKKEEPING + 4 * self.layout.history + 8 * min(self.layout.history, SPARE_EVENTS + 1)
        )
        if options.cache_bytes < (least := pools + most_pages * page_bytes + host):
            raise InputError(
                f"--cache-bytes must be at least {least} to hold this model's pools and one user"
            )
        pages = min((options.cache_bytes - pools) // page_bytes, 2**31 - 2 - most_pages)
        self.kv_cache: PagedKVCache = (
            successor_of.kv_cache.spare()
            if successor_of
            else PagedKVCache(self.layout, pages, page_size, options.device, most_pages)
        )
        self.cache: UserCache = UserCache(self.kv_cache, pools + pages * page_bytes, pools)
        self._other_columns = self.layout.columns.keys() - {TIME}  # The forward pass stores the times itself.
        self._gather = Gatherer(self.config, page_size, self._order)
        self.search = choose_search(bundle, model, backend, options)
        earlier = successor_of._plain_forward if successor_of else None
        forward = choose_forward(model, self.kv_cache, options, backend, most_pages, earlier)
        self._plain_forward: Forward = forward
        self.encoder = HistoryEncoder(model, backend, self._order, forward, self._pasts)
        self.forward = self.search.reading(forward, self.kv_cache)

    def take_cache(self, predecessor: "Engine") -> None:
        self.kv_cache, self.cache = predecessor.kv_cache, predecessor.cache

    def warm_up(self) -> None:
        """Compiles every kernel now, so that no request waits, and checks them against the reference."""
        check = SelfCheck(self.model, self.layout.kept_events)
        *earlier, second_last, last = check.history
        # An empty id is no user's. The three steps run the encoder, a step of two events, and a step of one.
        self.install("", self.encoder(0, earlier[:-1], ()))
        self.advance([Update("", 0, [earlier[-1], second_last], 0, check.now)])
        vectors, [user] = self.advance([Update("", 0, [last], 0, check.now)])
        state = self.cache.check_out("")
        assert state is not None and user
        records = self.snapshot(state).records
        self.cache.release(state)
        self.search.verify(check, records, vectors[0])
        [found] = self.search.search(vectors, [Filter(1, trail=user.trail)])
        merged(self.search.popular(Filter(1)), best_of(*found, Filter(1)), 1)

    def scores_are_finite(self) -> bool:
        """Tries a history of one event."""
        vectors, [user] = self.advance([Update(None, None, [(0, 0)], None, 0)])
        assert user
        return self.search.is_finite(vectors, Filter(1, trail=user.trail))

    def install(self, user_id: str, snapshot: Snapshot) -> None:
        """Makes a user resident without running the model."""
        state = snapshot.state()
        self.cache.grow(state, state.held)
        self.kv_cache.write(state.pages, snapshot.records)
        self._hand_back(user_id, state)

    def advance(self, updates: Sequence[Update]) -> tuple[Tensor, list[UserState | None]]:
        """Each user may appear once. None in the results asks for a snapshot: the resident state was
        missing, or had another history version, or an event came too late for it, or there were too many."""
        results: list[UserState | None] = []
        vectors: list[Tensor] = []
        group, lend, rows, has_trails = _Group(), self.cache.lend, 0, bool(self.layout.history)
        try:
            for update in updates:
                state, tokens = None if update.user_id is None else lend(update.user_id, None), update.tokens
                if not (  # Most steps add one event, after the others, to a user who has room for it.
                    state is not None
                    and state.room
                    and state.history_version == update.start
                    and len(tokens) == 1
                    and len(token := tokens[0]) == 2
                    and token[0] > state.newest_time
                    and (not has_trails or self._extend_trail(state, token))
                ):
                    results.append(state := self._prepare(update, state, group, vectors))
                    if state and state.row is not None:
                        state.row, rows = rows, rows + 1
                    continue
                state.room, state.newest_time, state.row = state.room - 1, token[0], rows
                group.users += state.address, len(state.pages), 1, update.request_time
                group.events += token
                group.updates.append(update)
                group.states.append(state)
                results.append(state)
                rows += 1
            vectors += self._run(group)
        except BaseException:
            for update, state in zip(group.updates, group.states, strict=True):
                if update.user_id is not None:
                    self.cache.drop(update.user_id)
                self.cache.release(state)
            raise
        if not vectors:
            return self.model.item_vectors[:0], results
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors), results

    def _extend_trail(self, state: UserState, token: Any) -> bool:
        if (past := self._pasts.appended(state.past, token)) is None:
            return False
        grown, state.past = len(past.trail) > len(state.past.trail), past
        if grown:
            self.cache.charge(state)
        return True

    def _prepare(
        self, update: Update, resident: UserState | None, group: _Group, vectors: list[Tensor]
    ) -> UserState | None:
        """Gives a user room for any update, and adds them to the group. Their `row` is None, or else 0."""
        tokens = known_only(update.tokens)
        if (state := self._starting_state(update, resident, tokens)) is None:
            return None
        if not (events := state.held + len(tokens)):
            state.history_version, state.row = update.history_version, None
            self._hand_back(update.user_id, state)
            return state
        if not self.cache.grow(state, events):  # The cache is smaller than the batch.
            try:
                vectors += self._run(group)
            except BaseException:
                self.cache.release(state)
                raise
            self.cache.grow(state, events)
        group.updates.append(update)
        group.states.append(state)
        group.changed.append((update.user_id, state))
        if isinstance(update.start, Snapshot):
            self.kv_cache.write(state.pages, update.start.records)
        state.make_room(len(tokens))
        group.users += state.address, len(state.pages), len(tokens), update.request_time
        for token in tokens:
            group.events += token
            state.newest_time = max(state.newest_time, token[0])
        state.row = 0
        return state

    def seen(self, tokens: Sequence[Token]) -> Sequence[Token]:
        """With items in place of numbers. An item that was passed over does not count as seen."""
        items = self.config.items
        if not self.config.non_clicks:
            return [(time, number % items) for time, number in tokens] if self.config.types else tokens
        return [(time, number % items) for time, number in tokens if number // items != Outcome.PASSED_OVER]

    def snapshot(self, state: UserState) -> Snapshot:
        """A copy of a resident state."""
        return self.snapshot_later(state)()

    def snapshot_later(self, state: UserState) -> Callable[[], Snapshot]:
        """It is taken now, but a GPU is waited for only when the result is called."""
        version, seen, past = state.history_version, array("i", state.seen.tobytes()), state.past
        recent = list(zip(state.recent_times.tolist(), state.recent.tolist(), strict=True))
        records = self.kv_cache.read_later(state.pages, state.held)
        return lambda: Snapshot(version, records(), recent, seen, past)

    def extended(self, snapshot: Snapshot, tokens: Sequence[Arrival]) -> Snapshot | None:
        """After those events, with no more rows than it must keep. None if the cache has no room for it."""
        if tokens:
            self.advance([Update("", snapshot, tokens, None, 0)])
            if (state := self.cache.check_out("")) is None:
                return None
            snapshot = self.snapshot(state)
            self.cache.release(state)
        return replace(snapshot, records=snapshot.records.map(lambda rows: rows[-self.layout.kept_events :]))

    def can_add(self, state: UserState, events: Sequence[Arrival]) -> bool:
        return bool(self._past_after(state, events, known_only(events)))

    def _past_after(self, state: UserState, events: Sequence[Arrival], known: list[Token]) -> Past | None:
        """None if one step cannot add the events."""
        if len(known) > MAX_STEP_EVENTS or not state.can_place(known, self._order):
            return None
        return (
            self._pasts.after(state.past, events)
            if self.layout.history or len(known) < len(events)
            else state.past
        )

    def _starting_state(
        self, update: Update, state: UserState | None, tokens: list[Token]
    ) -> UserState | None:
        """Given the one that the cache lent. Its past is brought up to date, and its codes are not yet."""
        if state is not None:
            self.cache.uncharge(state)
        if state is None or state.history_version != update.start:
            if state is not None:
                self.cache.release(state)
            if isinstance(update.start, Snapshot):
                state = update.start.state()
            elif update.start is None:
                state = UserState()
            else:
                return None
        if past := self._past_after(state, update.tokens, tokens):
            state.past = past
            return state
        self.cache.release(state)
        return None

    def _run(self, group: _Group) -> list[Tensor]:
        """Runs one step, then hands the group's states back to the cache, and empties it."""
        vectors = [self._step(self._gather(group.states, group.users, group.events))] if group.states else []
        restore = self.cache.restore
        for update, state in zip(group.updates, group.states, strict=True):
            state.history_version = update.history_version
            if update.user_id is not None:
                restore(update.user_id, state)
        for user_id, state in group.changed:
            self._settle(user_id, state)
        self.cache.trim()
        for each in (group.updates, group.states, group.changed, group.users, group.events):
            each.clear()
        self.kv_cache.start_reads()  # Of users evicted just now, so that they arrive before the search does.
        return vectors

    def _hand_back(self, user_id: str | None, state: UserState) -> None:
        if user_id is not None:
            self.cache.drop(user_id)
            self.cache.restore(user_id, state)
        self._settle(user_id, state)
        self.cache.trim()

    def _settle(self, user_id: str | None, state: UserState) -> None:
        """For a state that is back in the cache, if it has a user: counts its bytes, and its room."""
        kept, page_size = self.layout.kept_events, self.kv_cache.page_size
        self.cache.shrink(state, kept)
        if user_id is None:
            self.cache.release(state)
        elif state.past.unknown_bytes > _MOST_UNKNOWN_BYTES:
            self.cache.drop(user_id)
        else:
            self.cache.charge(state)
            room = min(len(state.pages) * page_size, kept + page_size - 1) - state.held
            state.room = min(room, state.seen_to_spare)

    def _step(self, batch: ForwardBatch) -> Tensor:
        self.kv_cache.start_reads()
        if self._other_columns:
            arrays = batch.slots, batch.items, batch.times
            slots, items, times = (upload(torch.from_numpy(array), self.kv_cache.device) for array in arrays)
            for name, values in self.layout.column_values(self.model, items, times).items():
                self.kv_cache.records.columns[name][slots] = values
        return self.forward(batch)
