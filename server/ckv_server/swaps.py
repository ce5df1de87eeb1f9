"""Swapping models under load, and remembering the swap in the store."""

import gc
import json
import logging
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_server.batcher import Batcher
from ckv_server.engine.core import Engine, Update
from ckv_server.engine.options import EngineOptions
from ckv_server.errors import Forbidden, Stopping, WrongState
from ckv_server.metrics import Metrics
from ckv_server.model import ServedModel
from ckv_server.recommender import Recommender
from ckv_server.settings import ServerSettings
from ckv_store.base import Store
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

_NOTE = "model"
_REMEMBERED_VERSIONS = 100


@dataclass(frozen=True)
class Deployment:
    """The models that the store remembers. It keeps copies of both, since their paths may be rewritten."""

    started_path: str
    started: str  # The version that the command line named.
    current: str
    previous: str = ""
    loaded: tuple[str, ...] = ()  # Every version swapped in since.

    def continues(self, path: Path, version: str) -> bool:
        """Whether a command line is the one that these swaps followed, and not a new deployment."""
        return version == self.started or (str(path) == self.started_path and version in self.loaded)


def starting_bundle(named: Bundle, path: Path, store: Store, forget: bool) -> tuple[Bundle, Deployment]:
    """What to serve when the command line names this bundle: it, or what had been swapped in for it."""
    path = path.absolute()
    if note := store.note(_NOTE):
        deployment = Deployment(**json.loads(note))
        if forget or not deployment.continues(path, named.version):
            log.warning("serving %s as a new deployment, in place of %s", named.version, deployment.current)
            store.set_note(_NOTE, "")
        elif deployment.current == named.version:
            return named, deployment
        else:
            log.warning(
                "serving %s, which was swapped in for the named bundle; --forget-swaps undoes that",
                deployment.current,
            )
            try:
                return Bundle.load(store.model_directory / deployment.current), deployment
            except InputError as error:
                raise InputError(
                    f"cannot resume a swap: {error}; pass --forget-swaps to serve {path}"
                ) from error
    return named, Deployment(str(path), named.version, named.version)


def prepare_model(bundle: Bundle, options: EngineOptions, store: Store) -> ServedModel:
    engine = Engine(bundle, options)
    engine.warm_up()
    return ServedModel(engine, store)


class Swapper:
    """Its methods block, and one may run at a time. Until one succeeds, the old model keeps serving."""

    def __init__(
        self,
        deployment: Deployment,
        recommender: Recommender,
        batcher: Batcher,
        store: Store,
        options: EngineOptions,
        settings: ServerSettings,
        metrics: Metrics,
    ) -> None:
        self.deployment = deployment
        self.stopping = threading.Event()
        self._recommender, self._batcher, self._store = recommender, batcher, store
        self._options, self._settings, self._metrics = options, settings, metrics

    def load(self, path: str) -> None:
        self._swap(lambda: Bundle.load(self._under_root(path)))

    def roll_back(self) -> None:
        if not self.deployment.previous:
            raise WrongState("no model has been swapped out, so there is none to return to")
        self._swap(lambda: Bundle.load(self._store.model_directory / self.deployment.previous))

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

    def _swap(self, read: Callable[[], Bundle]) -> None:
        try:
            bundle = read()
            if bundle.version != self._recommender.model.version:
                self._switch_to(self._prepared(bundle))
        except Exception as error:
            self._metrics.swaps["refused"].inc()
            log.warning(
                "a swap was refused (%s); still serving %s", type(error).__name__, self.deployment.current
            )
            raise
        self._metrics.swaps["ok"].inc()

    def _prepared(self, bundle: Bundle) -> ServedModel:
        model = prepare_model(bundle, self._options, self._store)
        vectors, _ = model.engine.advance([Update(None, None, [(0, 0)], None, 0)])
        if not torch.isfinite(model.engine.model.item_vectors @ vectors[0]).all():
            raise InputError("the bundle's model gives scores that are not finite")
        return model

    def _switch_to(self, model: ServedModel) -> None:
        recommender, old = self._recommender, self.deployment
        loaded = (*old.loaded, model.version)[-_REMEMBERED_VERSIONS:]
        new = replace(old, current=model.version, previous=old.current, loaded=loaded)
        self._keep_copy(recommender.model.bundle, new.previous)
        self._keep_copy(model.bundle, new.current)
        recent: list[str] = []
        self._batcher.control(lambda: recent.extend(recommender.begin_swap()))
        try:
            self._warm(model, recent)
            model.catalogue.refresh()
            self._store.set_note(_NOTE, json.dumps(asdict(new)))
        except BaseException:
            self._batcher.control(lambda: recommender.end_swap(None))
            raise
        self._batcher.control(lambda: recommender.end_swap(model))
        self.deployment = new
        log.info("swapped model %s for %s", new.previous, new.current)
        with suppress(OSError):
            for copy in self._store.model_directory.iterdir():
                if copy.name not in (new.current, new.previous):
                    shutil.rmtree(copy)
        gc.collect()  # Cheap, since what was there at start-up is frozen.

    def _keep_copy(self, bundle: Bundle, version: str) -> None:
        try:
            if not (copy := self._store.model_directory / version).exists():
                bundle.save(copy)
        except InputError as error:
            raise StoreError(f"the store cannot keep a copy of the model: {error}") from error

    def _warm(self, model: ServedModel, user_ids: list[str]) -> None:
        """Fills the new model's cache while the old one serves, so that the switch finds these users warm."""
        deadline, cache, warmed = time.monotonic() + self._settings.swap_warm_seconds, model.engine.cache, []
        for user_id in user_ids:
            if self.stopping.is_set():
                raise Stopping("the server is stopping")
            if time.monotonic() >= deadline or cache.evictions:
                break
            snapshot = model.encode_user(user_id)
            model.engine.advance([Update(user_id, snapshot, (), snapshot.head, 0)])
            warmed.append(user_id)
        for user_id in reversed(warmed):  # Restores their order of use.
            cache.peek(user_id)
