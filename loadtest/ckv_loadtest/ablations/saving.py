"""The bandit against always saving, on a log replayed in order through a small cache."""

import time
from collections.abc import Iterator

import numpy as np

from ckv_loadtest.ablations.site import new_site
from ckv_models.bundle import Bundle
from ckv_offline.data.histories import Histories
from ckv_offline.metrics.seeds import SEEDS, Figures, SeededRow
from ckv_server.engine.footprint import footprint
from ckv_store.events import Event

_REQUESTS, _ROOM_USERS = 6000, 10
_EVENTS_PER_REQUEST = 16
_REQUESTS_PER_FLUSH = 50


def save_policy(bundle: Bundle, log: Histories) -> Iterator[SeededRow]:
    if not log.times.any():
        return
    found = [_replay(bundle, _requests(log, seed)) for seed in SEEDS]
    cpu, rebuilds = (
        Figures(name, [run[0][name] for run in found], [run[1][name] for run in found], lower_is_better=True)
        for name in ("CPU ms a request", "rebuilds")
    )
    setup = f"room for {_ROOM_USERS} full windows"
    yield SeededRow("`--save-policy bandit`", "always saving", setup, cpu, rebuilds, {"runs": found})


def _requests(log: Histories, seed: int) -> list[list[Event]]:
    """Random users' whole histories. A request carries the events of one moment, or some of them."""
    requests = []
    for user in np.random.default_rng(seed).permutation(len(log.starts)):
        span, name = slice(log.starts[user], log.ends[user]), log.user_ids[user]
        events = [
            Event(name, log.item_ids[i], int(t))
            for i, t in zip(log.items[span], log.times[span], strict=True)
        ]
        moments = np.unique(log.times[span], return_index=True)[1].tolist()
        for first, stop in zip(moments, [*moments[1:], len(events)], strict=True):
            requests += [
                events[at : min(at + _EVENTS_PER_REQUEST, stop)]
                for at in range(first, stop, _EVENTS_PER_REQUEST)
            ]
        if len(requests) >= _REQUESTS:
            break
    return sorted(requests, key=lambda events: events[0].time or 0)


def _replay(bundle: Bundle, requests: list[list[Event]]) -> list[dict[str, float]]:
    """The two servers take turns, so that the machine's drift is shared."""
    size, seconds = footprint(bundle.model), [0.0, 0.0]
    room = size.pool_bytes + _ROOM_USERS * size.resident_bytes_per_user
    with new_site(bundle, room, "bandit") as ours, new_site(bundle, room) as control:
        for turn, first in enumerate(range(0, len(requests), _REQUESTS_PER_FLUSH)):
            for side, site in [(0, ours), (1, control)][:: (-1) ** turn]:
                began = time.process_time()
                for events in requests[first : first + _REQUESTS_PER_FLUSH]:
                    site.ask(events[0].user_id, events)
                site.scheduler.runner.save_unsaved(_REQUESTS_PER_FLUSH)
                site.saver.flush()
                seconds[side] += time.process_time() - began
    return [
        {"CPU ms a request": 1e3 * spent / len(requests), "requests": len(requests)}
        | {name: site.count(f"cache_{name}") for name in ("rebuilds", "loads", "evictions")}
        | {result: site.count("saved_codes", result=result) for result in ("saved", "skipped")}
        for site, spent in zip((ours, control), seconds, strict=True)
    ]
