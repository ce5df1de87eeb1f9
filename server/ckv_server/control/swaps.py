"""Swapping the model under load, in step with the store's other servers."""

import gc
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckv_models.bundle import Bundle
from ckv_models.devices import release_cached_memory
from ckv_models.errors import InputError
from ckv_server.control import roll_call
from ckv_server.control.deployment import Deployment, Record, load_copy
from ckv_server.control.doubts import doubts
from ckv_server.control.starting import prepare_model
from ckv_server.engine.options import EngineOptions
from ckv_server.errors import Busy, Forbidden, WrongState
from ckv_server.metrics import Metrics
from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.batcher import Batcher
from ckv_server.scheduler.runner import ModelRunner
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.model import ServedModel
from ckv_server.settings import ServerSettings
from ckv_store.base import Store
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60  # After failing to follow a swap.
_ROLL_CALL_SECONDS = 5  # Between them, during a rolling update.
_LOOK_SECONDS = 0.25  # Between looks at the store, while warming.
_SWITCH_SECONDS = 0.0003
_CHANGES = {
    "start": "swapped model %s for %s, a new deployment",
    "load": "swapped model %s for %s",
    "rollback": "rolled back from model %s to %s",
}


class _CalledOff(Busy):
    pass


@contextmanager
def _sharing_the_interpreter() -> Iterator[None]:
    """A request takes the interpreter lock many times, and would wait 5 ms for it each time during a swap."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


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
        self.deployment = deployment  # As served here, which may be behind the store.
        self.encoder_version = scheduler.model.encoder_version
        self.stopping = threading.Event()
        self._scheduler, self._batcher, self._store = scheduler, batcher, store
        self._options, self._settings, self._metrics = options, settings, metrics
        self._path, self._started = path.absolute(), deployment.started  # As the command line names them.
        self._turn, self._give_way = threading.Lock(), threading.Event()
        self._failed, self._retry_at, self._roll_call_at = "", 0.0, 0.0

    def load(self, given: str) -> list[str]:
        """Returns any warnings about the new model, as `roll_back` does."""
        with self._turn, self._counted():
            bundle = Bundle.load(path := self._under_root(given))
            record = Record(self._store)
            return self._swap(record, self._wanted(record).swapped_to(bundle.version), bundle, path)

    def roll_back(self, version: str = "", immediate: bool = False) -> list[str]:
        if immediate:
            self._give_way.set()  # This server may still be warming users for the bad model.
        with self._turn:
            self._give_way.clear()
            old = self._wanted(record := Record(self._store))
            if not (version := version or old.previous):
                raise WrongState("no model has been swapped out, so there is none to return to")
            if version not in (old.current, old.previous):
                kept = " and ".join(filter(None, (old.current, old.previous)))
                raise WrongState(f"the store keeps only {kept}; load any other model from its bundle")
            with self._counted():
                new = old.swapped_to(version, "rollback", immediate)
                return self._swap(record, new, load_copy(self._store, version), None)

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
                return
            self.deployment = replace(wanted, current=self.deployment.current)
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
        if wanted.current == self.deployment.current:
            self.deployment = wanted
        elif wanted.current != self._failed or time.monotonic() >= self._retry_at:
            self._failed, self._retry_at = wanted.current, time.monotonic() + _RETRY_SECONDS
            try:
                with self._counted():
                    self._serve(self._prepared(load_copy(self._store, wanted.current)), wanted)
            except (InputError, WrongState) as error:
                log.error("cannot serve %s, which the store wants: %s", wanted.current, error)
                return
            except _CalledOff:
                pass
            except StoreError:
                self._failed = ""
                raise
            self._failed = ""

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
            with _sharing_the_interpreter():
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

    def _swap(self, record: Record, new: Deployment, bundle: Bundle, source: Path | None) -> list[str]:
        """Records it once it is known to work and before warming it, so that all servers warm together."""
        model = None if bundle.version == self.deployment.current else self._prepared(bundle)
        if not record.replace(new, source):
            raise Busy("another server swapped the model meanwhile")
        warnings = self._serve(model, new) if model else []
        self.deployment = new
        return warnings

    def _prepared(self, bundle: Bundle) -> ServedModel:
        if (task := bundle.config.task) != (served := self._scheduler.model.bundle.config.task):
            raise InputError(f"a {task} model's scores mean something else than this {served} model's")
        release_cached_memory(self._options.device)  # A refused model may have left an arena.
        old = self._scheduler.model
        same = bundle.encoder_version == old.encoder_version
        model = prepare_model(bundle, self._options, self._store, old.engine if same else None)
        if not model.engine.scores_are_finite():
            raise InputError("the bundle's model gives scores that are not finite")
        return model

    def _serve(self, model: ServedModel, deployment: Deployment) -> list[str]:
        scheduler, warnings = self._scheduler, doubts(model.bundle, self._scheduler.model.bundle)
        runner = scheduler.runner_for(model)
        if model.encoder_version == scheduler.model.encoder_version:
            self._batcher.control(partial(scheduler.hand_over, runner))
        else:
            self._replace_cache(runner, deployment)
        log.info(
            _CHANGES.get(deployment.cause, _CHANGES["load"]), self.deployment.current, deployment.current
        )
        for warning in warnings:
            log.warning("%s", warning)
        self.deployment, self.encoder_version = deployment, model.encoder_version
        gc.collect()  # Cheap, since what was there at start-up is frozen.
        release_cached_memory(self._options.device)
        return warnings

    def _replace_cache(self, runner: ModelRunner, deployment: Deployment) -> None:
        """The most recently active users are encoded before the switch, and the rest after it."""
        scheduler, control = self._scheduler, self._batcher.control
        recent = control(partial(scheduler.begin_swap, runner))
        try:
            runner.warm(recent, partial(next, self._warming(deployment), False))
            runner.model.catalogue.refresh()
        except StoreError as error:  # The swap is recorded, so it goes on, with fewer users warm.
            self._metrics.store_failed(error)
        except BaseException:
            control(lambda: scheduler.end_swap(serve=False))
            raise
        scheduler.backlog.add(Reason.RECENT, control(scheduler.end_swap))

    def _warming(self, deployment: Deployment) -> Iterator[bool]:
        """Lasts while users may be warmed. An immediate rollback hurries the swap, or calls it off."""
        wanted, looked = deployment, time.monotonic()
        deadline = looked + self._settings.swap_warm_seconds
        while (now := time.monotonic()) < deadline and not self.stopping.is_set():
            if now - looked > _LOOK_SECONDS:
                wanted, looked = self._wanted(Record(self._store)), now
            if self._give_way.is_set() or (wanted.immediate and wanted.current != deployment.current):
                raise _CalledOff("an immediate rollback has called this swap off")
            if wanted.immediate:
                return
            yield True
