"""The embedded store's files: erasure, damage, backup and restore."""

import os
import random
import re
import threading
import time
from contextlib import closing, contextmanager

import apsw
import pytest

from ckv_store.backup import back_up, restore
from ckv_store.base import open_store
from ckv_store.embedded import checkpoints
from ckv_store.events import Event, ItemUpdate, SavedCodes, Status, StoreError


def marked_users(directory):
    """The users whose mark is anywhere in the directory's files."""
    content = b"".join(path.read_bytes() for path in directory.glob("*.sqlite*") if "-shm" not in path.name)
    return {mark.decode() for mark in re.findall(rb"<user-\d+>", content)}


def marked_events(rng, users, count):
    return [
        Event(
            user,
            user + "i" * rng.choice([0, 9, 40, 240]),
            rng.randrange(10**6),
            f"{rng.random()}{user}",
            user,
        )
        for user in rng.choices(users, k=count)
    ]


@contextmanager
def long_reader(directory):
    with closing(apsw.Connection(str(directory / "events.sqlite"))) as connection, connection:
        connection.execute("SELECT count(*) FROM events").fetchall()
        yield


def test_no_byte_of_a_deleted_user_stays_after_many_interleaved_writes(store, directory):
    """SQLite 3.51.3 fails this, though it has `secure_delete` too."""
    scale = 8 if os.environ.get("LONG_TRIALS") == "1" else 1
    rng, users = random.Random(0), [f"<user-{n}>" for n in range(300 * scale)]
    for _ in range(4):
        for _ in range(10 * scale):
            store.append(marked_events(rng, users, 600))
            codes = [
                SavedCodes(u, 10**6, "m", u.encode() * rng.choice([9, 50, 900]))
                for u in rng.sample(users, 30)
            ]
            store.save_codes(codes, 1 << 30)
        for _ in range(50 * scale):
            assert store.delete_user(users.pop(rng.randrange(len(users))))
        store.append(marked_events(rng, users, 300))  # Cached pages must not bring old bytes back.
        assert marked_users(directory) == set(users)
    with closing(apsw.Connection(str(directory / "events.sqlite"))) as connection:
        assert connection.pragma("integrity_check") == "ok"


def test_erasure_holds_while_others_write_and_read(store, directory):
    rng, users, stop = random.Random(1), [f"<user-{n}>" for n in range(60)], threading.Event()
    store.append(marked_events(rng, users, 3000))

    def work():
        while not stop.is_set():
            store.append(marked_events(rng, users[20:], 20))
            store.tail(users[-1], 50, lambda *_: True)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        assert all(store.delete_user(user) for user in users[:20])
    finally:
        stop.set()
        worker.join()
    assert marked_users(directory) == set(users[20:])


def test_a_reader_delays_erasure_only_until_it_ends(store, directory, monkeypatch):
    monkeypatch.setattr(checkpoints, "_WIPE_PAUSES", (0.01,))
    store.append([Event("<user-1>", "a")])
    with long_reader(directory):
        assert not store.delete_user("<user-1>")
        assert store.history("<user-1>", 9) == [] and marked_users(directory)
    deadline = time.monotonic() + 60
    while marked_users(directory):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_log_is_checkpointed_under_steady_writes(store, directory, monkeypatch):
    monkeypatch.setattr(checkpoints, "_DUE_PAGES", 50)
    rng, deadline = random.Random(2), time.monotonic() + 60
    for size in (1 << 19, 1 << 20):  # Beyond the one checkpoint that follows opening.
        while (directory / "events.sqlite").stat().st_size < size:
            assert time.monotonic() < deadline
            store.append(marked_events(rng, ["a", "b"], 50))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "format version 99"),
        ("PRAGMA application_id = 1", "not a CollectiveKV store"),
    ],
)
def test_another_format_is_refused(directory, statement, message):
    open_store(directory).close()
    with closing(apsw.Connection(str(directory / "events.sqlite"))) as connection:
        connection.execute(statement)
    with pytest.raises(StoreError, match=message):
        open_store(directory)


def test_damaged_events_are_refused_and_damaged_codes_discarded(directory):
    open_store(directory).close()
    (directory / "codes.sqlite").write_bytes(b"rubbish" * 999)
    open_store(directory).close()
    (directory / "events.sqlite").write_bytes(b"rubbish" * 999)
    with pytest.raises(StoreError, match="not a database"):
        open_store(directory)


def test_a_backup_of_a_store_in_use_restores_whole(store, directory, tmp_path):
    store.append(marked_events(random.Random(3), ["a", "b"], 500))
    store.update_items([ItemUpdate("i", ("tag",), True)])
    assert back_up(directory, tmp_path / "backup") == {"users": 2, "events": 500}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup", "store"]
    restore(tmp_path / "backup", tmp_path / "new", replace=False)
    with closing(open_store(tmp_path / "new")) as new:
        assert new.history("a", 999) == store.history("a", 999)
        assert new.history_versions(["a", "b"]) == store.history_versions(["a", "b"])
        assert new.item_changes(0) == store.item_changes(0)


def test_a_restore_does_not_bring_back_users_deleted_since(directory, tmp_path):
    users = [f"<user-{n}>" for n in range(20)]
    events = [*marked_events(random.Random(4), users, 4000), Event(users[0], "undated", None, "e")]
    with closing(open_store(directory)) as store:
        store.append(events)
        back_up(directory, tmp_path / "backup")
        for user in users[:10]:
            store.delete_user(user)
        store.set_note("model", "newer")
        with pytest.raises(StoreError, match="in use"):
            restore(tmp_path / "backup", directory, replace=True)
    with pytest.raises(StoreError, match="--replace"):
        restore(tmp_path / "backup", directory, replace=False)
    assert restore(tmp_path / "backup", directory, replace=True)["users_deleted_since"] == 10
    assert marked_users(directory) == set(users[10:])
    with closing(open_store(directory)) as store:
        assert {outcome.status for outcome in store.append(events).outcomes} == {
            Status.ERASED,
            Status.DUPLICATE,
        }
        assert store.note("model") == "newer"


def test_no_byte_of_a_deleted_event_stays_and_no_restore_brings_it_back(directory, tmp_path):
    events = [Event("u", f"<user-{n}>", n if n % 2 else None, f"e{n}") for n in range(6)]
    with closing(open_store(directory)) as store:
        store.append(events)
        back_up(directory, tmp_path / "backup")
        store.append([Event("u", "lost")] * 5)
        assert store.delete_events("u", ["e0", "e1"]) == (2, True)
        assert marked_users(directory) == (rest := {event.item_id for event in events[2:]})
    counts = restore(tmp_path / "backup", directory, replace=True)
    assert counts == {"users": 1, "events": 4, "users_deleted_since": 0, "events_deleted_since": 2}
    assert marked_users(directory) == rest
    with closing(open_store(directory)) as store:
        assert [outcome.status for outcome in store.append(events[:2]).outcomes] == [Status.ERASED] * 2
        assert store.history_versions(["u"])[0].seq > 11


def test_a_bad_backup_changes_nothing(directory, tmp_path):
    for place in (directory, tmp_path / "other"):
        with closing(open_store(place)) as store:
            store.append(marked_events(random.Random(5), [place.name], 500))
            store.delete_user("somebody")
    back_up(tmp_path / "other", tmp_path / "foreign")
    back_up(directory, tmp_path / "good")
    (tmp_path / "cut").write_bytes((tmp_path / "good").read_bytes()[:50_000])
    (tmp_path / "text").write_text("user,item\n" * 99)
    for name in ("foreign", "cut", "text", "missing"):
        with pytest.raises(StoreError, match=name):
            restore(tmp_path / name, directory, replace=True)
    with pytest.raises(StoreError, match="never replaces"):
        back_up(directory, tmp_path / "good")
    with closing(open_store(directory)) as store:
        assert len(store.history("store", 999)) == 500
