"""What is particular to Valkey: its URL, safety, memory, acknowledgements and shards."""

import shutil
import signal
import subprocess
import threading
from collections import Counter
from contextlib import closing

import pytest

from ckv_store.base import open_store
from ckv_store.events import Event, Known, SavedCodes, Status, StoreError
from ckv_store.valkey.address import Ack, parse
from ckv_store.valkey.keys import Layout
from ckv_store.valkey.node import Node
from valkey_harness import Valkey, fresh, until, works

SECRET = "s3cret/p@ss"
USERS = [f"user-{n}" for n in range(60)]


def refusal(url, **options):
    with pytest.raises(StoreError) as caught:
        open_store(url, **options).close()
    assert "s3cret" not in repr(caught.value)
    return str(caught.value)


def test_a_url_gives_every_setting(monkeypatch):
    monkeypatch.setenv("CKV_STORE_PASSWORD", "other")
    address = parse(f"VALKEYS://ann:{SECRET}%3F@a.example,[::1]:7000/3?ack=disks&min_replicas=2&timeout=0.5")
    assert (address.seeds, address.tls, address.database) == ((("a.example", 6379), ("::1", 7000)), True, 3)
    assert (address.username, address.password) == ("ann", f"{SECRET}?") and "s3cret" not in repr(address)
    assert (address.ack, address.min_replicas, address.timeout) == (Ack.DISKS, 2, 0.5)
    assert parse("valkey://host").password == "other"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("valkey:/:s3cret@HOST", "must have the form"),
        ("valkey://:s3cret?x@HOST", "percent-encoded"),
        ("valkey://:s3cret@127.0.0.1:99999", "must have the form"),
        ("valkey://s3cret@HOST", "a user but no password"),
        ("redis://:s3cret@HOST", "a directory, or a valkey://"),
        ("valkey://HOST?s3cret", "not one of ack,"),
        ("valkey://HOST?ack=s3cret", "primary, replicas or disks"),
        ("valkey://HOST?prefix={a}", "prefix"),
        ("valkey://HOST?timeout=0", "timeout"),
        ("valkey://HOST?min_replicas=1", "needs ack="),
        ("valkey://HOST?tls_ca=ca.pem", "must begin valkeys://"),
        ("valkeys://HOST?tls_ca=missing.pem", "tls_ca in the store's URL: No such file"),
        ("valkey://HOST,HOST", "not in a cluster"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(standalone, url, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(url.replace("HOST", f"127.0.0.1:{standalone.port}"))
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_and_a_password(tmp_path, monkeypatch):
    for name in ("ours", "stranger"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    cert, key = tmp_path / "ours.crt", tmp_path / "ours.key"
    files = {"tls_cert_file": cert, "tls_key_file": key, "tls_ca_cert_file": cert}
    with Valkey(tls=True, requirepass=SECRET, **files) as server:
        url = fresh(server.url, tls_ca=cert, tls_cert=cert, tls_key=key)
        assert "password" in refusal(url) and "password" in refusal(url.replace("://", "://:s3cret@"))
        monkeypatch.setenv("CKV_STORE_PASSWORD", SECRET)
        with closing(open_store(url)) as store:
            assert store.append([Event("u", "a")]).outcomes[0].status == Status.ACCEPTED
        assert "certificate verify failed" in refusal(url.replace("ours.crt", "stranger.crt", 1))
        assert "mismatch" in refusal(url.replace("127.0.0.1", "localhost"))
        assert "cannot use Valkey" in refusal(fresh(server.url.replace("valkeys", "valkey")))


@pytest.mark.parametrize(
    ("setting", "message", "override"),
    [
        ({"maxmemory_policy": "allkeys-lru"}, "evicts keys", "allow_eviction"),
        ({"appendonly": "no"}, "does not persist", "allow_no_aof"),
    ],
)
def test_a_valkey_that_could_lose_events_needs_an_override(setting, message, override):
    with Valkey(**setting) as server:
        assert message in (text := refusal(fresh(server.url))) and f"{override}=true" in text
        for option in (override, "allow_unsafe"):
            open_store(fresh(server.url, **{option: "true"})).close()


def test_the_header_guards_the_format_and_the_key(standalone):
    url, header = fresh(standalone.url, prefix="guarded"), "guarded:{shared}:header"
    assert "holds no store" in refusal(url, create=False)
    with closing(open_store(url)) as store:
        store.append([Event("u", "a")])
        standalone.ask("DEL", header)
        until(lambda: standalone.ask("EXISTS", header))
        standalone.ask("HSET", header, "key", "another")
        until(lambda: not works(lambda: store.history_versions(["u"])))
        assert not works(store.ping)
    standalone.ask("HSET", header, "version", 99)
    assert "format version 99" in refusal(url)
    standalone.ask("DEL", header)
    assert "has lost guarded:{shared}:header" in refusal(url)


def test_the_stored_format_is_the_documented_one(standalone):
    """Released stores hold these names and bytes, so a change here needs a migration."""
    standalone.ask("HSET", "fixed:{shared}:header", "version", 1, "key", "k" * 32, "state", "ready")
    with closing(open_store(fresh(standalone.url, prefix="fixed"))) as store:
        head = store.append([Event("u", "item", 258, "e", "buy")]).advances["u"].after
        store.delete_events("u", ["gone"])
    stem = "fixed:{5073}:"
    [record] = standalone.ask("ZRANGE", f"{stem}d3ce77e28f739830e0dfed4b55ad20a4:events", 0, -1)
    assert record[:14].hex() == "4000000000000102" + "000000000001"
    assert (
        record[22:] == record[:8] + b"item\xffbuy\xffe"
        and head.digest.hex() == "f1b8b95d88b0a6bc4bf992f181638360"
    )
    assert sorted(standalone.ask("HKEYS", f"{stem}tombstones")) == [
        b"d3ce272db525640aeefcdac87672e7bf",
        b"d3ce77e28f739830e0dfed4b55ad20a4",
    ]


def test_deleted_bytes_leave_the_files_at_the_next_rewrite():
    def on_disk():
        """All but the manifest, which holds only these files' names, and is replaced as we read."""
        files = [path for path in server.directory.glob("appendonlydir/*") if path.suffix != ".manifest"]
        return any(b"<secret>" in path.read_bytes() for path in files)

    with (
        Valkey(rdbcompression="no", appendfsync="always") as server,
        closing(open_store(fresh(server.url))) as store,
    ):
        store.append([Event("<secret>", "a"), Event("u", "<secret>", None, "<secret>"), Event("u", "a")])
        store.save_codes([SavedCodes("u", 2, "m", b"<secret>")], 1 << 20)
        assert not store.delete_user("<secret>") and store.delete_events("u", ["<secret>"]) == (1, False)
        assert on_disk()
        server.ask("BGREWRITEAOF")
        until(lambda: len(list(server.directory.glob("appendonlydir/*.1.*"))) == 0)
        assert not on_disk()


def test_saved_codes_expire_and_give_way_to_events():
    def saved():
        return sum(codes is not None for codes in store.load_codes(USERS, "m"))

    with Valkey(maxmemory="12mb") as server, closing(open_store(fresh(server.url, codes_ttl=500))) as store:
        store.append([Event(user, "a") for user in USERS])
        for user in USERS:
            store.save_codes([SavedCodes(user, 1, "m", bytes(200_000))], 1 << 40)
        assert 20 < saved() < 45
        assert 0 < server.ask("TTL", server.ask("KEYS", "*:codes")[0]) <= 500
        stored = 0
        while works(lambda: store.append([Event("u", "x" * 50_000)] * 4)):
            stored += 4
        assert saved() == 0 and stored * 50_000 > 7e6
        server.ask("CONFIG", "SET", "maxmemory", "7mb")  # At the very edge, a freed buffer could let one in.
        result = store.exchange([Event("u", "x" * 50_000)], {"user-0": Known(0, 1)})
        assert "is full" in str(result.failures["u"]) and result.advances["user-0"].earlier
        store.ping()
        store.delete_user("u")
        until(lambda: works(lambda: store.append([Event("v", "a")])))


@pytest.mark.parametrize("ack", ["replicas", "disks"])
@pytest.mark.long
def test_a_write_that_a_replica_lacks_is_not_acknowledged_even_as_a_duplicate(ack):
    event = Event("u", "a", None, "e")
    with Valkey(appendfsync="always") as primary, Valkey(appendfsync="always") as replica:
        url = fresh(primary.url, ack=ack, min_replicas=1, timeout=1)
        assert "0 of 1 replicas" in refusal(url)
        replica.ask("REPLICAOF", "127.0.0.1", primary.port)
        until(primary.has_replica)
        assert "is a replica" in refusal(fresh(replica.url))
        with closing(open_store(url)) as first, closing(open_store(url)) as second:
            until(lambda: works(lambda: second.append([Event("v", "a")])))
            replica.process.send_signal(signal.SIGSTOP)
            for store in (first, second):
                result = store.exchange([event], {"v": Known(0, 0)})
                assert "0 of 1 replicas" in str(result.failures["u"]) and list(result.advances) == ["v"]
            replica.process.send_signal(signal.SIGCONT)
            until(lambda: works(lambda: second.append([event])))
            assert len(first.history("u", 9)) == 1


def test_a_batch_costs_one_round_trip_for_each_shard(cluster, monkeypatch):
    trips, begin = Counter(), Node._begin

    def counted(node, commands, **options):
        trips[node.place[1]] += threading.current_thread() is threading.main_thread()
        return begin(node, commands, **options)

    with closing(open_store(fresh(cluster.url, ack="replicas"))) as store:
        store.exchange(
            [Event(user, "a") for user in USERS], {f"{u}?": Known(0, 0) for u in USERS}
        )  # Loads scripts.
        monkeypatch.setattr(Node, "_begin", counted)
        result = store.exchange([Event(user, "b") for user in USERS[::2]], dict.fromkeys(USERS, Known(0, 5)))
        assert all(advance.earlier for advance in result.advances.values())
        assert trips == {node.port: 1 for node in cluster.primaries}
        store.load_codes(USERS, "m")
        assert trips == {node.port: 2 for node in cluster.primaries}


def test_a_shard_that_hangs_fails_only_its_own_users(cluster):
    url, events = fresh(cluster.url), [Event(user, "a", None, "e") for user in USERS]
    open_store(url).close()
    with closing(open_store(url.replace("timeout=30", "timeout=1"))) as store:
        cluster.nodes[1].process.send_signal(signal.SIGSTOP)
        try:
            result = store.exchange(events, {})
            store.ping()
        finally:
            cluster.nodes[1].process.send_signal(signal.SIGCONT)
        assert {str(error) for error in result.failures.values()} == {
            f"Valkey at 127.0.0.1:{cluster.nodes[1].port} did not answer within 1 s"
        }
        assert [outcome is None for outcome in result.outcomes] == [user in result.failures for user in USERS]
        assert 0 < len(result.failures) < 40
        until(lambda: works(lambda: store.append(events)))
        assert {head.seq for head in store.history_versions(USERS)} == {1}


def test_a_user_is_followed_while_their_slot_moves(cluster):
    with closing(open_store(fresh(cluster.url, prefix="moving"))) as store:
        store.append([Event("u", "a")])
        slot = Layout("moving").partition(store.mark("u")).slot
        source = next(node for node in cluster.nodes if node.ask("CLUSTER", "COUNTKEYSINSLOT", slot))
        target = next(node for node in cluster.nodes if node is not source)
        source_id, target_id = (node.ask("CLUSTER", "MYID") for node in (source, target))
        target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        keys = source.ask("CLUSTER", "GETKEYSINSLOT", slot, 1000)
        source.ask("MIGRATE", "127.0.0.1", target.port, "", 0, 30_000, "KEYS", *keys)
        assert len(store.history("u", 9)) == 1
        assert "TRYAGAIN" in str(store.exchange([Event("u", "b")], {}).failures["u"])
        for node in (target, source):
            node.ask("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        target.ask("SCRIPT", "FLUSH")
        assert store.append([Event("u", "b")]).advances["u"].after.seq == 2
