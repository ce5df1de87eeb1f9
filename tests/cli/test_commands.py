"""The offline commands, called as a user would call them."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from click.testing import CliRunner

from ckv.main import cli, main
from ckv_loadtest.local_server import LocalServer
from ckv_models.bundle import Bundle
from ckv_models.rules import Rules
from ckv_offline.data.synthetic import write_synthetic_log
from collectivekv import Client
from offline_logs import START

CONFIG = "learning_rate = 0.01\nbatch_events = 256\ndropout = 0.0\nepochs = 10\ndistill_epochs = 1\n"
SHAPE = "--width 16 --layers 1 --window 8"
DAY_ONE, DAY_TWO = START + 11, START + 15


def ckv(line, status=0):
    result = CliRunner().invoke(cli, [*shlex.split(line), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Users walk a ring of items, and after day one a ring of new items. Disliked items are noise."""
    folder = tmp_path_factory.mktemp("commands")
    rows = ["user,item,rating,time"]
    for user in range(200):
        for step in range(20):
            rows.append(f"u{user},{'old' if step < 12 else 'new'}{(user + step) % 40},5,{START + step}")
        rows.append(f"u{user},old{user * 7 % 40},2,{START + 19}")
    (folder / "log.csv").write_text("\n".join(rows))
    (folder / "c.toml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        ckv(
            f"train log.csv --out old --keep-full old-full {SHAPE} --config c.toml"
            f" --min-label 4 --until {DAY_ONE}"
        )
        ckv(f"train log.csv --out new --warm-start old --config c.toml --until {DAY_TWO}")
        yield folder


def test_the_daily_retrain_learns_new_items_and_passes_the_gate(folder):
    old, new = Bundle.load(folder / "old"), Bundle.load(folder / "new")
    assert new.item_ids[:40] == old.item_ids and new.training["warm_start"]["new_items"] == 40
    assert new.rules == old.rules == Rules(label="rating", min_label=4)
    result = ckv("evaluate new log.csv --incumbent old --gate")
    assert (result["split"], result["cases"], result["unknown_targets"]) == ("time", 800, 0)
    assert result["comparison"]["incumbent_unknown_targets"] == 800 and result["incumbent"]["hr@10"] == 0
    assert result["model"]["hr@10"] > 0.8 and result["passed"]


def test_a_worse_bundle_fails_the_gate_with_its_own_status(folder):
    result = ckv(f"evaluate old log.csv --incumbent new --after {DAY_TWO} --gate", status=3)
    assert result["comparison"]["verdict"] == "worse" and not result["passed"]


def test_compress_reads_the_log_by_the_bundles_rule_and_split(folder):
    again = ckv("compress old-full log.csv --out again --config c.toml")
    expected = Bundle.load(folder / "old")
    assert Bundle.load(folder / "again").model.item_vectors.equal(expected.model.item_vectors)
    assert Rules.from_dict(again["rules"]) == expected.rules


def test_ingest_follows_the_rule_and_adds_nothing_twice(folder):
    flags = ("--bundle new", "--min-label 4", "--bundle new --keep-all")
    results = [ckv(f"ingest log.csv --store counted {chosen}") for chosen in flags]
    counts = [[result[key] for key in ("accepted", "duplicates", "skipped")] for result in results]
    assert counts == [[4000, 0, 200], [0, 4000, 200], [200, 4000, 0]]


def test_top_k_is_what_the_server_returns_from_a_store_of_all_rows(folder):
    ckv("ingest log.csv --store served --bundle new --keep-all")
    assert ckv("top-k new log.csv --out top.parquet --k 5")["rows"] == 1000
    lists = duckdb.sql(
        f"SELECT user_id, list(item_id ORDER BY rank), list(score ORDER BY rank) FROM '{folder}/top.parquet'"
        " GROUP BY 1"
    ).fetchall()
    with LocalServer(folder / "new", folder / "served") as server, Client(server.target) as client:
        replies = [client.recommend(user, 5) for user, _, _ in lists]
    same = [
        reply.item_ids == items and [item.score for item in reply.items] == pytest.approx(scores, abs=1e-3)
        for reply, (_, items, scores) in zip(replies, lists, strict=True)
    ]
    assert sum(same) >= 0.99 * 200  # Rounding may flip a near-tie in the router.


@pytest.mark.parametrize(
    "line, message",
    [
        ("train missing.csv --out x", "No such file"),
        ("train log.csv --out x --user-col who", "there is no column 'who'"),
        ("train log.csv --out x --width 9", "multiple of heads"),
        ("train log.csv --out x --epochs -1", "epochs must be above zero"),
        ("train log.csv --out x --until tomorrow", "until must be a time"),
        ("train log.csv --out x --config log.csv", "cannot read the config file"),
        ("train log.csv --out x --device tpu", "device must be"),
        ("train log.csv --out x --warm-start nowhere", "it does not exist"),
        ("train log.csv --out x --warm-start old --layers 3", "layers is 1"),
        ("train log.csv --out log.csv", "something other than a model bundle"),
        ("compress old log.csv --out x", "already compressed"),
        ("evaluate log.csv old", "is not a model bundle"),
        ("evaluate old log.csv --after 2050-01-01", "no event after"),
        ("top-k old log.csv --out log.csv", "the event file itself"),
        ("top-k old log.csv --out x/top.parquet", "cannot write to x"),
        ("ingest log.csv --store x --bundle nowhere", "is not a model bundle"),
        ("ingest c.toml --store x", "--header or --no-header|no header|no user column"),
    ],
)
def test_a_mistake_ends_in_one_line_and_leaves_nothing(folder, monkeypatch, line, message):
    monkeypatch.setattr(sys, "argv", ["ckv", *line.split()])
    with pytest.raises(SystemExit, match=f"^Error: .*({message}).*$"):
        main()
    assert not Path("x").exists()


def test_a_real_process_prints_the_summary_first_and_no_traceback(folder):
    def ingest(*flags):
        command = [sys.executable, "-m", "ckv", "ingest", "log.csv", "--store", "real", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    good, bad = ingest("--json"), ingest("--time-col", "item")
    notice, summary = good.stderr.split("\n", 1)
    assert notice.endswith("a new, empty one was made there")
    assert summary.startswith("read 4,200 events of 200 users and 80 items")
    assert json.loads(good.stdout)["read"]["columns"] == {"user": "user", "item": "item", "time": "time"}
    assert (bad.returncode, bad.stdout, len(bad.stderr.splitlines())) == (1, "", 1)


def test_training_and_evaluation_import_no_research_code(tmp_path):
    write_synthetic_log(tmp_path / "log.csv", 30)
    script = """
import sys
from ckv.main import cli
for command in ("train log.csv --width 8 --epochs 1 --out model", "evaluate model log.csv"):
    cli(command.split(), standalone_mode=False)
print([name for name in sys.modules if name.startswith(("ckv_offline.research", "ckv_offline.pipeline"))])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "['ckv_offline.pipeline']", done.stderr
