"""A bulk load leaves what appending the same events would."""

import random
import time
from collections import Counter
from contextlib import closing

import apsw
import pytest

from ckv_store.base import open_store
from ckv_store.batches import EventBatch, load
from ckv_store.events import Event, Status

TEXTS = ["007", "7", "é😀", "a\0", "\0", "x" * 256, "'"]
FUTURE = time.time_ns() // 1000 + 10**12
TIMES = [-62_135_596_800 * 10**6, -1, 0, 9_999, 10_000, 1_700_000_000_000_001, FUTURE, FUTURE + 1]


def contents(directory):
    """All but the moments of receipt, and the digests."""
    with closing(apsw.Connection(str(directory / "events.sqlite"))) as connection:
        return connection.execute(
            """SELECT user_id, users.seq, floor, erased_until > 0, events.seq, item_id, event_type, event_id,
                given_time, nullif(time, received) FROM users LEFT JOIN events USING (user)
            ORDER BY user_id, time, events.seq"""
        ).fetchall()


def some_events(rng):
    timed, ids, events = rng.random() < 0.8, rng.choice([5, 10**9]), []
    for user in rng.sample(TEXTS, rng.randint(1, 3)):
        for when in sorted(rng.choices(TIMES, k=rng.randint(1, 4))):
            kind, event_id = rng.choice(["", *TEXTS]), str(rng.randrange(ids)).rjust(rng.choice([1, 256]))
            events.append(Event(user, rng.choice(TEXTS), when if timed else None, event_id, kind))
    return events


@pytest.mark.parametrize("seed", range(8))
def test_it_agrees_with_append_among_repeats_deletions_and_merges(seed, tmp_path):
    rng, sent = random.Random(seed), []
    with closing(open_store(tmp_path / "a")) as loaded, closing(open_store(tmp_path / "b")) as appended:
        for _ in range(8):
            sent.append(events := rng.choice(sent) if sent and rng.random() < 0.3 else some_events(rng))
            expected = Counter(outcome.status for outcome in appended.append(events).outcomes)
            assert +load(loaded, EventBatch.of(events)) == expected
            user, other, chance = events[0].user_id, rng.choice(TEXTS), rng.random()
            for store in (loaded, appended):
                if chance < 0.2:
                    store.delete_user(other)
                elif chance < 0.4:
                    store.delete_events(user, [events[0].event_id])
                elif chance < 0.5:
                    store.merge_users(user, "account")
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != []


def test_only_users_unknown_to_the_store_go_in_at_once(store):
    store.append([Event("b", "x", 1, "old")])
    store.delete_user("c")
    batch = EventBatch.of([Event(user, "x", 2, "same for all") for user in "abcd"])
    assert store.add_new_users(batch).tolist() == [True, False, False, True]
    assert load(store, batch) == {Status.ACCEPTED: 1, Status.DUPLICATE: 2, Status.ERASED: 1}
    first, last = store.history_versions(["a", "d"])
    assert first.seq == last.seq == 1 and len(first.digest) == 16 and first != last
    assert store.append([Event("a", "y")]).advances["a"].before == first
