"""Expiring events. That changes a history's version, so codes that do not depend on them are carried over.

Saved codes are kept if no removed event is among those that the model reads, at the cost of one read of the
history to renew the seen items. Whatever the setting, load-test users who have been idle for a day are
removed.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ckv_server.engine.state import Snapshot
from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.runner import ModelRunner
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import Store
from ckv_store.events import STEP_EVENTS, HistoryVersion

DAY_US = 86_400_000_000

_USERS_PER_READ = 64
_WRITERS_TURN_SECONDS = 0.005


class Retention:
    """`control` runs an action on the thread that owns the cache, and returns its result."""

    def __init__(
        self,
        scheduler: Scheduler,
        control: Callable[[Callable[[], Any]], Any],
        saver: CodeSaver,
        store: Store,
    ) -> None:
        self._scheduler, self._control, self._saver, self._store = scheduler, control, saver, store

    def expire(self, until: int | None, now: int) -> Iterator[int]:
        """As `Store.expire`. Of those who lose their saved codes, the last day's users are rebuilt."""
        active = []
        for user_ids in () if until is None else self._store.expiring(until):
            yield 0
            for runner, group in self._groups(user_ids):
                for user_id, saved in zip(group, self._saver.load(group, runner.model.engine), strict=True):
                    if saved and saved.recent and (newest := saved.recent[-1][0]) > now - DAY_US:
                        active.append((newest, user_id))
                    if (
                        saved
                        and until is not None
                        and len(saved.records) >= runner.model.engine.layout.kept_events
                    ):
                        yield self._carry_over(runner, user_id, saved, until)
        yield from self._store.expire(until, now - DAY_US)
        self._scheduler.backlog.add(Reason.RECENT, [user_id for _, user_id in sorted(active)])

    def _groups(self, user_ids: list[str]) -> Iterator[tuple[ModelRunner, list[str]]]:
        for first in range(0, len(user_ids), _USERS_PER_READ):
            lineup, some = self._scheduler.lineup, user_ids[first : first + _USERS_PER_READ]
            for runner in lineup.runners:
                yield runner, [user_id for user_id in some if lineup.runner_of(user_id) is runner]

    def _carry_over(self, runner: ModelRunner, user_id: str, saved: Snapshot, until: int) -> int:
        """Expires the user's events, and returns how many."""
        if not (behind := runner.loader.catch_up(user_id, saved.state())):
            return 0
        (tokens, before), steps = behind, [STEP_EVENTS]
        while steps[-1] == STEP_EVENTS:
            steps.append(self._store.expire_user(user_id, until))
            time.sleep(_WRITERS_TURN_SECONDS)
        removals = [count for count in steps[1:] if count]
        after, left, seen = runner.model.read_user(user_id)
        assert isinstance(after, HistoryVersion)

        def carry() -> None:
            current = self._scheduler.lineup.runner_of(user_id)
            if current.model.encoder_version != runner.model.encoder_version:
                return
            if snapshot := current.model.engine.extended(saved, tokens):
                known, past = current.model.engine.encoder.beside_codes(left, seen)
                carried = replace(snapshot, history_version=after, seen=known, past=past)
                current.adopt(user_id, carried, used=False)

        # Any other change to the history would have moved its version further.
        if after.seq == before.seq + len(removals) and runner.model.engine.encoder.reads_only_after(
            left, until
        ):
            self._control(carry)
        return sum(removals)
