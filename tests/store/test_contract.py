"""What every `Store` must do, using nothing but that protocol."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ckv_store.base import open_store
from ckv_store.events import (
    RESERVED_PREFIX,
    Event,
    HistoryVersion,
    ItemUpdate,
    Known,
    Listing,
    PromptCodes,
    SavedCodes,
    Status,
)
from ckv_store.items import pack_vector
from valkey_harness import fresh


@pytest.fixture(params=["sqlite", "standalone", "cluster", "redis"])
def location(request, directory):
    return directory if request.param == "sqlite" else fresh(request.getfixturevalue(request.param).url)


def everything(item_id, event_type):
    return True


def statuses(store, *events):
    return [outcome.status for outcome in store.append(events).outcomes]


def items(store, user_id):
    return [entry.item_id for entry in store.history(user_id, 10**6)]


def now():
    return time.time_ns() // 1000


def test_only_a_new_store_is_announced(location, caplog):
    for _ in range(2):
        open_store(location).close()
    assert caplog.text.count("a new, empty one was made") == 1


def test_a_repeated_event_id_counts_once_for_its_user(store):
    first = Event("u", "a", 1, "e")
    assert statuses(store, first, first, Event("v", "b", 1, "e")) == [
        Status.ACCEPTED,
        Status.DUPLICATE,
        Status.ACCEPTED,
    ]
    assert statuses(store, first, Event("u", "b", 1, "e")) == [Status.DUPLICATE, Status.CONFLICT]
    assert items(store, "u") == ["a"]


def test_events_without_ids_get_distinct_ones(store):
    outcomes = store.append([Event("u", "a")] * 3).outcomes
    assert [entry.event_id for entry in store.history("u", 9)] == [outcome.event_id for outcome in outcomes]
    assert len({outcome.event_id for outcome in outcomes}) == 3


def test_ids_are_opaque(store):
    ids = [
        "007",
        "7",
        "7.0",
        "NA",
        "null",
        "a\0b",
        "a\0c",
        "a",
        "A",
        " a",
        "é",
        "e\u0301",
        '"\\',
        "[1]",
        "%",
        "😀",
    ]
    store.append([Event(user, item, 1, item, item) for user in ids for item in ids])
    assert sorted(store.user_ids()) == sorted(ids)
    for user in ids:
        assert [entry[2:] for entry in store.history(user, 99)] == [(item,) * 3 for item in ids]
        assert set(statuses(store, *(Event(user, item, 1, item) for item in ids))) == {Status.DUPLICATE}


def test_a_history_is_ordered_by_time_then_arrival_and_the_future_is_now(store):
    store.append(
        [Event("u", "future", now() + 10**12), Event("u", "tie-1", 5), Event("u", "before-1970", -5)]
    )
    store.append([Event("u", "undated"), Event("u", "tie-2", 5)])
    assert items(store, "u") == ["before-1970", "tie-1", "tie-2", "future", "undated"]
    assert store.history("u", 9)[-1].time <= now()


def test_a_fast_clock_keeps_the_order_of_one_calls_events(store):
    def event(user, item, ahead, event_id=""):
        return Event(user, item, None if ahead is None else began + ahead * 10**6, event_id)

    began = now()
    events = [event("u", "0", None), event("u", "3", 3000, "e"), event("v", "b", 9000), event("u", "1", 1000)]
    events += [event("u", "repeat", 500, "e"), event("u", "2a", 2000), event("u", "2b", 2000)]
    events += [event("u", "4", None), event("u", "past", -5), event("v", "a", 8000)]
    written = store.append(events)
    assert items(store, "u") == ["past", "0", "1", "2a", "2b", "3", "4"] and items(store, "v") == ["a", "b"]
    assert written.outcomes[4] == (Status.CONFLICT, "e")
    stored = {entry.item_id: entry.event_id for user in "uv" for entry in store.history(user, 99)}
    assert [outcome.event_id for outcome in written.outcomes] == [stored.get(e.item_id, "e") for e in events]
    advance = written.advances["u"]
    assert [advance.before.after(advance.actions)] == store.history_versions(["u"])
    assert max(action.time for action in advance.actions) <= now()


def test_times_are_exact_from_the_first_year_and_any_place_can_be_asked_for(store):
    times = [-62_135_596_800_000_000 + n for n in (0, 1, 2)] + [-1, 0, 1]
    store.append([Event("u", "a", time) for time in reversed(times)])
    assert [entry.time for entry in store.history("u", 9, (-(2**63), -(2**63)))] == times
    assert store.history("u", 9, (2**63 - 1, 2**63 - 1)) == []
    assert sum(store.expire(times[1], 0)) == 2


def test_heads_chain_over_what_was_appended_and_survive_reopening(store, location):
    rng, heads = random.Random(0), dict.fromkeys("abc", HistoryVersion())
    for _ in range(40):
        events = [
            Event(rng.choice("abc"), "x", rng.randrange(50), str(rng.randrange(80)))
            for _ in range(rng.choice([1, 70]))
        ]
        for user, advance in store.append(events).advances.items():
            assert advance.before == heads[user]
            assert advance.after == advance.before.after(advance.actions)
            assert store.between(user, advance.before.seq, advance.after.seq) == advance.actions
            heads[user] = advance.after
    with closing(open_store(location)) as other:
        assert other.history_versions([*heads, "nobody"]) == [*heads.values(), HistoryVersion()]


def test_histories_of_one_length_have_different_heads(store):
    store.append([Event("u", "ab", 1, "", "c"), Event("v", "a", 1, "", "bc")])
    first, second = store.history_versions(["u", "v"])
    assert first.seq == second.seq and first != second


def test_a_tail_has_the_newest_actions_that_count_and_the_items_of_all(store):
    store.append([Event("u", f"i{n}", n // 3, "", "skip" if n % 2 else "") for n in range(7000)])
    for count in (1, 1024, 1025, 3500, 9000):
        tail = store.tail("u", count, lambda item, kind: not kind)
        assert [action.item_id for action in tail.actions] == [f"i{n}" for n in range(0, 7000, 2)][-count:]
        assert sorted(tail.item_ids) == sorted(f"i{n}" for n in range(0, 7000, 2))
        assert [tail.history_version] == store.history_versions(["u"])


def test_pages_of_a_history_join_up_across_ties(store):
    store.append([Event("u", str(n), n // 10) for n in range(50)])
    found, after = [], None
    while page := store.history("u", 7, after):
        found, after = found + page, page[-1][:2]
    assert [entry.item_id for entry in found] == [str(n) for n in range(50)]


def test_concurrent_writers_store_each_event_once(store, location):
    events = [Event("u", "x", None, str(n)) for n in range(60)]
    with closing(open_store(location)) as other, ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda s: [statuses(s, e)[0] for e in events], [store, other] * 2))
    assert sum(run.count(Status.ACCEPTED) for run in runs) == 60
    assert sorted(entry.seq for entry in store.history("u", 99)) == list(range(1, 61))


def test_nothing_from_before_a_deletion_comes_back(store):
    old = [Event("u", "a", 5, "dated"), Event("u", "b", now() + 10**12, "future")]
    old += [Event("u", "c", None, f"undated-{n}") for n in range(2500)]
    store.append([*old, Event("v", "a")])
    store.delete_user("u")
    assert store.history_versions(["u"]) == [HistoryVersion()] and list(store.user_ids()) == ["v"]
    for _ in range(2):  # Before the user has returned, and after.
        assert set(statuses(store, *old, Event("u", "d", 6, "never sent"))) == {Status.ERASED}
        assert statuses(store, Event("u", "new")) == [Status.ACCEPTED]
    assert items(store, "u") == ["new", "new"]
    assert store.history("u", 1)[0].seq > len(old)


def test_deleting_an_unknown_user_still_refuses_their_past(store):
    store.delete_user("u")
    assert statuses(store, Event("u", "a", 5)) == [Status.ERASED]


def test_load_test_users_leave_no_tombstone(store):
    event = Event(f"{RESERVED_PREFIX}1", "a", 5, "e")
    store.append([event])
    store.delete_user(event.user_id)
    assert statuses(store, event) == [Status.ACCEPTED]


def test_deleted_events_never_come_back_and_the_rest_stay(store):
    events = [Event("u", "a", 5, "dated"), Event("u", "b", None, "undated"), Event("u", "c", 7, "", "buy")]
    kept = [Event("u", "a", 5, "twin"), Event("v", "a", 5, "dated")]
    assigned = store.append(events + kept).outcomes[2].event_id
    [before] = store.history_versions(["u"])
    codes = [SavedCodes("u", before.seq, "m", b"codes")]
    store.save_codes(codes, 1 << 20)
    assert store.delete_events("u", ["dated", "undated", "dated", assigned, "on its way"]).events == 3
    assert store.load_codes(["u"], "m") == [None]
    store.save_codes(codes, 1 << 20)
    assert store.load_codes(["u"], "m") == [None] and store.erased_until("u") is None
    [after] = store.history_versions(["u"])
    assert before.after(store.between("u", before.seq, after.seq)) != after
    assert store.tail("u", 9, everything).item_ids == ["a"]
    assert set(statuses(store, *events, Event("u", "d", 1, "on its way"))) == {Status.ERASED}
    assert statuses(store, *kept, Event("u", "c", 1)) == [Status.DUPLICATE] * 2 + [Status.ACCEPTED]
    assert items(store, "u") == ["c", "a"] and store.history("u", 1)[0].seq > before.seq


def test_deleting_a_users_last_event_keeps_its_tombstone_and_sequence_number(store):
    event = Event("u", "a", 5, "e")
    store.append([event])
    assert [store.delete_events(user, ["e"]).events for user in "uuv"] == [1, 0, 0]
    assert store.history_versions(["u"]) == [HistoryVersion()] and list(store.user_ids()) == []
    assert statuses(store, event, event._replace(user_id="v")) == [Status.ERASED] * 2
    assert store.append([Event("u", "b", 1)]).advances["u"].after.seq == 2
    assert statuses(store, event) == [Status.ERASED]


def test_an_id_deleted_before_its_event_arrives_changes_no_head(store):
    head = store.append([Event("u", "a")]).advances["u"].after
    store.delete_events("u", ["e"])
    assert statuses(store, Event("u", "b", None, "e")) == [Status.ERASED] and store.history_versions(
        ["u"]
    ) == [head]


def test_deletions_are_listed_for_other_processes(store, location):
    store.delete_user("before")
    with closing(open_store(location)) as other:
        number, _ = other.deletions(None)
        store.delete_user("u")
        store.delete_events("v", ["e"])
        number, marks = other.deletions(number)
        assert marks == [other.mark("u"), other.mark("v")]
        assert other.deletions(number) == (number, [])


def test_an_exchange_writes_and_catches_up_at_once(store):
    store.append([Event(user, str(n), 100 if n < 8 else 5) for user in "abcd" for n in range(10)])
    known = {"a": Known(7, 5), "b": Known(7, 5), "c": Known(7, 2), "d": Known(10, 5), "e": Known(0, 5)}
    result = store.exchange([Event("a", "new"), Event("f", "new")], known)
    assert [outcome.status for outcome in result.outcomes] == [Status.ACCEPTED] * 2 and not result.failures
    advances = [result.advances[user] for user in "abcdef"]
    assert [advance.after for advance in advances] == store.history_versions("abcdef")
    assert [[a.item_id for a in advance.earlier] for advance in advances] == [["7", "8", "9"]] * 2 + [[]] * 4


def test_prompt_codes_need_no_events_and_obey_deletions(store):
    def saved(since, user="u"):
        store.save_prompt_codes([PromptCodes(user, since, "m", b"prompt")], 1 << 20)
        return store.load_prompt_codes(user, "m") == b"prompt"

    assert saved(None) and not saved(None, f"{RESERVED_PREFIX}1")
    store.append([Event("u", "a")])
    store.save_codes([SavedCodes("u", 1, "m", b"served")], 1 << 20)
    assert saved(5) and store.load_codes(["u"], "m") == [b"served"]
    store.delete_events("u", ["e"])
    assert store.load_prompt_codes("u", "m") is None and saved(5)
    store.delete_user("u")
    erased_at = store.erased_until("u")
    assert [saved(None), saved(erased_at), saved(erased_at + 1)] == [False, False, True]


def test_expiry_removes_old_events_and_voids_what_was_derived_from_them(store):
    store.append([Event("long", "old", n) for n in range(2100)] + [Event("long", "new", 9000)])
    store.append([Event(f"gone-{n}", "old", 5) for n in range(100)] + [Event("recent", "new", 9000)])
    before = store.history_versions(["long", "recent"])
    codes = [SavedCodes("long", before[0].seq, "m", b"codes")]
    store.save_codes(codes, 1 << 20)
    assert sum(store.expire(8999, 0)) == 2200
    store.save_codes(codes, 1 << 20)
    assert sorted(store.user_ids()) == ["long", "recent"] and items(store, "long") == ["new"]
    assert store.history_versions(["long"]) != before[:1] and store.history_versions(["recent"]) == before[1:]
    assert store.load_codes(["long"], "m") == [None]
    assert store.append([Event("gone-0", "back", 5)]).advances["gone-0"].after.seq == 2


def test_one_users_events_can_be_expired_ahead_of_the_rest(store):
    store.append([Event(user, "a", time) for user in "uv" for time in (1, 2, 9)] + [Event("recent", "a", 9)])
    assert sorted(user for page in store.expiring(2) for user in page) == ["u", "v"]
    assert [store.expire_user("u", 2) for _ in range(2)] == [2, 0]
    assert [version.seq for version in store.history_versions(["u", "v"])] == [4, 3]
    assert [user for page in store.expiring(2) for user in page] == ["v"]


def test_users_with_saved_codes_are_listed_from_the_last_saved(store):
    assert store.saved_users(3) == []
    store.append([Event(user, "a") for user in "abcde"])
    for user in "dbacb":
        store.save_codes([SavedCodes(user, 1, user, b"codes")], 1 << 20)
    assert store.saved_users(3) == [*"bca"]
    store.delete_user("c")
    assert store.saved_users(9) == [*"bad"]


def test_only_idle_load_test_users_expire(store):
    idle, active = f"{RESERVED_PREFIX}idle", f"{RESERVED_PREFIX}active"
    store.append([Event(user, "a", 5) for user in (idle, active, "A", "real")])
    cutoff = now()
    store.append([Event(active, "a", 1)])
    assert sum(store.expire(None, cutoff)) == 1
    assert set(store.user_ids()) == {active, "A", "real"}


def test_saved_codes_belong_to_one_model_and_the_oldest_make_room(store):
    users = [str(n) for n in range(100)]
    store.append([Event(user, "a") for user in users])
    store.save_codes([SavedCodes(user, 1, "m", user.encode() * 10_000) for user in users], 300_000)
    kept = [user for user in users if store.load_codes([user], "m") == [user.encode() * 10_000]]
    assert 5 <= len(kept) <= 15 and kept == users[-len(kept) :]
    assert store.load_codes(["99"], "other") == [None]


def test_a_late_write_of_a_deleted_users_codes_is_dropped(store):
    store.append([Event("u", "a")])
    codes = [SavedCodes("u", 1, "m", b"codes")]
    store.save_codes(codes, 1 << 20)
    store.delete_user("u")
    assert store.load_codes(["u"], "m") == [None]
    for _ in range(2):  # Before the user has returned, and after.
        store.save_codes(codes, 1 << 20)
        assert store.load_codes(["u"], "m") == [None]
        store.append([Event("u", "b")])


def test_catalogue_updates_keep_unnamed_fields_and_are_read_incrementally(store):
    store.update_items(
        [ItemUpdate("a", ("x", "y")), ItemUpdate("b", hidden=True), ItemUpdate("a", hidden=True)]
    )
    version, changes = store.item_changes(0)
    assert changes == {"a": Listing(("x", "y"), True), "b": Listing((), True)}
    assert store.item_changes(version) == (version, {})
    store.update_items([ItemUpdate("a", ())])
    assert store.item_changes(version)[1] == {"a": Listing((), True)}


def test_notes_are_shared(store, location):
    assert store.note("n") == ""
    store.set_note("n", "007")
    with closing(open_store(location)) as other:
        assert other.note("n") == "007"


def test_a_note_is_replaced_only_by_one_who_has_read_it(store):
    assert [store.replace_note("n", *pair) for pair in (("", "a"), ("", "b"), ("", "a"), ("a", "c"))] == [
        True,
        False,
        True,
        True,
    ]
    assert store.note("n") == "c"


def test_bundles_are_shared(store, location):
    data = random.Random(0).randbytes(2_500_000)
    for version in ("aa", "aa", "bb"):
        store.put_bundle(version, data)
    with closing(open_store(location)) as other:
        other.ping()
        assert other.bundle_versions() == ["aa", "bb"] and other.get_bundle("aa") == data
        for _ in range(2):
            other.drop_bundle("aa")
    assert store.bundle_versions() == ["bb"] and store.get_bundle("aa") is None


def test_a_title_and_a_vector_are_kept_until_they_are_named(store, location):
    vector, other = pack_vector([0.5, -0.0, 1e-40]), b"=" * 4
    with closing(open_store(location)) as reader:
        store.update_items([ItemUpdate("a", ("x",), title="", vector=b"")])
        assert reader.item_changes(0)[1] == {"a": Listing(("x",))}
        store.update_items(
            [ItemUpdate("a", title="é\0\n'", vector=vector), ItemUpdate("b", None, None, "=", other)]
        )
        store.update_items([ItemUpdate("a", hidden=True), ItemUpdate("c", ())])
        version, changes = reader.item_changes(0)
        assert changes == {
            "a": Listing(("x",), True, "é\0\n'", vector),
            "b": ((), False, "=", other),
            "c": Listing(),
        }
        store.update_items([ItemUpdate("a", title=""), ItemUpdate("b", vector=b"")])
        assert reader.item_changes(version)[1] == {
            "a": Listing(("x",), True, "", vector),
            "b": Listing(title="="),
        }
        reader.ping()


def test_large_vectors_come_back_over_several_pages(store):
    updates = [ItemUpdate(str(n), vector=pack_vector([n] * 4096)) for n in range(150)]
    store.update_items(updates)
    found, (version, page) = {}, store.item_changes(0)
    while page:
        found |= page
        version, page = store.item_changes(version)
    assert found == {update.item_id: Listing(vector=update.vector) for update in updates}
