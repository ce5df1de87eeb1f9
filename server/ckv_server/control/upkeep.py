"""What the server does in the background: saving codes, following the store, and expiring events."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ckv_models.devices import use_threads
from ckv_server.control.retention import DAY_US, Retention
from ckv_server.control.swaps import Swapper
from ckv_server.metrics import Metrics
from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.batcher import Batcher
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.saved_codes import CodeSaver
from ckv_server.settings import ServerSettings
from ckv_store.base import Store
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

_SAVE_SECONDS = 0.5
_RESIDENTS_PER_SAVE = 16  # Copying their codes holds up a batch, so it is rationed.
_FOLLOW_SECONDS = 0.5  # Only changes made by other processes wait for this.
_SCORES_SECONDS = 2
_EXPIRY_SECONDS = 3600
_EXPIRY_NOTE = "expiry"
_ENCODER_NOTE = "encoder"
_MOST_RECENT_USERS = 100_000


class Upkeep:
    """A thread for each chore."""

    def __init__(
        self,
        scheduler: Scheduler,
        batcher: Batcher,
        saver: CodeSaver,
        swapper: Swapper,
        store: Store,
        settings: ServerSettings,
        metrics: Metrics,
    ) -> None:
        self._scheduler, self._batcher, self._saver = scheduler, batcher, saver
        self._store, self._settings, self._metrics = store, settings, metrics
        self._closing, self._scoreboard = threading.Event(), swapper.scoreboard
        self._retention, self._encoder_version = Retention(scheduler, batcher.control, saver, store), ""
        chores = {
            self._save: _SAVE_SECONDS,
            self._follow: _FOLLOW_SECONDS,
            self._follow_deletions: _FOLLOW_SECONDS,
            store.finish_merges: _FOLLOW_SECONDS,
            swapper.follow: _FOLLOW_SECONDS,
            swapper.scoreboard.sync: _SCORES_SECONDS,
            self._list_recent_users: _FOLLOW_SECONDS,
            self._expire: _EXPIRY_SECONDS,
        }
        self._threads = [
            threading.Thread(target=self._repeat, args=chore, name="ckv-upkeep", daemon=True)
            for chore in chores.items()
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()
        with suppress(StoreError):
            self._scoreboard.sync()

    def _repeat(self, chore: Callable[[], None], seconds: float) -> None:
        use_threads(self._settings.threads)
        while not self._closing.is_set():
            try:
                chore()
            except StoreError as error:
                self._metrics.store_failed(error)
            except Exception:
                log.exception("upkeep failed")
            self._closing.wait(seconds)

    def _save(self) -> None:
        def save() -> None:
            for runner in self._scheduler.lineup.holders:
                runner.save_unsaved(_RESIDENTS_PER_SAVE)

        self._batcher.control(save)
        self._saver.flush()

    def _follow(self) -> None:
        for model in self._scheduler.models:
            model.catalogue.refresh()

    def _follow_deletions(self) -> None:
        self._scheduler.follow_deletions(self._batcher.control)

    def _list_recent_users(self) -> None:
        """A new encoder's first server rebuilds those whose codes any server saved last."""
        if (version := self._scheduler.model.encoder_version) != self._encoder_version:
            if self._takes_turn(_ENCODER_NOTE, version):
                self._scheduler.backlog.add_behind(Reason.RECENT, self._store.saved_users(_MOST_RECENT_USERS))
            self._encoder_version = version

    def _expire(self) -> None:
        """Removing a user's oldest event may void their codes, so the cut-off moves only once a day."""
        now, days = time.time_ns() // 1000, self._settings.retention_days
        until = (now // DAY_US - days) * DAY_US if days else None
        if not self._takes_turn(_EXPIRY_NOTE, f"{now // 1_000_000 // _EXPIRY_SECONDS} {until}"):
            return
        for removed in self._retention.expire(until, now):
            self._metrics.expired.inc(removed)
            if self._closing.is_set():
                return

    def _takes_turn(self, note: str, turn: str) -> bool:
        """True for only the first of the store's servers to ask, since the work may read every user."""
        last = self._store.note(note)
        mine = f"{turn} {secrets.token_hex(4)}"
        return last.rpartition(" ")[0] != turn and self._store.replace_note(note, last, mine)
