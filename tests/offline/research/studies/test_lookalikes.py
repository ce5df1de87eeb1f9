"""Planted groups are found and left out, and honest users who happen to be alike are not."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.bundle import Bundle
from ckv_offline.data import lookalikes
from ckv_offline.data.lookalikes import find_lookalikes
from ckv_offline.data.splits import split_of
from ckv_offline.files.event_file import read_histories
from ckv_offline.research.studies.lookalikes import exact_duplicates
from ckv_offline.tasks.next_item.compression import distiller
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings
from offline_logs import histories_of

ITEMS = 600


def honest(users=400, skew=0.7):
    rng, appeal = np.random.default_rng(0), np.arange(1, ITEMS + 1) ** -skew
    draws = (rng.choice(ITEMS, rng.integers(3, 30), False, appeal / appeal.sum()) for _ in range(users))
    return {f"user{user}": list(items) for user, items in enumerate(draws)}


def shills(name="shill", count=12, seed=1):
    """No two are the same: each has 23 of the group's 24 items and one more, in its own order."""
    rng = np.random.default_rng(seed)
    shared = rng.choice(ITEMS, 24, replace=False)
    rows = ([*rng.permutation(shared)[1:], rng.integers(ITEMS)] for _ in range(count))
    return {f"{name}{n}": row for n, row in enumerate(rows)}


def log_of(users):
    return histories_of({user: [f"item{item}" for item in items] for user, items in users.items()})


def found_in(users):
    log = log_of(users)
    return [{log.user_ids[user] for user in group} for group in find_lookalikes(log)]


@pytest.mark.parametrize("skew", [0.0, 0.7])
def test_planted_groups_are_found_where_exact_duplicates_find_none(skew):
    large, small = shills(), shills("bot", 6, seed=2)
    assert found_in(users := honest(skew=skew) | small | large) == [set(large), set(small)]
    assert not {*(log_of(users).user_ids[user] for user in exact_duplicates(log_of(users)))} & {
        *large,
        *small,
    }
    assert found_in(honest(skew=skew)) == []


@pytest.mark.parametrize("history", [[590], range(500, 509), range(12), range(25), range(ITEMS - 50)])
def test_users_who_share_a_short_or_a_popular_history_are_honest(history):
    users = honest() | {f"fan{n}": list(history) for n in range(20)}
    assert found_in(users) == []
    assert len(exact_duplicates(log_of(users))) >= 19


def test_a_series_is_honest_if_other_users_watch_it_too():
    series = list(range(1000, 1015))
    fans = {f"fan{n}": series for n in range(10)}
    others = {f"also{n}": [*items, *series] for n, items in enumerate(honest(60).values()) if len(items) > 24}
    assert found_in(honest() | fans) == [set(fans)]
    assert found_in(honest() | others | fans) == []


def test_nobody_is_left_out_of_a_log_in_which_most_are_alike():
    assert found_in(honest(50) | {f"copy{n}": range(500, 530) for n in range(60)}) == []
    assert found_in({"alone": [1]}) == []


def test_a_large_group_costs_comparisons_in_proportion_to_its_size(monkeypatch):
    links, original = [], lookalikes._links
    monkeypatch.setattr(lookalikes, "_links", lambda *given: links.append(original(*given)) or links[-1])
    assert found_in(honest(1100) | (farm := shills(count=1000))) == [set(farm)]
    assert links[0].shape[1] < 16 * len(farm)


def test_the_plan_leaves_them_out_of_training_and_of_distillation(tmp_path):
    def ckv(*arguments):
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output

    users, events, plan = honest(150) | shills(), tmp_path / "events.csv", tmp_path / "study" / "plan.json"
    for user in shills():
        users[user].insert(5, "pushed")
    with open(events, "w", newline="") as file:
        csv.writer(file).writerows([("user_id", "item_id"), *((u, x) for u in users for x in users[u])])
    train = ("train", events, "--kv", "full", "--width", 8, "--layers", 1, "--window", 8, "--epochs", 1)
    ckv(*train, "--out", tmp_path / "full")
    ckv("study", tmp_path / "full", events, "--out", plan.parent, "--only", "lookalikes", "--sample", 1000)
    entry = json.loads((plan.parent / "results.json").read_text())["studies"]["lookalikes"]
    assert entry["outcome"] == "setting" and entry["figures"]["groups"] == [sorted(shills())]
    assert "shill" not in plan.read_text() + (plan.parent / "report.html").read_text()

    ckv(*train, "--out", tmp_path / "clean", "--plan", plan)
    full, clean, log = Bundle.load(tmp_path / "full"), Bundle.load(tmp_path / "clean"), read_histories(events)
    assert "pushed" in full.item_ids and "pushed" not in clean.item_ids
    assert {*split_of(clean, log).train.user_ids} == {*honest(150)}
    settings = replace(Settings(), methods=Methods(lookalikes=0.5))
    trainer = distiller(full, log, settings.layer_codes(full.config), settings)
    assert {*trainer._split.train.user_ids} == {*honest(150)}
