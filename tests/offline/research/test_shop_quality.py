"""The benchmark of a live shop, on a synthetic log that stands in for its data sets."""

import json
from dataclasses import replace

import duckdb
import numpy as np
from click.testing import CliRunner

from ckv.main import cli
from ckv_offline.research.quality import suites
from ckv_offline.research.quality.new_items import WithoutATenth
from ckv_offline.research.quality.next_item_models import Subject
from ckv_offline.research.quality.shop import suite_of
from ckv_offline.training.settings import Settings
from offline_logs import START

DAY = 86_400
SETTINGS = Settings(width=16, window=8, epochs=1, distill_epochs=0, split="time", until=str(START + 14 * DAY))


def test_every_cell_is_measured_and_titles_find_the_held_out_items(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    events = [
        {
            "user_id": user,
            "item_id": f"{user % 20}-{item}",
            "time": START + 3 * n * DAY + user,
            "event_type": kind,
        }
        for user in range(200)
        for n, (item, kind) in enumerate(zip(rng.permutation(15), ["view", "buy", "buy"] * 3, strict=False))
    ]
    items = [
        {"item_id": f"{shelf}-{item}", "title": f"shelf{shelf} thing"}
        for shelf in range(20)
        for item in range(15)
    ]
    for folder in ("retailrocket", "beauty-titles"):
        (tmp_path / folder).mkdir()
        for name, rows in (("events", events), ("items", items)):
            (tmp_path / "rows.json").write_text(json.dumps(rows))
            duckdb.read_json(str(tmp_path / "rows.json")).write_parquet(
                str(tmp_path / folder / f"{name}.parquet")
            )
    suite = suite_of(
        Subject("retailrocket", "typed", replace(SETTINGS, target_types=["buy"])),
        [WithoutATenth("beauty-titles", "held", SETTINGS)],
        Subject("retailrocket", "weekly", SETTINGS),
        2,
    )
    monkeypatch.setattr(suites, "SUITES", (suite,))
    (tmp_path / "quality.md").write_text("".join(f"<!-- {name} -->\n<!-- end -->\n" for name in suite.tables))

    command = ["quality", tmp_path, "--out", tmp_path / "out", "--docs", tmp_path, "--json"]
    output = CliRunner().invoke(cli, list(map(str, command)), catch_exceptions=False).stdout
    types, new, weekly = (json.loads(output)[cell.name] for cell in suite.cells)

    assert types["target_types"] == ["buy"] and types["cases"] == 3 * 200
    assert 15 < new["new_items"] < 50 and new["items"] == 300
    assert min(new["among_new"][name]["ndcg@10"] for name in ("model", "matching")) > 0.6  # Chance is 0.15.
    assert new["rest"]["with"]["ndcg@10"] <= new["rest"]["without"]["ndcg@10"]
    first, second = weekly["weeks"]
    assert (
        weekly["keeps_codes"]
        and first["stale"] == first["refreshed"]
        and second["stale"] != second["refreshed"]
    )
    assert "Not measured" not in (tmp_path / "quality.md").read_text()
