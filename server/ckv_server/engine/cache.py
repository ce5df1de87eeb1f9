"""Which users are resident, within a budget of bytes.

The budget covers the pools, the pages in use and each user's bookkeeping on the host. On a CPU a page takes
memory only once it is used, but on a GPU all are allocated at the start.
"""

from collections import OrderedDict
from collections.abc import Callable, ItemsView

from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.state import UserState


class UserCache:
    """Evicts the least recently used. A state that is lent or checked out is not in the cache, so it is safe.

    Every state that has pages must be restored or released, or its pages leak.
    """

    def __init__(self, kv_cache: PagedKVCache, budget_bytes: int, pool_bytes: int) -> None:
        self.budget_bytes, self.pool_bytes = budget_bytes, pool_bytes
        self.evictions = 0
        self.on_evict: Callable[[str, UserState], None] | None = None  # Called while the pages are valid.
        self._kv_cache, self._allocator = kv_cache, kv_cache.allocator
        self._states: OrderedDict[str, UserState] = OrderedDict()
        self._host_bytes = 0
        # A state that is lent stays counted, so a step that changes nobody's bytes needs only these two.
        self.lend, self.restore = self._states.pop, self._states.__setitem__

    def __len__(self) -> int:
        return len(self._states)

    @property
    def nbytes(self) -> int:
        return self.pool_bytes + self._allocator.used * self._kv_cache.page_bytes + self._host_bytes

    def residents(self) -> ItemsView[str, UserState]:
        """From the least recently used."""
        return self._states.items()

    def peek(self, user_id: str) -> UserState | None:
        """Marks the user as just used. The state is valid until the next call that may evict."""
        if (state := self._states.get(user_id)) is not None:
            self._states.move_to_end(user_id)
        return state

    def get(self, user_id: str) -> UserState | None:
        """As `peek`, but it does not count as a use."""
        return self._states.get(user_id)

    def has_room(self, state: UserState) -> bool:
        """Whether a state that has no pages yet would fit without an eviction."""
        pages = -(-state.held // self._kv_cache.page_size)
        return self.nbytes + pages * (self._kv_cache.page_bytes + 4) + state.host_bytes <= self.budget_bytes

    def evict_next(self, user_id: str) -> None:
        self._states.move_to_end(user_id, last=False)

    def check_out(self, user_id: str) -> UserState | None:
        if (state := self._states.pop(user_id, None)) is not None:
            self.uncharge(state)
        return state

    def uncharge(self, state: UserState) -> None:
        """Makes a state that was lent one that is checked out."""
        self._host_bytes -= state.charged
        state.charged = 0

    def charge(self, state: UserState) -> None:
        """Counts a state's bytes as they are now. Call `trim` once it is restored."""
        counted, state.charged = state.charged, state.host_bytes
        self._host_bytes += state.charged - counted

    def trim(self) -> None:
        while self.nbytes > self.budget_bytes and self._states:
            self._evict()

    def grow(self, state: UserState, events: int) -> bool:
        """Gives a checked-out state pages for `events`. False if other checked-out states hold too many."""
        needed = -(-events // self._kv_cache.page_size) - len(state.pages)
        if needed <= 0:
            return True
        while self.nbytes + needed * self._kv_cache.page_bytes > self.budget_bytes:
            if not self._states:
                return False
            self._evict()
        state.pages.extend(self._allocator.take(needed))
        return True

    def shrink(self, state: UserState, events: int) -> None:
        """Frees the oldest pages that the newest `events` do not need."""
        if (surplus := (state.held - events) // self._kv_cache.page_size) > 0:
            self._allocator.give_back(state.pages[:surplus])
            del state.pages[:surplus]
            state.held -= surplus * self._kv_cache.page_size

    def release(self, state: UserState) -> None:
        self.uncharge(state)
        self._allocator.give_back(state.pages)
        del state.pages[:]

    def drop(self, user_id: str) -> None:
        if (state := self.check_out(user_id)) is not None:
            self.release(state)

    def _evict(self) -> None:
        user_id, state = next(iter(self._states.items()))
        if self.on_evict:
            self.on_evict(user_id, state)
        self.drop(user_id)
        self.evictions += 1
