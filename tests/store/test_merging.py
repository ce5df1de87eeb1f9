"""Merging a guest into an account: on every store, across a backup and a move, and when it is cut short."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

from ckv_store.backup import back_up, restore
from ckv_store.base import open_store
from ckv_store.embedded import merging
from ckv_store.embedded.sqlite import SqliteStore
from ckv_store.events import (
    RESERVED_PREFIX,
    STEP_EVENTS,
    Event,
    HistoryVersion,
    Known,
    SavedCodes,
    Status,
    StoreError,
    TooManyEvents,
)
from ckv_store.migrate import migrate
from ckv_store.valkey import merges
from ckv_store.valkey.keys import SLOTS, Layout
from valkey_harness import fresh

GUEST = [
    Event("guest", "b", 20, "g1"),
    Event("guest", "d", 40, "g2", "buy"),
    Event("guest", "now", None, "g3"),
]
ACCOUNT = [Event("ann", "a", 10, "a1"), Event("ann", "c", 20, "a2"), Event("ann", "e", 50, "a3")]
JOINED = ["a", "c", "b", "d", "e", "now"]


@pytest.fixture(params=["sqlite", "standalone", "cluster", "redis"])
def location(request, directory):
    return directory if request.param == "sqlite" else fresh(request.getfixturevalue(request.param).url)


def items(store, user_id):
    return [entry.item_id for entry in store.history(user_id, 10**6)]


def statuses(store, events):
    return {outcome.status for outcome in store.append(events).outcomes}


def renamed(events, user_id):
    return [event._replace(user_id=user_id) for event in events]


def test_a_merge_keeps_times_and_ids_and_is_safe_to_repeat(store):
    store.append(GUEST + ACCOUNT)
    theirs, [before, guests] = store.history("guest", 9), store.history_versions(["ann", "guest"])
    store.save_codes([codes := SavedCodes("guest", guests.seq, "m", b"codes")], 1 << 20)
    number, _ = store.deletions(None)
    assert store.merge_users("guest", "ann") == (3, 0, 0)
    assert store.merge_users("guest", "ann") == store.merge_users("nobody", "nor them") == (0, 0, 0)
    assert (items(store, "ann"), list(store.user_ids())) == (JOINED, ["ann"])
    assert {e._replace(seq=0) for e in theirs} < {e._replace(seq=0) for e in store.history("ann", 9)}
    advance = store.exchange((), {"ann": Known(before.seq, 9)}).advances["ann"]
    assert before.after(advance.earlier) == advance.after  # So resident codes can catch up.
    assert store.deletions(number)[1] == [store.mark("guest")]
    store.save_codes([codes], 1 << 20)
    assert store.load_codes(["guest"], "m") == [None]
    assert store.history_versions(["guest"]) == [HistoryVersion()]


def test_the_guest_refuses_what_was_merged_and_takes_anything_new(store):
    store.append(GUEST)
    store.merge_users("guest", "ann")
    assert statuses(store, [*GUEST, GUEST[0]._replace(event_id="")]) == {Status.ERASED}
    assert statuses(store, renamed(GUEST, "ann")) == {Status.DUPLICATE}
    assert statuses(store, [Event("guest", "late", 30, "g4")]) == {Status.ACCEPTED}
    assert store.history("guest", 9)[0].seq == 4
    assert store.merge_users("guest", "ann") == (1, 0, 0)
    assert items(store, "ann") == ["b", "late", "d", "now"]


def test_an_id_that_both_have_counts_once_if_it_is_one_event_and_twice_if_not(store):
    store.append([Event("ann", "a", 10, str(n)) for n in range(5)])
    others = [("a", 10, "0"), ("a", None, "1"), ("b", 10, "2"), ("a", 11, "3"), ("a", 10, "4", "buy")]
    store.append([Event("guest", *fields) for fields in others])
    assert store.merge_users("guest", "ann") == (3, 2, 0)
    ids = [entry.event_id for entry in store.history("ann", 99)]
    assert ids[:5] == [*"01234"] and len(set(ids)) == 8
    assert store.delete_events("ann", [ids[5]]).events == 1
    assert items(store, "ann") == ["a"] * 7


def test_nothing_that_was_deleted_returns(store):
    store.append([*GUEST, Event("guest", "x", 60, "g4"), Event("ann", "d", 40, "another id", "buy")])
    store.delete_events("guest", ["g4"])
    store.delete_events("ann", ["g1", "another id"])
    assert store.merge_users("guest", "ann") == (1, 0, 2)
    store.delete_events("ann", ["g3"])
    assert statuses(store, GUEST) == {Status.ERASED}
    store.append(renamed(GUEST, "second"))
    store.delete_user("bo")
    store.append([Event("second", "since")])
    assert store.merge_users("second", "bo") == (1, 0, 3)
    assert (items(store, "ann"), items(store, "bo")) == ([], ["since"])


def test_a_deletion_that_is_part_way_is_not_outrun(store, monkeypatch):
    def interrupt(*_):
        raise Cut

    store.append([Event("guest", "a", n) for n in range(STEP_EVENTS + 5)])
    with monkeypatch.context() as patch, pytest.raises(Cut):
        if isinstance(store, SqliteStore):
            patch.setattr(time, "sleep", interrupt)
        else:
            patch.setattr(store._shards, "one", lambda command: interrupt(store._shards.run([command])))
        store.delete_user("guest")
    assert store.merge_users("guest", "ann") == (0, 0, 5)
    assert list(store.user_ids()) == []


@pytest.mark.parametrize("guest_goes_on", [False, True])
def test_deleting_the_account_erases_every_guest_that_led_to_it(store, guest_goes_on):
    store.append(GUEST + ACCOUNT)
    store.merge_users("guest", "ann")
    store.merge_users("ann", "bo")
    store.append([Event("guest", "next visitor", 30)] * guest_goes_on)
    store.delete_user("bo")
    again = [event._replace(event_id="imported") for event in GUEST[:2] + ACCOUNT]
    assert statuses(store, GUEST + ACCOUNT + again + renamed(GUEST, "bo")) == {Status.ERASED}
    assert store.merge_users("ann", "bo") == (0, 0, 0)
    assert (items(store, "bo"), items(store, "guest")) == ([], ["next visitor"] * guest_goes_on)
    assert store.merge_users("guest", "cy").merged == guest_goes_on


def test_events_can_be_merged_back_and_then_belong_there(store):
    store.append(GUEST + ACCOUNT)
    store.merge_users("ann", "guest")
    store.delete_events("guest", ["a2"])
    assert store.merge_users("guest", "ann") == (5, 0, 0)
    store.delete_user("guest")
    assert statuses(store, ACCOUNT[::2]) == {Status.DUPLICATE}
    assert (items(store, "ann"), store.erased_until("ann")) == (["a", "b", "d", "e", "now"], None)


def test_merged_events_expire_and_load_tests_leave_nothing(store):
    one, two = f"{RESERVED_PREFIX}1", f"{RESERVED_PREFIX}2"
    store.append(GUEST + renamed(GUEST, one))
    assert store.merge_users("guest", "ann") == store.merge_users(one, two) == (3, 0, 0)
    assert statuses(store, renamed(GUEST, one)) == {Status.ACCEPTED}
    assert sum(store.expire(30, time.time_ns() // 1000)) == 7
    assert (list(store.user_ids()), items(store, "ann")) == (["ann"], ["d", "now"])


def test_a_guest_with_too_many_events_is_left_alone(store, monkeypatch):
    for module in (merging, merges):
        monkeypatch.setattr(module, "MOST_MERGED_EVENTS", 2)
    store.append(GUEST)
    with pytest.raises(TooManyEvents):
        store.merge_users("guest", "ann")
    assert (len(items(store, "guest")), items(store, "ann")) == (3, [])


def test_racing_merges_and_ingests_lose_and_double_nothing(store, location):
    def work(seed):
        rng, sent = random.Random(seed), []
        with closing(open_store(location)) as own:
            for n in range(20):
                sent.append(Event(rng.choice("abc"), f"{seed}-{n}", rng.randrange(99), f"{seed}-{n}"))
                assert statuses(own, sent[-1:]) == {Status.ACCEPTED}
                own.merge_users(*rng.sample("abc", 2))
                own.finish_merges()
                assert Status.ACCEPTED not in statuses(own, sent[-1:])
        return [event.item_id for event in sent]

    with ThreadPoolExecutor(3) as pool:
        sent = [item for some in pool.map(work, range(3)) for item in some]
    assert sorted(item for user in "abc" for item in items(store, user)) == sorted(sent)


class Cut(Exception):
    pass


def cut_short(store, account, calls):
    """Tries a merge whose process ends after that many calls to Valkey. Returns whether it finished."""
    shards, made = store._shards, count()

    def attempt(commands):
        if next(made) == calls:
            raise Cut
        return type(shards).attempt(shards, commands)

    shards.attempt = attempt
    try:
        return bool(store.merge_users("guest", account))
    except Cut:
        return False
    finally:
        del shards.attempt


@pytest.mark.parametrize("then", ["restart", "upkeep", "retry", "delete account", "delete guest"])
def test_a_merge_across_shards_is_whole_wherever_it_is_cut_short(cluster, then):
    def shard(store, user_id):
        return Layout("").user(store.mark(user_id)).slot * 3 // SLOTS

    outcomes = set()
    for calls in count():
        with closing(open_store(url := fresh(cluster.url))) as store:
            names = (f"ann-{n}" for n in count())
            ann = next(name for name in names if shard(store, name) != shard(store, "guest"))
            store.append(GUEST + renamed(ACCOUNT, ann))
            finished = cut_short(store, ann, calls)
            if then == "restart":
                open_store(url).close()
            elif then == "upkeep":
                store.finish_merges()
            elif then == "retry":
                store.merge_users("guest", ann)
            else:
                store.delete_user(ann if then == "delete account" else "guest")
            found = "".join(items(store, "guest")), "".join(items(store, ann))
            store.finish_merges()
            assert found == ("".join(items(store, "guest")), "".join(items(store, ann)))
            assert Status.ACCEPTED not in statuses(store, GUEST)
            outcomes.add(found)
        assert not any(node.ask("KEYS", "*:out*") for node in cluster.nodes)
        if finished:
            break
    expected = {
        "retry": {("", "acbdenow")},
        "delete account": {("bdnow", ""), ("", "")},
        "delete guest": {("", "ace"), ("", "acbdenow")},
    }
    assert outcomes == expected.get(then, {("bdnow", "ace"), ("", "acbdenow")})


def test_a_slow_process_cannot_deliver_an_outbox_twice(standalone):
    with closing(open_store(fresh(standalone.url))) as store:
        store.append(GUEST)
        deliver, late = store._merges._deliver, []
        store._merges._deliver = lambda *arguments: late.append(arguments) or deliver(*arguments)
        store.merge_users("guest", "ann")
        store.merge_users("ann", "bo")
        assert deliver(*late[0]) == (3, 0, 0)
        assert list(store.user_ids()) == ["bo"]


def test_a_full_valkey_refuses_a_merge_before_it_begins(standalone):
    with closing(open_store(fresh(standalone.url))) as store:
        store.append(GUEST)
        standalone.ask("CONFIG", "SET", "maxmemory", 1)
        try:
            with pytest.raises(StoreError):
                store.merge_users("guest", "ann")
        finally:
            standalone.ask("CONFIG", "SET", "maxmemory", 0)
        assert list(store.user_ids()) == ["guest"]


@pytest.mark.parametrize(
    ("deleted", "left"), [((), ["b", "d", "x", "now"]), (("g1", "renamed"), ["d", "now"]), (None, [])]
)
def test_a_restore_undoes_a_later_merge_and_keeps_later_deletions(directory, tmp_path, deleted, left):
    later = Event("guest", "later", None, "g5")
    with closing(open_store(directory)) as store:
        store.append([*GUEST, Event("guest", "x", 60, "a1"), *ACCOUNT])
        back_up(directory, tmp_path / "backup")
        store.append([later])
        store.merge_users("guest", "ann")
        if deleted is None:
            store.delete_user("ann")
        elif deleted:
            store.delete_events("ann", ["g1", store.history("ann", 9)[5].event_id])
    restore(tmp_path / "backup", directory, replace=True)
    with closing(open_store(directory)) as store:
        assert items(store, "guest") == left
        assert statuses(store, [later]) == {Status.ERASED if deleted is None else Status.ACCEPTED}


def test_a_deleted_account_leaves_no_byte_of_its_guest(directory):
    with closing(open_store(directory)) as store:
        store.append([Event("the-guest", "secret-item", None, "secret-id")])
        store.save_codes([SavedCodes("the-guest", 1, "m", b"secret-codes")], 1 << 20)
        store.merge_users("the-guest", "ann")
        assert store.delete_user("ann")
        held = b"".join(file.read_bytes() for file in directory.glob("*.sqlite*"))
        assert not [
            text
            for text in (b"the-guest", b"secret", store._tombstones.marks.salt("the-guest"))
            if text in held
        ]


def test_merges_outlast_a_backup_and_a_move(directory, tmp_path, cluster):
    with closing(open_store(directory)) as store:
        store.append([*GUEST, *ACCOUNT, Event("cy", "z", 5, "c1")])
        store.merge_users("guest", "ann")
        store.merge_users("cy", "bo")
    back_up(directory, tmp_path / "backup")
    restore(tmp_path / "backup", directory, replace=True)
    migrate(directory, url := fresh(cluster.url))
    for location in (directory, url):
        with closing(open_store(location)) as store:
            assert (items(store, "ann"), statuses(store, GUEST)) == (JOINED, {Status.ERASED})
            assert store.merge_users("bo", "cy") == (1, 0, 0)
            store.delete_user("ann")
            assert statuses(store, [GUEST[0]._replace(event_id="imported")]) == {Status.ERASED}
