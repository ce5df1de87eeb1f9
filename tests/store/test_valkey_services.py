"""Valkey and Redis as they are really run: restricted, restarting, short of disk, or wiped."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import valkey

from ckv_loadtest.local_valkey import free_port
from ckv_store.base import open_store
from ckv_store.events import Event, ItemUpdate, SavedCodes, StoreError
from ckv_store.valkey.errors import Wiped
from ckv_store.valkey.replicas import Replicas
from valkey_harness import Valkey, fresh, until, works

USERS = [f"user-{n}" for n in range(30)]
GRANTS = "~ckv:* +@all -@dangerous +info +config|get"


def replica_of(primary, **settings):
    replica = Valkey(**settings)
    replica.ask("REPLICAOF", "127.0.0.1", primary.port)
    until(primary.has_replica)
    return replica


def use_fully(url):
    with closing(open_store(url)) as store:
        store.append([Event(user, "a", None, "e") for user in USERS])
        store.save_codes([SavedCodes(user, 1, "m", b"codes") for user in USERS], 1 << 20)
        assert store.load_codes(USERS, "m") == [b"codes"] * len(USERS)
        store.update_items([ItemUpdate("a", None, True)])
        store.put_bundle("v", b"bytes")
        store.delete_user(USERS[0])
        assert store.delete_events(USERS[1], ["e"])[0] == 1
        assert sorted(store.user_ids()) == sorted(USERS[2:])
        store.ping()


@pytest.mark.parametrize("appendfsync", ["everysec", "no"])
def test_ack_disks_needs_every_write_synced(appendfsync, caplog):
    with Valkey(appendfsync=appendfsync) as server:
        with pytest.raises(StoreError, match=f"has appendfsync {appendfsync}.*set appendfsync always"):
            open_store(fresh(server.url, ack="disks"))
        open_store(fresh(server.url, ack="replicas")).close()
        assert "appendfsync" not in caplog.text
        server.ask("CONFIG", "SET", "appendfsync", "everysec")  # Under `no`, nothing is ever confirmed.
        open_store(fresh(server.url, ack="disks", allow_unsafe="true")).close()
        assert "holds only under appendfsync always" in caplog.text


def test_ack_disks_stops_acknowledging_when_a_running_server_stops_syncing():
    with Valkey(appendfsync="always") as server, closing(open_store(fresh(server.url, ack="disks"))) as store:
        store.append([Event("u", "a")])
        server.ask("CONFIG", "SET", "appendfsync", "everysec")
        until(lambda: not works(store.ping))
        with pytest.raises(StoreError, match="set appendfsync always"):
            store.append([Event("u", "a")])
        server.ask("CONFIG", "SET", "appendfsync", "always")
        until(lambda: works(lambda: store.append([Event("u", "a")])))


def test_ack_disks_checks_a_standalone_servers_replica_too():
    with (
        Valkey(appendfsync="always") as primary,
        replica_of(primary) as replica,
        pytest.raises(StoreError, match=f"{replica.port} has appendfsync everysec"),
    ):
        until(lambda: replica.info("persistence")["aof_enabled"] == "1")
        open_store(fresh(primary.url, ack="disks"))


def test_ack_disks_warns_once_where_the_setting_cannot_be_read(caplog):
    with Valkey(appendfsync="always") as server:
        server.ask("ACL", "SETUSER", "default", "-config")
        use_fully(fresh(server.url, ack="disks"))
    assert caplog.text.count("does not answer CONFIG GET appendfsync") == 1


def test_a_server_without_an_aof_can_be_allowed_and_still_may_not_evict():
    with Valkey(appendonly="no") as server:
        use_fully(url := fresh(server.url, allow_no_aof="true"))
        with pytest.raises(StoreError, match="use ack=replicas"):
            open_store(f"{url}&ack=disks")
        server.ask("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
        with pytest.raises(StoreError, match="evicts keys"):
            open_store(url)


def test_a_server_whose_disk_has_failed_is_still_read():
    with Valkey() as server, closing(open_store(url := fresh(server.url))) as store:
        store.append([Event("u", "a")])
        server.fail_to_save()
        with pytest.raises(StoreError, match="MISCONF"):
            store.append([Event("u", "b")])
        with closing(open_store(url)) as started_later:
            for each in (store, started_later):
                each.ping()
                assert each.history_versions(["u"])[0].seq == len(each.history("u", 9)) == 1


@pytest.mark.parametrize("kind", ["standalone", "cluster"])
def test_the_documented_grants_are_enough_and_a_refusal_names_them(kind, request):
    servers = request.getfixturevalue(kind)
    url = fresh(servers.url.replace("://", "://app:word@"), prefix="ckv", ack="replicas")

    def grant(rules):
        for node in getattr(servers, "nodes", [servers]):
            node.ask("ACL", "SETUSER", "app", "reset", "on", ">word", *rules.split())

    grant("~ckv:* +@all -@dangerous")
    with pytest.raises(StoreError) as caught:
        open_store(url)
    assert str(caught.value).endswith(GRANTS)
    grant(GRANTS)
    use_fully(url)


def test_a_tls_cluster_that_gives_addresses_works_once_the_errors_advice_is_followed(tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=ours"
    command += " -addext subjectAltName=DNS:localhost -keyout key -out cert"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    cert, plain = tmp_path / "cert", free_port()
    tls = {"tls_cert_file": cert, "tls_key_file": tmp_path / "key", "tls_ca_cert_file": cert}
    cluster = {"cluster_enabled": "yes", "cluster_port": free_port(), "cluster_announce_ip": "127.0.0.1"}
    with (
        Valkey(tls=True, port=plain, tls_auth_clients="no", **tls, **cluster) as server,
        closing(valkey.Valkey("127.0.0.1", plain)) as admin,
    ):
        admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16_383)
        until(lambda: b"cluster_state:ok" in admin.execute_command("CLUSTER", "INFO"))
        url = fresh(f"valkeys://localhost:{server.port}", tls_ca=cert)
        with pytest.raises(StoreError, match=r"cluster-announce-hostname.*cluster-preferred-endpoint-type"):
            open_store(url)
        admin.config_set("cluster-announce-hostname", "localhost")
        admin.config_set("cluster-preferred-endpoint-type", "hostname")
        use_fully(url)


def test_a_start_waits_for_a_server_that_is_loading(caplog):
    def is_loading():
        return works(server.info, valkey.ConnectionError) and server.info("persistence")["loading"] == "1"

    slowly = {"key_load_delay": 20_000, "loading_process_events_interval_bytes": 1024}
    with Valkey(rdbcompression="no", **slowly) as server, ThreadPoolExecutor(2) as pool:
        with closing(open_store(url := fresh(server.url))) as store:
            store.append([Event(f"user-{n}", "a" * 1024) for n in range(1000)])
        server.ask("BGREWRITEAOF")
        until(lambda: not list(server.directory.glob("appendonlydir/*.1.*")))
        server.kill()
        pool.submit(server.start)
        until(is_loading)
        opening = pool.submit(open_store, url)
        until(lambda: "is still loading its data; waiting" in caplog.text or opening.done())
        server.ask("CONFIG", "SET", "key-load-delay", 0)
        with closing(opening.result()) as store:
            assert len(store.history("user-999", 9)) == 1


@pytest.mark.long
def test_a_frozen_replica_is_left_out_long_before_valkey_drops_it():
    with Valkey(repl_timeout=3600) as primary, replica_of(primary) as replica:
        open_store(url := fresh(primary.url, ack="replicas")).close()
        url = url.replace("timeout=30", "timeout=1")
        with closing(open_store(url)) as store, closing(open_store(f"{url}&min_replicas=1")) as strict:
            replica.process.send_signal(signal.SIGSTOP)
            until(lambda: works(lambda: store.delete_user("u")))
            assert primary.has_replica() and not works(lambda: strict.delete_user("u"))


def test_replicas_are_waited_for_in_full_again_once_they_have_caught_up():
    def hears(offset, lag, primary=100):
        line = f"ip=127.0.0.1,port=1,state=online,offset={offset},lag={lag}"
        replicas.update({"slave0": line, "master_repl_offset": str(primary)})
        return replicas.needed, replicas.lagging

    replicas = Replicas(0)
    assert hears(100, 0) == hears(100, 9) == hears(100, 0, primary=200) == (1, False)
    replicas.lagging = True
    assert hears(100, 1, primary=200) == (1, True)
    assert hears(200, 0, primary=300) == (1, False)
    assert [hears(200, 3)[0], hears(200, 4)[0], hears(300, 0)[0]] == [1, 0, 1]


@pytest.mark.parametrize("kind", ["standalone", "cluster"])
def test_every_process_notices_a_wiped_server_once(kind, request, caplog):
    servers = request.getfixturevalue(kind)
    nodes, url = getattr(servers, "nodes", [servers]), fresh(servers.url, prefix="wiped")
    with ExitStack() as stack:
        stores = [stack.enter_context(closing(open_store(url))) for _ in range(2)]
        until(lambda: all(len(store._losses._witnesses) == len(nodes) for store in stores))
        assert all(works(store.ping) for store in stores) and "lost its data" not in caplog.text
        node = min(nodes, key=lambda node: node.ask("KEYS", "wiped:*header"))  # In a cluster, not its shard.
        node.ask("FLUSHALL")
        for store in stores:
            until(lambda store=store: not works(store.ping, Wiped))
            store.ping()
    assert f"{node.port} lost its data" in caplog.text
