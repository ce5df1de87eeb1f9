"""Keeps users' codes in the store, so that a restart or an eviction costs a read and not a rebuild.

They are saved after a rebuild, at eviction and at shutdown, and now and then for active users. They are used
only if they match the encoder and the user's exact events, and one step can bring them up to date.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from time import thread_time

from ckv_server.engine.core import MAX_STEP_EVENTS, Engine
from ckv_server.engine.state import Snapshot
from ckv_server.metrics import Metrics
from ckv_server.serving import snapshots
from ckv_server.serving.save_bandit import SaveBandit
from ckv_store.base import Store
from ckv_store.events import HistoryVersion, SavedCodes, StoreError

_PENDING_BYTES = 64 << 20
_USERS_PER_WRITE = 128


class CodeSaver:
    """Offers wait in memory until `flush` writes them, so no request waits for a write. Thread-safe."""

    def __init__(self, store: Store, capacity_bytes: int, metrics: Metrics, policy: str = "always") -> None:
        self.bandit = SaveBandit(store.mark) if policy == "bandit" else None
        self._store, self._capacity, self._metrics = store, capacity_bytes, metrics
        self._pending: OrderedDict[str, SavedCodes] = OrderedDict()
        self._pending_bytes = 0
        self._lock = threading.Lock()

    def wants(self, history_version: object) -> bool:
        """A short history is encoded within a batch, which is quicker than reading it."""
        return (
            self._capacity > 0
            and isinstance(history_version, HistoryVersion)
            and history_version.seq > MAX_STEP_EVENTS
        )

    def skips(self, user_id: str, history_version: object) -> bool:
        """Whether the policy lets an evicted user go unsaved."""
        if not (self.bandit and isinstance(history_version, HistoryVersion) and self.wants(history_version)):
            return False
        if skipped := not self.bandit.worth_saving(user_id, history_version.seq):
            self._metrics.saves["skipped"].inc()
        return skipped

    def note_rebuild(self, user_id: str, history_version: object, cpu_seconds: float) -> None:
        if self.bandit and isinstance(history_version, HistoryVersion):
            self.bandit.note_rebuild(user_id, history_version.seq, cpu_seconds)

    def offer(self, user_id: str, engine: Engine, snapshot: Snapshot) -> None:
        """Dropped if the disk is too far behind."""
        assert isinstance(snapshot.history_version, HistoryVersion)
        began = thread_time()
        codes = SavedCodes(
            user_id, snapshot.history_version.seq, snapshots.layout_name(engine), snapshots.pack(snapshot)
        )
        if self.bandit:
            self.bandit.note_saved(user_id, snapshot.history_version.seq)
            self.bandit.saving.add(thread_time() - began, 1)
        with self._lock:
            self._remove(user_id)
            if self._pending_bytes < _PENDING_BYTES:
                self._pending[user_id] = codes
                self._pending_bytes += len(codes.data)
                return
        self._metrics.saves["dropped"].inc()

    def load(self, user_ids: Sequence[str], engine: Engine) -> list[Snapshot | None]:
        """One read for them all. Their history versions are yet to be checked against the store's."""
        name = snapshots.layout_name(engine)
        found: dict[str, bytes | None] = {
            user_id: codes.data
            for user_id in user_ids
            if (codes := self._pending.get(user_id)) and codes.model == name
        }
        try:
            if unread := [user_id for user_id in user_ids if user_id not in found]:
                stored = zip(unread, self._store.load_codes(unread, name), strict=True)
                found |= {user_id: self._checked(data, user_id, name) for user_id, data in stored if data}
        except StoreError as error:  # A rebuild gives the same answer.
            self._metrics.store_failed(error)
        loaded = [snapshots.unpack(data, engine) if (data := found.get(u)) else None for u in user_ids]
        for user_id, snapshot in zip(user_ids, loaded, strict=True):
            if self.bandit and snapshot and isinstance(snapshot.history_version, HistoryVersion):
                self.bandit.note_saved(user_id, snapshot.history_version.seq)
        return loaded

    def _checked(self, data: bytes, user_id: str, name: str) -> bytes | None:
        if (body := self._store.code_tagger.check(data, user_id, name)) is None:
            self._metrics.saves["rejected"].inc()
        return body

    def pending_users(self) -> list[str]:
        with self._lock:
            return list(self._pending)

    def forget(self, user_id: str) -> None:
        """The store itself refuses a deleted user's codes that are already on their way."""
        with self._lock:
            self._remove(user_id)

    def flush(self) -> None:
        """Writes what was pending when it was called."""
        for _ in range(0, len(self._pending), _USERS_PER_WRITE):
            with self._lock:
                group = list(islice(self._pending.values(), _USERS_PER_WRITE))
            began = thread_time()
            attach = self._store.code_tagger.attach  # Here, so that no request waits for the hash.
            tagged = [each._replace(data=attach(each.data, each.user_id, each.model)) for each in group]
            try:
                self._store.save_codes(tagged, self._capacity)
                self._metrics.saves["saved"].inc(len(group))
            except StoreError as error:
                self._metrics.store_failed(error)
                self._metrics.saves["dropped"].inc(len(group))
            if self.bandit:
                self.bandit.saving.add(thread_time() - began, 0)
            with self._lock:
                for codes in group:
                    if self._pending.get(codes.user_id) is codes:
                        self._remove(codes.user_id)

    def _remove(self, user_id: str) -> None:
        if codes := self._pending.pop(user_id, None):
            self._pending_bytes -= len(codes.data)
