"""Choosing the model at a start, from the bundle that is named and the one that the store wants.

Under `--rolling-update` a server does not follow a new deployment from another path, and one that names an
earlier deployment's bundle serves that deployment's last model. If nobody is left serving the new model, the
store soon wants the old one again.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_server.control import roll_call
from ckv_server.control.budget import divide
from ckv_server.control.deployment import Deployment, Record, keep_copy, load_copy
from ckv_server.control.doubts import doubts
from ckv_server.engine.core import Engine
from ckv_server.engine.options import EngineOptions
from ckv_server.errors import WrongState
from ckv_server.serving.model import ServedModel
from ckv_server.settings import ServerSettings
from ckv_store.base import Store
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

Start = tuple[ServedModel, Deployment]


def prepare_model(
    bundle: Bundle, options: EngineOptions, store: Store, successor_of: Engine | None = None
) -> ServedModel:
    engine = Engine(bundle, options, successor_of)
    engine.warm_up()
    return ServedModel(engine, store, options.cache_bytes)


def _alone(bundle: Bundle, options: EngineOptions, store: Store) -> ServedModel:
    """Any canary joins it before the first call is taken."""
    return prepare_model(
        bundle, replace(options, cache_bytes=divide(options.cache_bytes, bundle).main), store
    )


def starting_model(
    named: Bundle, path: Path, store: Store, options: EngineOptions, settings: ServerSettings
) -> Start:
    """A new deployment is recorded only once its model works here, since other servers will follow it."""
    path, model = path.absolute(), None
    while True:
        record = Record(store)
        deployment, is_new = _chosen(record.deployment, named.version, path, store, settings)
        if not model or model.version != deployment.current:
            bundle = named if deployment.current == named.version else _copy(store, deployment.current, path)
            model = _alone(bundle, options, store)
        if not is_new:
            if model.version == named.version:
                keep_copy(store, path, named.version)
            return model, deployment
        if record.replace(deployment, path):
            if old := record.deployment:
                _report_change(model.bundle, old.current, store)
            return model, deployment


def wanted_model(path: Path, store: Store, options: EngineOptions, settings: ServerSettings) -> Start | None:
    """For a worker that joins others, whatever has become of the named bundle.

    None if the store has lost that model, or if it is for the other side of a rolling update.
    """
    wanted = Record(store).deployment
    if not wanted or (settings.rolling_update and wanted.started_elsewhere(path.absolute())):
        return None
    if wanted.current not in store.bundle_versions():
        return None
    return _alone(load_copy(store, wanted.current), options, store), wanted


def _chosen(
    old: Deployment | None, version: str, path: Path, store: Store, settings: ServerSettings
) -> tuple[Deployment, bool]:
    """What to serve, and whether the store is to want that from now on."""
    if not old:
        return Deployment(str(path), version, version), True
    if not settings.forget_swaps:
        if old.continues(path, version):
            return old, False
        earlier = old.earlier(path, version)
        if earlier and not settings.rolling_update and roll_call.is_served(store, old.current):
            return old, False
        if earlier and settings.rolling_update and str(path) != old.started_path:
            current = earlier.current if earlier.current in store.bundle_versions() else version
            if old.started_elsewhere(path):
                return replace(old, started=earlier.started, current=current), False
            return old.succeeded_by(path, earlier.started, current), True
    return old.succeeded_by(path, version, version), True


def _report_change(new: Bundle, old: str, store: Store) -> None:
    log.warning("serving %s as a new deployment, in place of %s", new.version, old)
    with suppress(InputError, WrongState, StoreError):  # Nothing here needs the old model.
        for warning in doubts(new, load_copy(store, old)):
            log.warning("%s", warning)


def _copy(store: Store, version: str, path: Path) -> Bundle:
    log.warning("serving %s, which has replaced the named bundle; --forget-swaps undoes that", version)
    try:
        return load_copy(store, version)
    except (InputError, WrongState) as error:
        raise InputError(f"cannot resume a swap: {error}; pass --forget-swaps to serve {path}") from error
