import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

import apsw
import pytest
from click.testing import CliRunner

from ckv.main import cli
from ckv_loadtest.bench.harness import collective
from ckv_loadtest.local_server import LocalServer
from ckv_models.config import ModelConfig
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from collectivekv import Client, Event


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("load")
    random_bundle(collective(ModelConfig(items=50, window=20))).save(home / "model")
    rows = (f"u{n % 6},item-{(n // 6 * 7 + n % 6) % 50},{1_700_000_000 + n}" for n in range(240))
    (home / "events.csv").write_text("user_id,item_id,timestamp\n" + "\n".join(rows))
    return home


@pytest.fixture(scope="module")
def server(home):
    with LocalServer(home / "model", home / "store") as server, Client(server.target) as client:
        client.ingest([Event(user_id="u0", item_id="item-1")])
        yield server


def arguments(home, target, duration):
    load = "--rate", "100", "--duration", str(duration), "--users", "10", "--timeout", "60"
    return ["loadtest", "--target", target, "--events", str(home / "events.csv"), *load]


def stored(home):
    with closing(
        apsw.Connection(str(home / "store" / "events.sqlite"), flags=apsw.SQLITE_OPEN_READONLY)
    ) as db:
        db.set_busy_timeout(10_000)
        return db.execute("SELECT (SELECT count(*) FROM users), (SELECT count(*) FROM events)").get


def test_synthetic_users_have_the_logs_lengths_and_the_servers_items(home, server):
    (home / "foreign.csv").write_text((home / "events.csv").read_text().replace("item-", "foreign-"))
    flags = [
        *arguments(home, server.target, 0.2),
        "--json",
        "--synthesize",
        "--events",
        str(home / "foreign.csv"),
    ]
    before, held = server.metric("ckv_events_total", status="accepted"), stored(home)
    unknown = server.metric("ckv_unknown_item_events_total")
    result = json.loads(CliRunner().invoke(cli, flags).stdout)
    assert server.metric("ckv_events_total", status="accepted") - before == 10 * 40 + result["requests"]
    assert (result["errors"], server.metric("ckv_unknown_item_events_total"), stored(home)) == (
        0,
        unknown,
        held,
    )
    assert "cannot have --skew" in CliRunner().invoke(cli, [*flags, "--skew", "1"]).output
    assert "needs items from the server" in str(CliRunner().invoke(cli, [*flags, "--k", "9999"]).exception)


@pytest.mark.parametrize("method", ["Recommend", "StreamRecommend"])
def test_a_run_stores_an_event_for_each_request_and_then_cleans_up(home, server, method):
    before = server.metric("ckv_events_total", status="accepted")
    flags = ["--json", "--skew", "1", "--report", str(home / "load.html")] + ["--stream"] * (
        method != "Recommend"
    )
    result = json.loads(CliRunner().invoke(cli, arguments(home, server.target, 0.5) + flags).stdout)
    assert result["errors"] == 0 and 0 < result["p50_ms"] <= result["p99_ms"] and result["achieved_rate"] > 0
    assert server.metric("ckv_events_total", status="accepted") - before == 10 * 40 + result["requests"]
    assert server.metric("ckv_requests_total", method=method, code="OK") >= result["requests"]
    assert stored(home) == (1, 1) and server.metric("ckv_cache_users") == 0
    assert server.target in (home / "load.html").read_text()


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_refused_requests_are_counted_by_status(home, server, flags):
    command = [*arguments(home, server.target, 0.2), "--json", "--k", "501", *flags]
    result = json.loads(CliRunner().invoke(cli, command).stdout)
    assert result["errors_by_code"] == {"INVALID_ARGUMENT": result["requests"]}
    assert result["achieved_rate"] == 0 and result["p99_ms"] is None


def test_replayed_quality_equals_the_evaluations(home, server):
    command = [
        "replay",
        str(home / "model"),
        str(home / "events.csv"),
        "--target",
        server.target,
        "--k",
        "45",
    ]
    result = json.loads(CliRunner().invoke(cli, [*command, "--json"], catch_exceptions=False).stdout)
    assert result["cases"] == 6 and result["served"] == result["offline"] and result["served"]["ndcg@45"] > 0
    assert stored(home) == (1, 1)


def test_a_terminated_run_cleans_up(home, server):
    process = subprocess.Popen([sys.executable, "-m", "ckv", *arguments(home, server.target, 120)])
    while stored(home)[1] < 410 and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 1
    assert stored(home) == (1, 1)


def test_no_server_is_a_clear_error(home):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        result = CliRunner().invoke(cli, arguments(home, f"127.0.0.1:{unlistening.getsockname()[1]}", 1))
    assert isinstance(result.exception, InputError) and "UNAVAILABLE" in str(result.exception)


@pytest.mark.long
def test_a_connection_for_each_worker_caches_each_user_once(home, tmp_path):
    with LocalServer(home / "model", tmp_path / "store", "--workers", "2") as server:
        for flags in ([], ["--stream"]):
            before = server.metric("ckv_cache_misses_total")
            command = [*arguments(home, server.target, 1), "--json", "--connections", "2", *flags]
            assert json.loads(CliRunner().invoke(cli, command).stdout)["errors"] == 0
            assert server.metric("ckv_cache_misses_total") - before == 10
