"""Moving a store from SQLite to Valkey, and the store commands on Valkey."""

import json
from contextlib import closing

import apsw
import pytest
from click.testing import CliRunner

from ckv.main import cli
from ckv_store.base import open_store
from ckv_store.events import RESERVED_PREFIX, Event, ItemUpdate, Status, StoreError
from ckv_store.migrate import migrate
from ckv_store.valkey.keys import Layout
from valkey_harness import fresh

DELETED = [Event("gone", "a", 5, "dated"), Event("gone", "b", None, "undated"), Event("pruned", "a", 5, "e")]
DELETED += [Event("pruned", "b", 6), Event("back", "a", None, "e")]
USERS = [f"user-{n}" for n in range(30)]


def ckv(*arguments):
    result = CliRunner().invoke(cli, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def fill(directory):
    with closing(open_store(directory)) as store:
        assigned = (
            store.append([*DELETED, Event("pruned", "c"), Event("expired", "a", -9)]).outcomes[3].event_id
        )
        store.delete_user("gone"), store.delete_user("back"), store.delete_events("pruned", ["e", assigned])
        sum(store.expire(-1, 0))
        store.append(
            [Event(user, "é", 2**55, "future", "buy") for user in (*USERS, "back", f"{RESERVED_PREFIX}1")]
        )
        store.append([Event("long", str(n), 9999 - n // 2) for n in range(2300)])
        store.update_items([ItemUpdate("a", ("x",)), ItemUpdate("b", hidden=True)])
        store.set_note("model", "m")
        store.put_bundle("aa", b"weights")


def contents(store):
    users = sorted(store.user_ids())
    return {
        "histories": {user: store.history(user, 10**6) for user in users},
        "heads": store.history_versions(users),
        "erased": [store.erased_until(user) for user in ("gone", "back", "pruned", "expired", *USERS)],
        "shared": (store.item_changes(0)[1], store.note("model"), store.get_bundle("aa")),
    }


def test_a_store_moves_whole(directory, cluster):
    fill(directory)
    url = fresh(cluster.url, prefix="whole")
    with closing(open_store(directory)), pytest.raises(StoreError, match="stop its server"):
        migrate(directory, url)
    counts = ckv("store", "migrate", "--store", directory, "--to", url)
    assert (counts["users"], counts["events"], counts["items"], counts["models"]) == (34, 2333, 2, 1)
    with closing(open_store(directory)) as source, closing(open_store(url)) as target:
        assert contents(target) == contents(source)
        assert {outcome.status for outcome in target.append(DELETED).outcomes} == {Status.ERASED}
        later = [Event(user, "new", 7, "future") for user in ("expired", "pruned", "user-0")]
        assert target.append(later) == source.append(later)
        assert sum(target.expire(9000, 2**60)) == sum(source.expire(9000, 2**60)) > 300
        user = Layout("whole").user(target.mark("user-0"))
    node = next(node for node in cluster.nodes if node.ask("CLUSTER", "COUNTKEYSINSLOT", user.slot))
    [record] = node.ask("ZRANGE", user.key("events"), 0, -1)
    with closing(apsw.Connection(str(directory / "events.sqlite"))) as connection:
        times = connection.execute(
            "SELECT received, given_time FROM events WHERE event_type = 'buy' LIMIT 1"
        ).get
    assert (int.from_bytes(record[14:22]) - 2**62, int.from_bytes(record[22:30]) - 2**62) == times
    with pytest.raises(StoreError, match="already been moved"):
        migrate(directory, url)


def test_an_interrupted_move_resumes_even_if_the_source_was_used_meanwhile(directory, standalone):
    def interrupt(events):
        raise KeyboardInterrupt

    fill(directory)
    url = fresh(standalone.url)
    with pytest.raises(KeyboardInterrupt):
        migrate(directory, url, interrupt)  # Part way through the long history.
    with pytest.raises(StoreError, match="only partly"):
        open_store(url)
    with closing(open_store(directory)) as source:
        source.delete_user("user-0"), source.delete_user("long"), source.append([Event("user-1", "a")])
    assert migrate(directory, url)["users_already_there"] == 31
    with closing(open_store(directory)) as source, closing(open_store(url)) as target:
        assert contents(target) == contents(source)


def test_the_store_commands_work_on_valkey_or_say_what_to_do(directory, standalone, tmp_path):
    url = fresh(standalone.url)
    (tmp_path / "events.csv").write_text("user,item,timestamp\n007,a,1700000000\n7,b,1700000001\n")
    (tmp_path / "items.csv").write_text("item,hidden\na,true\n")
    assert ckv("ingest", tmp_path / "events.csv", "--store", url)["accepted"] == 2
    assert ckv("catalogue", "load", tmp_path / "items.csv", "--store", url)["hidden"] == 1
    assert ckv("store", "export", "--store", url, "--out", tmp_path / "out.csv") == {"users": 2, "events": 2}
    with closing(open_store(url)) as store:
        store.delete_events("7", [store.history("7", 1)[0].event_id])
    for file in ("events.csv", "out.csv"):
        counts = ckv("ingest", tmp_path / file, "--store", url)
        assert (counts["accepted"], counts["duplicates"], counts["erased"]) == (0, 1, 1)
    open_store(directory).close()
    for arguments, message in (
        (("backup", "--store", url, "--out", tmp_path / "backup"), "its own snapshots"),
        (("restore", tmp_path / "backup", "--store", url), "ckv store migrate"),
        (("migrate", "--store", directory, "--to", url), "another store"),
        (("migrate", "--store", directory, "--to", tmp_path), "--to must be"),
    ):
        with pytest.raises(StoreError, match=message):
            ckv("store", *arguments)
