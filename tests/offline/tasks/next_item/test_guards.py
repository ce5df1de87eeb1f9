"""What training does about outliers, retired items and a model that has learned nothing."""

from dataclasses import replace

import pytest
import torch

from ckv_models.errors import InputError
from ckv_offline.data.outliers import find_outliers
from ckv_offline.data.splits import split_of
from ckv_offline.pipeline import train_bundle
from ckv_offline.tasks.next_item.evaluation import evaluate
from ckv_offline.tasks.next_item.training import train
from ckv_offline.training.retirement import retire
from ckv_offline.training.settings import Settings
from offline_logs import BRIEF, CPU, TINY, histories_of, random_users, same_weights, shoppers

DAY = 86_400
RING = {f"u{u}": [f"i{(u + n) % 50}" for n in range(12)] for u in range(150)}


@pytest.mark.parametrize(
    "events, what",
    [
        (["i7"] * 10_000, "10,000 events of one item"),
        (["i7"] * 60, "60 events of one item"),
        ([("i7", 0)] * 5000 + [("i8", 4000)] * 5000, "5,000 events of one item"),
        ([f"crawled-{n}" for n in range(500)], "500 events"),
        ([f"i{n % 15}" for n in range(120)], "105 repeated events"),
    ],
    ids=["hammers", "nudges", "at-one-time", "crawls", "loops"],
)
def test_one_bot_changes_nothing_and_is_named(events, what, caplog):
    clean, log = train(histories_of(RING), BRIEF, CPU), histories_of(RING | {"bot": events})
    bundle = train(log, BRIEF, CPU)
    assert f"leaving out user 'bot' ({what})" in caplog.text
    assert same_weights(bundle, clean) and torch.equal(bundle.popularity, clean.popularity)
    assert (bundle.rules, bundle.config) == (clean.rules, clean.config)
    assert split_of(bundle, log).train.user_ids == [*RING]
    assert not evaluate(bundle, log, CPU)["trained_on_test"]


@pytest.mark.parametrize("users", [RING, shoppers(60)], ids=["sequences", "baskets"])
def test_nor_does_it_change_the_compressed_bundle(tmp_path, users):
    bot, settings = {"bot": [("i7", 0)] * 5000}, replace(BRIEF, epochs=1, split="time")
    clean, bundle = (
        train_bundle(histories_of(log), settings, CPU, tmp_path / "b") for log in (users, bot | users)
    )
    assert same_weights(bundle, clean) and torch.equal(bundle.fallback, clean.fallback)


def test_outliers_can_be_kept():
    bundle = train(
        histories_of(RING | {"bot": ["i7"] * 300}), replace(BRIEF, keep_outliers=True, history=0), CPU
    )
    assert bundle.rules.include_seen and bundle.popularity.max() > 300


def test_heavy_users_among_others_like_them_are_no_outliers():
    heavy = {f"fan-{n}": ["i7", "i8"] * (100 * n) for n in range(1, 9)}
    assert not find_outliers(histories_of(RING | heavy))
    assert not find_outliers(histories_of({"a": ["x"] * 9999, "b": ["y"]}))


def test_a_model_that_has_learned_nothing_says_so(caplog):
    def warnings(users, settings):
        caplog.clear()
        train(histories_of(users), settings, CPU)
        return " ".join(record.message for record in caplog.records if record.levelname == "WARNING")

    assert warnings(RING, replace(TINY, width=16)) == ""
    frozen = replace(BRIEF, learning_rate=1e-12, history=0)
    assert "weights are random" in warnings(RING, frozen)
    assert "too little to judge" in warnings({"only": list("abcdefg")}, BRIEF)
    one_favourite = {user: [*items, "hit", "last"] for user, items in random_users(100, 200).items()}
    one_favourite |= {f"fan-{n}": ["hit"] for n in range(50)}
    assert "and popularity alone gets" in warnings(one_favourite, frozen)


def shop(first_item, first_day):
    """Over twenty days, with 300 items."""
    return {
        f"u{first_day}-{u}": [
            (f"i{first_item + (u + n) % 300}", (first_day + 2 * n) * DAY) for n in range(11)
        ]
        for u in range(300)
    }


@pytest.mark.parametrize("history", [0, 16])
def test_a_warm_start_retires_items_and_keeps_the_others_weights(tmp_path, caplog, history):
    small = replace(BRIEF, layers=2, epochs=1, history=history)
    parent = train_bundle(histories_of(shop(0, 0)), small, CPU, tmp_path / "parent")
    wrong_clock = {"late": [("i299", 3000 * DAY)]}
    log = histories_of(shop(0, 0) | shop(100, 40) | wrong_clock)
    settings = Settings.load(None, parent, epochs=1, distill_epochs=1, retire_days=30)
    child = train_bundle(log, settings, CPU, tmp_path / "child", parent=parent)
    assert sorted(child.item_ids) == sorted(f"i{n}" for n in range(100, 400))
    assert child.training["warm_start"] == {"model_version": parent.version, "new_items": 100}

    index, reduced = retire(parent.item_index, parent, log, 30)
    rows = [parent.item_index[item] for item in index]
    assert reduced.item_ids == list(index) and len(rows) == 200
    assert torch.equal(reduced.model.item_vectors, parent.model.item_vectors[rows])

    assert retire(parent.item_index, parent, histories_of(shop(100, 40)), 30) == (parent.item_index, parent)
    assert "covers 20.0 days" in caplog.text
    with pytest.raises(InputError, match="leaves no item"):
        retire(parent.item_index, parent, histories_of(shop(500, 40)), 5)
