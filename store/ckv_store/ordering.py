"""The order in which one call's events are stored."""

import time
from collections.abc import Sequence

from ckv_store.events import Event

_CLOCK_MARGIN_US = 3600 * 1_000_000  # How far the store's clock may be behind this machine's.


def storing_order(events: Sequence[Event]) -> Sequence[int]:
    """Their positions. Future times all become the time of receipt, so only this keeps them in order.

    Any other event, and one that repeats an id, stays after all that its user sent before it in the call.
    """
    recent = time.time_ns() // 1000 - _CLOCK_MARGIN_US
    if not any(event.time is not None and event.time > recent for event in events):
        return range(len(events))
    latest: dict[str, int] = {}
    named, keys = set(), []
    for user_id, _, given, event_id, _ in events:
        key = latest.get(user_id, recent)
        if given is not None and given > recent and (user_id, event_id) not in named:
            key, latest[user_id] = given, max(given, key)
        if event_id:
            named.add((user_id, event_id))
        keys.append(key)
    return sorted(range(len(events)), key=keys.__getitem__)
