"""Deletion, retention and backups, through a running server."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import apsw
from click.testing import CliRunner

from ckv.main import cli
from ckv_store.base import open_store
from ckv_store.events import Event as Stored
from collectivekv import Event
from service_harness import Server, ckv, events_of, eventually, scored


def on_disk(store_path, text):
    return any(text.encode() in path.read_bytes() for path in store_path.glob("*.sqlite*"))


def saved_codes(store_path):
    with closing(apsw.Connection(str(store_path / "codes.sqlite"))) as connection:
        return connection.execute("SELECT count(*) FROM codes").get


def test_a_deleted_user_is_in_no_tier_whatever_was_in_flight(server, client, store_path, user):
    stop, replies = threading.Event(), []

    def retry_and_rebuild(thread):
        """Each late event forces a rebuild, whose codes are then on their way to the store."""
        while not stop.is_set():
            late = Event(item_id="item-1", time=5, event_id=f"{user}-{thread}-{len(replies)}")
            replies.append(client.recommend(user, events=[*history[:3], late]))

    history = [Event(item_id=f"item-{n}", event_id=f"{user}-{n}", event_type=user) for n in range(100)]
    client.recommend(user, events=history)
    eventually(lambda: saved_codes(store_path) == 1)
    assert on_disk(store_path, user)
    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(retry_and_rebuild, thread) for thread in range(4)]
        try:
            eventually(lambda: len(replies) > 20)
            assert ckv("user", "delete", user, "--target", server.target) == {"erasure_delayed": False}
            assert not on_disk(store_path, user)
            seen = len(replies)
            eventually(lambda: len(replies) > seen + 20)
        finally:
            stop.set()
    assert not any(future.exception() for future in running)
    assert replies[-1].source == "popular" and {o.status for o in replies[-1].outcomes} == {"erased"}
    time.sleep(1)  # For any write of codes that was waiting.
    assert (server.metric("ckv_cache_users"), saved_codes(store_path), on_disk(store_path, user)) == (
        0,
        0,
        False,
    )
    fresh = client.recommend(user, events=events_of([3]))
    assert scored(fresh) == scored(client.recommend(events=events_of([3])))


def test_single_events_can_be_deleted_from_the_command_line(server, client, user):
    client.ingest([Event(user_id=user, item_id=f"item-{n}", event_id=str(n)) for n in range(3)])
    assert ckv("user", "delete-events", user, 0, 2, 9, "--target", server.target)["deleted"] == 2
    assert [event.event_id for event in client.get_history(user).events] == ["1"]
    assert client.delete_user(user)


def test_the_reply_says_when_a_backup_delays_erasure(server, client, store_path, user):
    client.ingest(events_of([1], user))
    with closing(apsw.Connection(str(store_path / "events.sqlite"))) as backup, backup:
        backup.execute("SELECT count(*) FROM events").fetchall()
        assert not client.delete_user(user)
        assert client.recommend(user).source == "popular"
    eventually(lambda: not on_disk(store_path, user))
    assert server.metric("ckv_deletions_total", erasure="delayed") == 1


def test_a_backup_taken_while_serving_gives_the_same_answers(
    server, client, bundle_path, store_path, tmp_path, user
):
    before = client.recommend(user, events=events_of(range(50)))
    ckv("store", "backup", "--store", store_path, "--out", tmp_path / "backup")
    client.ingest(events_of([99], user))
    ckv("store", "restore", tmp_path / "backup", "--store", tmp_path / "restored")
    with Server(bundle_path, tmp_path / "restored") as restored:
        assert restored.client().recommend(user).item_ids == before.item_ids
        lines = CliRunner().invoke(cli, ["user", "history", user, "--target", restored.target]).stdout
    assert [json.loads(line)["item_id"] for line in lines.splitlines()] == [f"item-{n}" for n in range(50)]


def test_events_past_retention_stop_counting(bundle_path, tmp_path):
    day, now = 86_400_000_000, time.time_ns() // 1000
    with closing(open_store(tmp_path)) as store:
        store.append([Stored("u", f"item-{n}", now - (32 if n < 40 else 29) * day) for n in range(45)])
    with Server(bundle_path, tmp_path) as server:
        before = server.client().recommend("u")
    with Server(bundle_path, tmp_path, "--retention-days", 30) as server:
        eventually(lambda: server.metric("ckv_expired_events_total") == 40)
        client = server.client()
        assert (
            client.recommend("u").item_ids
            == client.recommend(events=events_of(range(40, 45))).item_ids
            != before.item_ids
        )
