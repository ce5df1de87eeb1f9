"""The benchmark of logs with repeats, on synthetic logs that stand in for its data sets."""

import json

import duckdb
import pytest
import torch
from click.testing import CliRunner

from ckv.main import cli
from ckv_offline.research.quality import suites
from ckv_offline.research.quality.next_item_models import Subject
from ckv_offline.research.quality.repeats import LowBits, suite_of
from ckv_offline.research.quality.repeats_tables import TABLES
from ckv_offline.training.settings import Settings
from offline_logs import shoppers

SETTINGS = Settings(width=16, window=8, epochs=1, distill_epochs=0)


def test_every_cell_is_measured_and_the_rivals_take_no_more_bytes(tmp_path, monkeypatch):
    rows = [(user, *event) for user, events in shoppers(40, items=40).items() for event in events]
    for name, apart in (("online-retail", 0), ("lastfm-100", 60)):
        (tmp_path / name).mkdir()
        events = [
            {"user_id": user, "item_id": item, "time": 10**9 + time + n % 30 * apart, "event_type": "buy"}
            for n, (user, item, time) in enumerate(rows)
        ]
        (tmp_path / "log.json").write_text(json.dumps(events))
        duckdb.read_json(str(tmp_path / "log.json")).write_parquet(str(tmp_path / name / "events.parquet"))
    (tmp_path / "quality.md").write_text("".join(f"<!-- {name} -->\n<!-- end -->\n" for name in TABLES))
    suite = suite_of(*(Subject(name, "default", SETTINGS) for name in ("online-retail", "lastfm-100")), (32,))
    monkeypatch.setattr(suites, "SUITES", (suite,))

    command = ["quality", tmp_path, "--out", tmp_path / "out", "--docs", tmp_path, "--json"]
    results = json.loads(CliRunner().invoke(cli, list(map(str, command)), catch_exceptions=False).stdout)

    assert results.keys() == {cell.name for cell in suite.cells}
    ours = results["repeats/lastfm-100/window-32/collective"]
    for name in ("short-full", "2-bits", "1-bit"):
        rival = results[f"repeats/lastfm-100/default/{name}"]
        assert rival["history"] == ours["history"] == 32
        assert 0 < rival["window"] * rival["bytes_per_event"] <= ours["window"] * ours["bytes_per_event"]
    page = (tmp_path / "quality.md").read_text()
    assert f"**{results['repeats/online-retail/default/collective']['model']['ndcg@10']:.4f}**" in page
    assert f"{results['repeats/lastfm-100/default/1-bit']['model']['ndcg@10']:.4f}" in page


@pytest.mark.parametrize(("bits", "error"), [(1, 0.3634), (2, 0.1175)])
def test_the_quantised_rivals_reach_the_least_error_for_normal_values(bits, error):
    spread = torch.linspace(0.1, 9, 256)
    values = torch.randn(2000, 256, generator=torch.Generator().manual_seed(0)) * spread + 5
    found = ((LowBits(bits, values)(values) - values) / spread).square().mean()
    assert found == pytest.approx(error, rel=0.02)
