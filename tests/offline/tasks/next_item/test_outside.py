"""`ckv evaluate --against`."""

import math

import pandas as pd
import pytest
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.errors import InputError
from ckv_offline.files.recommendations import read_lists
from service_harness import ckv, small_bundle

START, USERS = 1_700_000_000, 40


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """User u has items u to u + 4, in turn."""
    monkeypatch.chdir(tmp_path)
    small_bundle().save(tmp_path / "model")
    rows = [(f"u{u}", f"item-{u + n}", START + n) for u in range(USERS) for n in range(5)]
    pd.DataFrame(rows, columns=["user", "item", "time"]).to_csv("events.csv", index=False)
    return lambda *flags: ckv("evaluate", "model", "events.csv", "--against", *flags)


def test_our_own_lists_tie_with_us(evaluate):
    frame = pd.read_csv("events.csv")
    frame[frame.time < START + 4].to_csv("past.csv", index=False)
    ckv("top-k", "model", "past.csv", "--k", 100, "--out", "top.parquet")
    result = evaluate("top.parquet", "--k", 100)
    assert result["against"] == result["model"] and result["model"]["hr@100"] > 0
    assert result["against_comparison"]["interval_95"] == [0, 0]


def test_lists_count_as_they_stand_and_what_is_unfair_is_told(evaluate):
    """A seen item is first, and the user's last item is third."""
    rows = [(f"u{u}", f"item-{u + n}", rank) for u in range(30) for n, rank in ((0, 1), (4, 3))]
    pd.DataFrame(rows, columns=["user_id", "item_id", "rank"]).to_csv("theirs.csv", index=False)
    result = evaluate("theirs.csv")
    found = result["against_comparison"]
    assert result["against"] == {"hr@10": 0.75, "ndcg@10": 0.375}
    assert result["new_to_user"]["against"]["ndcg@10"] == pytest.approx(0.75 / math.log2(3))
    assert found["difference"] == pytest.approx(result["model"]["ndcg@10"] - 0.375)
    assert found["verdict"] == "worse" and "first_cases" not in found
    assert [found[f"users_{n}"] for n in ("without_list", "with_short_list", "with_seen_items")] == [
        10,
        30,
        30,
    ]

    later = evaluate("theirs.csv", "--after", START + 2)
    assert (
        later["against"]["hr@10"] == 0.375 and later["against_comparison"]["first_cases"]["difference"] >= 0
    )
    text = (
        CliRunner().invoke(cli, f"evaluate model events.csv --against theirs.csv --after {START + 2}").stdout
    )
    assert "NDCG@10 against the other system: -0." in text and "first case alone" in text
    assert "10 users have no list" in text


def read(text, tmp_path):
    (tmp_path / "lists").write_text(text)
    return [column.tolist() for column in read_lists(tmp_path / "lists", ["7", "007"], ["a", "b"])]


@pytest.mark.parametrize(
    "text",
    [
        "user,item,rank\n007,b,3\n007,x,2\n007,a,1\n7,b,1\nother,a,1\n",
        "Lists\n\nRank;Item;User ID\n0;a;007\n1,0;x;007\n;;\n2;b;007\n9;a;007\nRank;Item;User ID\n0;b;7\n",
        "007\ta\t1\n007\tx\t2\n007\tb\t3\n7\tb\t1\n",
        "user,item,score\n007,b,-1\n007,a,9.5\n007,x,9.5\n7,b,0\n",
    ],
)
def test_lists_as_people_save_them(text, tmp_path):
    assert read(text, tmp_path) == [[0, 1, 1, 1], [1, 0, -1, 1], [0, 0, 1, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item\n7,a\n", "no rank column among user, item"),
        ("user,item,rank\n", "holds no recommendations"),
        (
            "user,item,rank\n7,a,1\n7,b,0.5\n",
            "row 2 of .* has '0.5' as its rank, which must be a whole number",
        ),
        ("user,item,rank\n7,,1\n", "row 1 of .* has no item"),
        ("user,item,rank\n7,a,1\n7,b,1\n", "gives '7' several items of rank 1"),
        (
            "user,item,rank\n7.0,a,1\n",
            "none of the test's users: it has ids such as '7.0', and the log such as '7'",
        ),
        ("user,item,rank\n7,A,1\n", "none of the test's items"),
    ],
)
def test_unclear_lists_are_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(text, tmp_path)
