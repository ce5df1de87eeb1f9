"""Works through the backlog of cold users, in the time that requests leave."""

import logging
import threading
from functools import partial
from time import perf_counter, sleep

from ckv_models.devices import use_threads
from ckv_server.errors import Stopping
from ckv_server.metrics import Metrics
from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.batcher import Batcher
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.settings import ServerSettings
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.002
_PATIENCE_SECONDS = 0.02
_AFTER_FAILURE_SECONDS = 0.5


class Warmer:
    """One thread, which stands aside between the steps of a rebuild while any request is waiting.

    For a user who got a partial reply it does so only briefly: their requests cost more until they are warm.
    """

    def __init__(
        self, scheduler: Scheduler, batcher: Batcher, settings: ServerSettings, metrics: Metrics
    ) -> None:
        self._scheduler, self._batcher, self._settings, self._metrics = scheduler, batcher, settings, metrics
        self._backlog = scheduler.backlog
        self._paused = 0.0  # Seconds in all.
        self._thread = threading.Thread(target=self._run, name="ckv-warm", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._backlog.close()
        self._thread.join()

    def _run(self) -> None:
        use_threads(self._settings.threads)
        rested = 0.0  # When the next of the recent users may begin.
        while not self._backlog.closed:
            if (rest := rested - perf_counter()) > 0:
                reason = self._backlog.wait((Reason.PARTIAL, Reason.PREFETCH), rest)
            else:
                reason = self._backlog.wait(Reason, None)
            if reason:
                began = perf_counter() - self._paused
                self._take(reason)
                if reason is Reason.RECENT:
                    busy = perf_counter() - self._paused - began
                    rested = perf_counter() + busy * (100 / self._settings.rebuild_percent - 1)

    def _take(self, reason: Reason) -> None:
        try:
            self._stand_aside(reason)
            with self._backlog.taking(reason) as user_id:
                if user_id is not None:
                    self._warm(user_id, reason)
        except Stopping:
            pass
        except StoreError as error:
            self._metrics.store_failed(error)
            sleep(_AFTER_FAILURE_SECONDS)
        except Exception:
            log.exception("warming a user failed")

    def _warm(self, user_id: str, reason: Reason) -> None:
        scheduler, control, used = self._scheduler, self._batcher.control, reason is not Reason.RECENT
        if control(lambda: scheduler.lineup.runner_of(user_id).is_warm(user_id, used)):
            return
        runner = scheduler.lineup.runner_of(user_id)
        snapshot = runner.loader.load_or_rebuild(user_id, partial(self._stand_aside, reason))

        def adopt() -> None:
            current = scheduler.lineup.runner_of(user_id)
            if current.model.encoder_version == runner.model.encoder_version:
                current.adopt(user_id, snapshot, used)
                self._metrics.warmed[reason.value].inc()

        control(adopt)

    def _stand_aside(self, reason: Reason) -> None:
        backlog, began = self._backlog, perf_counter()
        while self._batcher.waiting and not (backlog.is_awaited or backlog.closed):
            owed = reason is Reason.PARTIAL or backlog.count(Reason.PARTIAL)
            if owed and perf_counter() - began > _PATIENCE_SECONDS:
                break
            sleep(_POLL_SECONDS)
        self._paused += perf_counter() - began
        if backlog.closed:
            raise Stopping
