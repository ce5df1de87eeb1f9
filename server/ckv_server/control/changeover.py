"""Going from one lineup of models to another under load, keeping as many users warm as it can."""

import gc
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from ckv_models.bundle import Bundle
from ckv_models.devices import release_cached_memory
from ckv_models.errors import InputError
from ckv_server.control.budget import divide
from ckv_server.control.starting import prepare_model
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.batcher import Batcher
from ckv_server.scheduler.lineup import Lineup
from ckv_server.scheduler.runner import ModelRunner
from ckv_server.scheduler.scheduler import Scheduler
from ckv_store.base import Store
from ckv_store.events import StoreError

_USERS_PER_COPY = 32  # Reading their codes holds up a batch.


class Plan(NamedTuple):
    lineup: Lineup
    predecessors: dict[ModelRunner, ModelRunner]  # For each new runner that takes up another's cache.


class Changeover:
    """One thread at a time may use it. A cache cannot change its size, so another size means a new one."""

    def __init__(
        self,
        scheduler: Scheduler,
        batcher: Batcher,
        store: Store,
        options: EngineOptions,
        metrics: Metrics,
        stopping: threading.Event,
    ) -> None:
        self._scheduler, self._control, self._store = scheduler, batcher.control, store
        self._options, self._metrics, self._stopping = options, metrics, stopping
        scheduler.quality.capacity_bytes = divide(options.cache_bytes, scheduler.model.bundle).sample

    @property
    def has_idle_memory(self) -> bool:
        """Whether a canary that has gone has yet to give its part of the budget back."""
        lineup, model = self._scheduler.lineup, self._scheduler.model
        return not lineup.canary and model.cache_bytes != divide(self._options.cache_bytes, model.bundle).main

    def prepare(self, main: Bundle, canary: Bundle | None, share: float, *, resize: bool = False) -> Plan:
        """Checks the models, and changes nothing. Alone, the main encoder keeps its cache unless `resize`."""
        old, budget = self._scheduler.model, divide(self._options.cache_bytes, main, canary, share)
        if not (canary or resize) and main.encoder_version == old.encoder_version:
            budget = budget._replace(main=old.cache_bytes)
        release_cached_memory(self._options.device)  # A refused model may have left an arena.
        serving, predecessors = self._scheduler.lineup.runners, dict[ModelRunner, ModelRunner]()
        first = self._runner(main, budget.main, serving, predecessors)
        second = self._runner(canary, budget.canary, (*serving, first), predecessors) if canary else None
        return Plan(Lineup(first, second, share), predecessors)

    def carry_out(self, plan: Plan, may_encode: Callable[[], bool]) -> None:
        """New caches are filled before the switch. Users who must be encoded again and were not, follow it.

        `may_encode` may raise, which calls it all off. It is asked during copies too, for that alone.
        """
        scheduler, lineup, old = self._scheduler, plan.lineup, self._scheduler.lineup
        fresh = [runner for runner in lineup.runners if runner not in (*old.runners, *plan.predecessors)]
        if fresh:
            recent = self._control(partial(scheduler.begin_swap, fresh))
            try:
                self._fill(fresh, lineup, recent, may_encode)
            except StoreError as error:  # The swap is recorded, so it goes on, with fewer users warm.
                self._metrics.store_failed(error)
            except BaseException:
                self._control(partial(scheduler.serve, old, {}))
                raise
        sample = divide(self._options.cache_bytes, lineup.main.model.bundle).sample

        def switch() -> dict[ModelRunner, list[str]]:
            changed = (holder for holder in old.holders if _encoders(lineup) != {_encoder(holder)})
            residents = {holder: holder.residents() for holder in changed}
            scheduler.quality.capacity_bytes = sample
            scheduler.serve(lineup, plan.predecessors)
            return residents

        for holder, users in self._control(switch).items():
            voided = (user_id for user_id in users if _encoder(lineup.runner_of(user_id)) != _encoder(holder))
            scheduler.backlog.add(Reason.RECENT, voided)

    def free_memory(self) -> None:
        gc.collect()  # Cheap, since what was there at start-up is frozen.
        release_cached_memory(self._options.device)

    def _runner(
        self,
        bundle: Bundle,
        cache_bytes: int,
        others: tuple[ModelRunner, ...],
        predecessors: dict[ModelRunner, ModelRunner],
    ) -> ModelRunner:
        if (task := bundle.config.task) != (served := self._scheduler.model.bundle.config.task):
            raise InputError(f"a {task} model's scores mean something else than this {served} model's")
        wanted = bundle.encoder_version, cache_bytes
        fitting = [runner for runner in others if (_encoder(runner), runner.model.cache_bytes) == wanted]
        if same := next((runner for runner in fitting if runner.model.version == bundle.version), None):
            return same
        options = replace(self._options, cache_bytes=cache_bytes)
        model = prepare_model(bundle, options, self._store, fitting[0].model.engine if fitting else None)
        if not model.engine.scores_are_finite():
            raise InputError("the bundle's model gives scores that are not finite")
        runner = self._scheduler.runner_for(model)
        if fitting:
            predecessors[runner] = fitting[0]
        return runner

    def _fill(
        self,
        fresh: list[ModelRunner],
        lineup: Lineup,
        recent: dict[ModelRunner, list[str]],
        may_encode: Callable[[], bool],
    ) -> None:
        """Codes of the same encoder are all copied. Of the rest, the most recently used are encoded."""
        for runner in fresh:
            encoded: list[Iterator[str]] = []
            for holder, users in recent.items():
                theirs = _bound_for(runner, lineup, users)
                if _encoder(holder) != _encoder(runner):
                    encoded.append(theirs)
                    continue
                while not self._stopping.is_set() and (group := list(islice(theirs, _USERS_PER_COPY))):
                    may_encode()
                    runner.take(self._control(partial(holder.snapshots, group)))
            runner.warm(chain(*encoded), may_encode)
            runner.model.catalogue.refresh()


def _bound_for(runner: ModelRunner, lineup: Lineup, user_ids: list[str]) -> Iterator[str]:
    return (user_id for user_id in user_ids if _encoder(lineup.runner_of(user_id)) == _encoder(runner))


def _encoder(runner: ModelRunner) -> str:
    return runner.model.encoder_version


def _encoders(lineup: Lineup) -> set[str]:
    return set(map(_encoder, lineup.runners))
