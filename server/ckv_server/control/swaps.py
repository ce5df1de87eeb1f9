"""Swapping the model under load, in step with the store's other servers."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_server.control import roll_call
from ckv_server.control.changeover import Changeover, Plan
from ckv_server.control.deployment import Deployment, Record, load_copy
from ckv_server.control.doubts import doubts
from ckv_server.control.giving_way import giving_way, sharing_the_interpreter
from ckv_server.control.scoreboard import Scoreboard
from ckv_server.engine.options import EngineOptions
from ckv_server.errors import Busy, Forbidden, WrongState
from ckv_server.metrics import Metrics
from ckv_server.scheduler.batcher import Batcher
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.live_quality import Coverage
from ckv_server.settings import ServerSettings
from ckv_store.base import Store
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60  # After failing to follow a swap.
_ROLL_CALL_SECONDS = 5  # Between them, during a rolling update.
_LOOK_SECONDS = 0.25  # Between looks at the store, while warming.
_CHANGES = {
    "start": "swapped model %s for %s, a new deployment",
    "load": "swapped model %s for %s",
    "rollback": "rolled back from model %s to %s",
}


class _CalledOff(Busy):
    pass


class Swapper:
    """Its methods block, and take turns. Until one succeeds, the old model keeps serving."""

    def __init__(
        self,
        deployment: Deployment,
        path: Path,
        scheduler: Scheduler,
        batcher: Batcher,
        store: Store,
        options: EngineOptions,
        settings: ServerSettings,
        metrics: Metrics,
    ) -> None:
        """It returns once any canary is serving, or has been refused."""
        self._deployment = replace(deployment, canary="", share=0.0)
        self.stopping, self.scoreboard = threading.Event(), Scoreboard(store, scheduler.quality, deployment)
        self._scheduler, self._store, self._settings, self._metrics = scheduler, store, settings, metrics
        self._changeover = Changeover(scheduler, batcher, store, options, metrics, self.stopping)
        self._giving_way = partial(giving_way, lambda: batcher.waiting, settings.rebuild_percent)
        self._path, self._started = path.absolute(), deployment.started  # As the command line names them.
        self._turn, self._give_way = threading.Lock(), threading.Event()
        self._failed: object = None
        self._retry_at = self._roll_call_at = self._resize_at = 0.0
        self._catch_up(deployment)

    @property
    def deployment(self) -> Deployment:
        """As served here, which may be behind the store."""
        return self._deployment

    @deployment.setter
    def deployment(self, deployment: Deployment) -> None:
        self.scoreboard.follow(deployment)
        self._deployment = deployment

    @property
    def encoder_version(self) -> str:
        return self._scheduler.model.encoder_version

    def coverage(self, version: str) -> Coverage:
        return self._scheduler.quality.coverage(version)

    def load(self, given: str, share: float = 1.0) -> list[str]:
        """Returns any warnings about the new model, as the other changes do."""
        with self._turn, self._counted():
            with self._giving_way():
                bundle = Bundle.load(path := self._under_root(given))
            old = self._wanted(record := Record(self._store))
            if share == 1:
                return self._swap(record, old.swapped_to(bundle.version), bundle, path)
            if share == 0:
                return self._swap(record, old.with_canary("", 0.0))
            if bundle.version == old.current:
                raise WrongState(f"{bundle.version} is the current model, so it cannot be the canary too")
            return self._swap(record, old.with_canary(bundle.version, share), bundle, path)

    def promote(self, version: str = "") -> list[str]:
        with self._turn:
            old = self._wanted(record := Record(self._store))
            if version != old.current and not old.canary:
                raise WrongState("there is no canary")
            if version not in ("", old.canary, old.current):
                raise WrongState(f"the canary is {old.canary}")
            with self._counted():
                return self._swap(record, old if version == old.current else old.swapped_to(old.canary))

    def drop_canary(self) -> list[str]:
        with self._turn, self._counted():
            return self._swap(record := Record(self._store), self._wanted(record).with_canary("", 0.0))

    def roll_back(self, version: str = "", immediate: bool = False) -> list[str]:
        if immediate:
            self._give_way.set()  # This server may still be warming users for the bad model.
        with self._turn:
            self._give_way.clear()
            old = self._wanted(record := Record(self._store))
            if not (version := version or (old.current if old.canary else old.previous)):
                raise WrongState("no model has been swapped out, so there is none to return to")
            if version not in (old.current, old.previous):
                kept = " and ".join(filter(None, (old.current, old.previous)))
                raise WrongState(f"the store keeps only {kept}; load any other model from its bundle")
            with self._counted():
                return self._swap(record, old.swapped_to(version, "rollback", immediate))

    def follow(self) -> None:
        """Catches up with a swap that another worker or replica made."""
        roll_call.answer(self._store, self.deployment.current)
        with self._turn:
            if not (wanted := (record := Record(self._store)).deployment):
                return
            if wanted.started_path == str(self._path):
                self._started = wanted.started
            if not self._stays_out_of(wanted):
                self._catch_up(wanted)
                self._take_back_memory()
                return
            current, canary, share = self.deployment.lineup
            self.deployment = replace(wanted, current=current, canary=canary, share=share)
        if time.monotonic() >= self._roll_call_at:
            self._take_over_if_abandoned(record)

    def _wanted(self, record: Record) -> Deployment:
        return record.deployment or self.deployment

    def _stays_out_of(self, wanted: Deployment) -> bool:
        """In a rolling update a server is replaced, and does not change its model."""
        ours = wanted.started == self._started or wanted.current == self.deployment.current
        return self._settings.rolling_update and wanted.started_elsewhere(self._path) and not ours

    def _take_over_if_abandoned(self, record: Record) -> None:
        """Once an update has been undone, the store must again want what is being served."""
        wanted, served = self._wanted(record), self.deployment.current
        self._roll_call_at = time.monotonic() + _ROLL_CALL_SECONDS
        if roll_call.is_served(self._store, wanted.current) or self.stopping.is_set():
            return
        try:
            if record.replace(wanted.succeeded_by(self._path, self._started, served), self._path):
                log.warning("nobody serves model %s, so the store wants %s again", wanted.current, served)
        except InputError:
            self._roll_call_at += _RETRY_SECONDS
            log.error("nobody serves model %s, and the store has no copy of %s", wanted.current, served)

    def _catch_up(self, wanted: Deployment) -> None:
        if wanted.lineup == self.deployment.lineup:
            self.deployment = wanted
        elif wanted.lineup != self._failed or time.monotonic() >= self._retry_at:
            self._failed, self._retry_at = wanted.lineup, time.monotonic() + _RETRY_SECONDS
            try:
                with self._counted():
                    self._serve(self._prepared(wanted), wanted)
            except (InputError, WrongState) as error:
                names = " with the canary ".join(filter(None, (wanted.current, wanted.canary)))
                log.error("cannot serve %s, which the store wants: %s", names, error)
                return
            except _CalledOff:
                pass
            except StoreError:
                self._failed = None
                raise
            self._failed = None

    def _take_back_memory(self) -> None:
        """Apart from the end of a canary, which must be quick and must not fail."""
        if time.monotonic() < self._resize_at or not self._changeover.has_idle_memory:
            return
        try:
            with sharing_the_interpreter(), suppress(_CalledOff):
                plan = self._changeover.prepare(self._scheduler.model.bundle, None, 0.0, resize=True)
                self._changeover.carry_out(plan, partial(next, self._warming(self.deployment), False))
        except InputError as error:
            self._resize_at = time.monotonic() + _RETRY_SECONDS
            log.error("cannot take back the canary's part of the cache: %s", error)
        self._changeover.free_memory()

    def _under_root(self, given: str) -> Path:
        assert self._settings.model_root
        try:
            root = self._settings.model_root.resolve()
            path = (root / given).resolve()
            files = (
                [file.resolve() for file in path.iterdir()]
                if path.is_relative_to(root) and path.is_dir()
                else []
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"path cannot be read: {getattr(error, 'strerror', None) or error}") from error
        if not all(place.is_relative_to(root) for place in (path, *files)):
            raise Forbidden("path leads outside the server's --model-root")
        return path

    @contextmanager
    def _counted(self) -> Iterator[None]:
        try:
            with sharing_the_interpreter():
                yield
        except _CalledOff:
            raise
        except Exception as error:
            self._metrics.swaps["refused"].inc()
            log.warning(
                "a swap was refused (%s); still serving %s", type(error).__name__, self.deployment.current
            )
            raise
        self._metrics.swaps["ok"].inc()

    def _swap(
        self, record: Record, new: Deployment, bundle: Bundle | None = None, source: Path | None = None
    ) -> list[str]:
        """Records it once it is known to work and before warming it, so that all servers warm together."""
        plan = None if new.lineup == self.deployment.lineup else self._prepared(new, bundle)
        if not record.replace(new, source, self._giving_way()):
            raise Busy("another server swapped the model meanwhile")
        warnings = self._serve(plan, new) if plan else []
        self.deployment = new
        return warnings

    def _prepared(self, new: Deployment, given: Bundle | None = None) -> Plan:
        held = {model.version: model.bundle for model in self._scheduler.models}
        held |= {given.version: given} if given else {}
        with nullcontext() if new.immediate else self._giving_way():
            main = held.get(new.current) or load_copy(self._store, new.current)
            canary = held.get(new.canary) or load_copy(self._store, new.canary) if new.canary else None
            return self._changeover.prepare(main, canary, new.share)

    def _serve(self, plan: Plan, new: Deployment) -> list[str]:
        old, newest = self.deployment, plan.lineup.runners[-1].model
        served = self._scheduler.model
        warnings = [] if newest.version == served.version else doubts(newest.bundle, served.bundle)
        del served
        self._changeover.carry_out(plan, partial(next, self._warming(new), False))
        if new.current != old.current:
            log.info(_CHANGES.get(new.cause, _CHANGES["load"]), old.current, new.current)
        if new.canary:
            log.info("serving the canary %s to %g%% of users", new.canary, 100 * new.share)
        elif old.canary not in ("", new.current):
            log.info("dropped the canary %s", old.canary)
        for warning in warnings:
            log.warning("%s", warning)
        self.deployment = new
        plan.predecessors.clear()
        self._changeover.free_memory()
        return warnings

    def _warming(self, deployment: Deployment) -> Iterator[bool]:
        """Whether users may still be encoded. An immediate rollback hurries the swap, or calls it off."""
        wanted, looked = deployment, time.monotonic()
        deadline = looked + self._settings.swap_warm_seconds
        while not self.stopping.is_set():
            if (now := time.monotonic()) - looked > _LOOK_SECONDS:
                wanted, looked = self._wanted(Record(self._store)), now
            if self._give_way.is_set() or (wanted.immediate and wanted.lineup != deployment.lineup):
                raise _CalledOff("an immediate rollback has called this swap off")
            yield now < deadline and not wanted.immediate
