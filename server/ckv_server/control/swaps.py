"""Choosing the model at a start, and swapping it under load, in step with the store's other servers."""

import gc
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_server.control.deployment import Deployment, Record, keep_copy, load_copy
from ckv_server.engine.core import Engine
from ckv_server.engine.options import EngineOptions
from ckv_server.errors import Busy, Forbidden, WrongState
from ckv_server.metrics import Metrics
from ckv_server.scheduler.batcher import Batcher
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.model import ServedModel
from ckv_server.settings import ServerSettings
from ckv_store.base import Store
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60  # After failing to follow a swap.


def prepare_model(bundle: Bundle, options: EngineOptions, store: Store) -> ServedModel:
    engine = Engine(bundle, options)
    engine.warm_up()
    return ServedModel(engine, store)


def starting_model(
    named: Bundle, path: Path, store: Store, options: EngineOptions, forget: bool
) -> tuple[ServedModel, Deployment]:
    """What to serve when the command line names this bundle: it, or what had been swapped in for it.

    A new deployment is recorded only once its model works here, since every other server will follow it.
    """
    path, model = path.absolute(), None
    while True:
        record = Record(store)
        if (old := record.deployment) and not forget and old.continues(path, named.version):
            if old.current != named.version:
                return prepare_model(_swapped_in(store, old.current, path), options, store), old
            keep_copy(store, path, named.version)
            return model or prepare_model(named, options, store), old
        model = model or prepare_model(named, options, store)
        if record.replace(new := Deployment(str(path), named.version, named.version), path):
            if old:
                log.warning("serving %s as a new deployment, in place of %s", new.current, old.current)
            return model, new


def _swapped_in(store: Store, version: str, path: Path) -> Bundle:
    log.warning("serving %s, which was swapped in for the named bundle; --forget-swaps undoes that", version)
    try:
        return load_copy(store, version)
    except (InputError, WrongState) as error:
        raise InputError(f"cannot resume a swap: {error}; pass --forget-swaps to serve {path}") from error


def wanted_model(store: Store, options: EngineOptions) -> tuple[ServedModel, Deployment] | None:
    """For a worker that joins others, whatever has become of the named bundle. None if the store lost it."""
    if (wanted := Record(store).deployment) and wanted.current in store.bundle_versions():
        return prepare_model(load_copy(store, wanted.current), options, store), wanted
    return None


class Swapper:
    """Its methods block, and take turns. Until one succeeds, the old model keeps serving."""

    def __init__(
        self,
        deployment: Deployment,
        scheduler: Scheduler,
        batcher: Batcher,
        store: Store,
        options: EngineOptions,
        settings: ServerSettings,
        metrics: Metrics,
    ) -> None:
        self.deployment = deployment  # As served here, which may be behind the store.
        self.stopping = threading.Event()
        self._scheduler, self._batcher, self._store = scheduler, batcher, store
        self._options, self._settings, self._metrics = options, settings, metrics
        self._turn = threading.Lock()
        self._failed, self._retry_at = "", 0.0

    def load(self, given: str) -> None:
        with self._turn, self._counted():
            path = self._under_root(given)
            self._swap(Record(self._store), Bundle.load(path), path)

    def roll_back(self) -> None:
        with self._turn:
            record = Record(self._store)
            if not (previous := (record.deployment or self.deployment).previous):
                raise WrongState("no model has been swapped out, so there is none to return to")
            with self._counted():
                self._swap(record, load_copy(self._store, previous), None)

    def follow(self) -> None:
        """Catches up with a swap that another worker or replica made."""
        with self._turn:
            if not (wanted := Record(self._store).deployment):
                return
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
            yield
        except Exception as error:
            self._metrics.swaps["refused"].inc()
            log.warning(
                "a swap was refused (%s); still serving %s", type(error).__name__, self.deployment.current
            )
            raise
        self._metrics.swaps["ok"].inc()

    def _swap(self, record: Record, bundle: Bundle, source: Path | None) -> None:
        """Records it once it is known to work and before warming it, so that all servers warm together."""
        model = None if bundle.version == self.deployment.current else self._prepared(bundle)
        old = record.deployment or self.deployment
        new = old if bundle.version == old.current else old.swapped_to(bundle.version)
        if not record.replace(new, source):
            raise Busy("another server swapped the model meanwhile")
        if model:
            self._serve(model, new)
        self.deployment = new

    def _prepared(self, bundle: Bundle) -> ServedModel:
        if (task := bundle.config.task) != (served := self._scheduler.model.bundle.config.task):
            raise InputError(f"a {task} model's scores mean something else than this {served} model's")
        model = prepare_model(bundle, self._options, self._store)
        if not model.engine.scores_are_finite():
            raise InputError("the bundle's model gives scores that are not finite")
        return model

    def _serve(self, model: ServedModel, deployment: Deployment) -> None:
        scheduler, deadline = self._scheduler, time.monotonic() + self._settings.swap_warm_seconds
        runner = scheduler.runner_for(model)
        recent: list[str] = []
        self._batcher.control(lambda: recent.extend(scheduler.begin_swap(runner)))
        try:
            runner.warm(recent, lambda: not self.stopping.is_set() and time.monotonic() < deadline)
            model.catalogue.refresh()
        except StoreError as error:  # The swap is recorded, so it goes on, with fewer users warm.
            self._metrics.store_failed(error)
        except BaseException:
            self._batcher.control(lambda: scheduler.end_swap(serve=False))
            raise
        self._batcher.control(scheduler.end_swap)
        log.info("swapped model %s for %s", self.deployment.current, deployment.current)
        self.deployment = deployment
        gc.collect()  # Cheap, since what was there at start-up is frozen.
