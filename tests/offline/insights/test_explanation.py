import json

import numpy as np
import pytest
from click.testing import CliRunner

from ckv import insights
from ckv_models.errors import InputError
from ckv_offline.insights.explanation import explain, part_edges, shapley_values
from click_harness import click_bundle
from offline_logs import at, histories_of

NOW = at(1000)
TRENDS = [f"trend-{number:02}" for number in range(12)]


def test_shapley_values_of_known_games():
    assert shapley_values(np.array([0, 0, 0, 0.25])) == [0.125, 0.125]  # Predicting an XOR needs both.
    gloves = np.array([c & 1 and c & 6 > 0 for c in range(8)], float)  # One left glove, and two right.
    assert shapley_values(gloves) == pytest.approx([2 / 3, 1 / 6, 1 / 6])
    assert shapley_values(np.array([7.0])) == []


def test_parts_cover_every_event_and_grow_with_age():
    assert part_edges(63, 6) == [0, 1, 3, 7, 15, 31, 63]
    for events in range(70):
        for parts in range(1, 11):
            sizes = np.diff(part_edges(events, parts))
            assert len(sizes) == min(events, parts) and sizes.sum() == events and (sizes > 0).all()


@pytest.mark.parametrize("place", [0, 5, 9, 11])
def test_a_planted_cause_ranks_first_and_contributions_add_up(collective, place):
    history = [*TRENDS[:place], "topic03-01", *TRENDS[place:]]
    result = explain(collective, histories_of({"u": history}), "u", "topic03-00", 6, NOW)
    parts = result["contributions"]
    assert "topic03-01" in parts[0]["item_ids"] and parts[0]["contribution"] > 0
    total = sum(part["contribution"] for part in parts)
    assert total == pytest.approx(result["score"] - result["last_item_score"], abs=1e-9)
    for part in parts:
        near, far = part["events_back"]
        assert part["item_ids"] == history[::-1][near : far + 1]


def test_one_known_event_leaves_nothing_to_share(collective):
    result = explain(collective, histories_of({"u": ["trend-00", "unknown"]}), "u", "trend-00", 6, NOW)
    assert (result["contributions"], result["difference"], result["filtered_as_seen"]) == ([], 0, True)


@pytest.mark.parametrize(
    ("user", "item", "message"),
    [
        ("u", "unknown", "does not know the item 'unknown'"),
        ("nobody", "trend-00", "no event that counts for the user 'nobody'"),
        ("stranger", "trend-00", "gets popular items"),
    ],
)
def test_what_cannot_be_explained_is_named(collective, user, item, message):
    with pytest.raises(InputError, match=message):
        explain(collective, histories_of({"u": TRENDS, "stranger": ["unknown"]}), user, item, 6, NOW)


def test_the_command_explains_as_of_a_time(collective, tmp_path):
    collective.save(tmp_path / "model")
    rows = (f"u,{item},{1_700_000_000 + second}" for second, item in enumerate(TRENDS))
    (tmp_path / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    line = f"{tmp_path}/model {tmp_path}/log.csv --user u --item topic03-00 --at 1700000003 --json"
    result = json.loads(CliRunner().invoke(insights.explain, line, catch_exceptions=False).stdout)
    assert result["last_item_id"] == "trend-03"
    assert sorted(part["item_ids"] for part in result["contributions"]) == [[item] for item in TRENDS[:3]]


@pytest.mark.parametrize("command", insights.COMMANDS, ids=lambda command: command.name)
def test_a_click_bundle_is_refused(command, tmp_path):
    click_bundle("twin").save(tmp_path / "model")
    flags = "--user u --item i" if command is insights.explain else ""
    with pytest.raises(InputError, match=f"ckv {command.name} needs a next-item model"):
        CliRunner().invoke(command, f"{tmp_path}/model log.csv {flags}", catch_exceptions=False)
