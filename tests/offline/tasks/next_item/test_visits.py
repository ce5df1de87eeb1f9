"""Logs of baskets and repeats: what counts as a case, and the counting that a model must beat."""

import logging
import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from ckv_models.config import ModelConfig
from ckv_models.synthetic import random_bundle
from ckv_offline.data.splits import Holdout, cases_after
from ckv_offline.data.trends import Trends
from ckv_offline.data.visits import Ties
from ckv_offline.metrics.ranks import metrics
from ckv_offline.pipeline import train_bundle
from ckv_offline.tasks.next_item import counting
from ckv_offline.tasks.next_item.batches import Epoch
from ckv_offline.tasks.next_item.evaluation import evaluate
from ckv_offline.tasks.next_item.ranking import user_vectors
from ckv_offline.tasks.next_item.task import TASK
from ckv_offline.tasks.next_item.training import train
from ckv_offline.training.task import Evaluation
from offline_logs import BRIEF, CPU, START, at, histories_of, random_users, same_weights, shoppers

DAY = 86_400


def shuffled(users, seed):
    rng = random.Random(seed)
    return {user: sorted(rng.sample(rows, len(rows)), key=lambda row: row[1]) for user, rows in users.items()}


@pytest.mark.parametrize(
    ("size", "gap", "baskets"),
    [(5, DAY, True), (2, 7 * DAY, True), (2, 30, False), (1, DAY, False), (99, 0, False)],
    ids=["weekly shop", "pairs", "ratings in bursts", "single events", "one time"],
)
def test_baskets_are_told_from_bursts(size, gap, baskets):
    log = histories_of({f"u{u}": [(f"i{n}", n // size * gap) for n in range(20)] for u in range(3)})
    assert Ties.of(log).are_baskets == baskets


@pytest.mark.parametrize("window", [3, 50])
def test_each_visit_is_predicted_whole_from_the_last_event_before_it(window):
    users = shoppers(6)
    log, expected = histories_of(users).in_visits(), Counter()
    for rows in users.values():
        expected.update((at(time - DAY), item) for item, time in rows if time)
    found = Counter()
    for batch in Epoch(log, window, 16, np.random.default_rng(0), CPU):
        times, following = (
            x.flatten()[batch.sources].long() + 2**31 for x in (batch.times, batch.target_times)
        )
        assert (following - times == DAY).all()
        found.update(zip((times * 10**6).tolist(), [log.item_ids[i] for i in batch.targets], strict=True))
    assert found == expected


def test_the_order_of_a_baskets_rows_changes_neither_the_model_nor_the_figures(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    logs = [histories_of(shuffled(shoppers(40), seed)) for seed in (0, 1)]
    assert not np.array_equal(logs[0].items, logs[1].items)
    first, second = (train_bundle(log, BRIEF, CPU, tmp_path / str(n)) for n, log in enumerate(logs))
    assert "are one visit" in caplog.text and first.config.visits and same_weights(first, second)
    result = evaluate(first, logs[0], CPU)
    assert result == evaluate(first, logs[1], CPU)
    assert (result["visits"], result["cases"], result["trained_on_test"]) == (True, 40, False)


def test_a_bundle_of_single_rows_keeps_its_rule_with_a_warning_unless_visits_are_asked_for(tmp_path, caplog):
    log = histories_of(shoppers(40))
    bundle = train_bundle(log, replace(BRIEF, visits=False, history=0, kv="full"), CPU, tmp_path / "b")
    assert not evaluate(bundle, log, CPU)["visits"] and "looks like a log of baskets" in caplog.text
    asked = evaluate(bundle, log, CPU, visits=True)
    assert asked["visits"] and asked["trained_on_test"]
    ranks = []
    for user, rows in shoppers(40).items():
        past = [bundle.item_index[item] for item, _ in rows[:-5]]
        order = (bundle.model.item_vectors @ bundle.model(torch.tensor([past]))[0, -1]).argsort(
            descending=True
        )
        ranks += [
            (int(user[1:]), order.tolist().index(bundle.item_index[i])) for i in {i for i, _ in rows[-5:]}
        ]
    groups, places = np.array(ranks).T
    assert asked["model"] == pytest.approx(metrics(torch.from_numpy(places), 10, groups.copy()))


def test_ndcg_of_a_set_is_against_the_best_possible_list():
    ranks, groups = torch.tensor([0, 2, math.inf, 5, 0, 1, 2, 3]), np.array([0, 0, 0, 1, 2, 2, 2, 2])
    ideal = 1 + 1 / math.log2(3) + 1 / 2
    assert metrics(ranks, 3, groups) == pytest.approx({"hr@3": 2 / 3, "ndcg@3": (1.5 / ideal + 0 + 1) / 3})


@pytest.mark.parametrize("kind", ["leave-one-out", "time"])
def test_few_users_with_long_histories_give_2000_validation_cases(kind):
    log = histories_of({f"u{u}": [f"i{n % 7}" for n in range(700)] for u in range(30)})
    split = Holdout(kind, cases=2000).apply(log)
    assert 2000 <= len(split.validation) < 2030
    assert (split.validation.targets >= split.train.ends[split.validation.users]).all()
    assert len(Holdout(kind).apply(log).validation) <= 30  # As the first release's bundles were split.


def test_cases_that_share_a_pass_get_the_vectors_that_they_get_alone():
    model = random_bundle(ModelConfig(30, "hstu", 16, window=4, time_buckets=20)).model
    log = histories_of(random_users(6, longest=60))
    cases = cases_after(log, at(3), 99, first_events=False)
    spans = cases.starts, cases.ends, log.times[cases.targets] + np.arange(len(cases)) * 10**7
    alone = [user_vectors(model, log, *(x[n : n + 1] for x in spans)) for n in range(len(cases))]
    torch.testing.assert_close(user_vectors(model, log, *spans), torch.cat(alone), rtol=0, atol=1e-4)


@pytest.mark.parametrize("in_visits", [False, True])
@pytest.mark.parametrize(
    "rule", [(0, math.inf, False), (math.inf, 3, False), (12, 3, True), (9, math.inf, True)]
)
def test_counting_ranks_as_a_sorted_list_does(rule, in_visits):
    log = histories_of(shoppers(8, items=25))
    log, (window, half_life, successors) = log.in_visits() if in_visits else log, rule
    cases, places = cases_after(log, at(3 * DAY), 99), np.random.default_rng(0).permutation(len(log.item_ids))
    found = counting._rank(cases, np.arange(len(cases)), places.astype(np.int32), counting.Rule(*rule), True)
    for case, (start, end, target) in enumerate(zip(cases.starts, cases.ends, cases.targets, strict=True)):
        visits = {}
        for position in range(int(max(start, end - window)), end):
            visits.setdefault(log.times[position] if in_visits else position, []).append(log.items[position])
        visits, counts, followed = [*visits.values()][::-1], Counter(), Counter()
        for lag, visit in enumerate(visits):
            weight = (0.5 ** (1 / half_life)) ** lag
            for item in visit:
                counts[item] += weight
            for item in visits[lag - 1] if successors and lag else ():
                followed[item] += weight * sum(each in visits[0] for each in visit)
        order = sorted(
            range(len(places)), key=lambda i: (-round(followed[i], 9), -round(counts[i], 9), places[i])
        )
        new = [item for item in order if item not in log.items[start:end]]
        item = log.items[target]
        assert found[:, case].tolist() == [order.index(item), new.index(item) if item in new else math.inf]


def test_trends_use_no_later_event_and_ignore_a_wrong_clock():
    users = {f"u{u}": [("old", u), ("old", DAY + u), ("new", 30 * DAY + u)] for u in range(700)}
    trends = Trends(histories_of(users | {"clock": [("other", 9999 * DAY)]}), [2.0, math.inf])
    new, old, _ = trends.now()
    assert new[0] > 1000 * old[0] and old[1] == pytest.approx(2 * new[1])
    [(_, before)] = trends.before(np.array([at(29 * DAY)]))
    assert before[0].max() < 1e-6 < before[1].min()


def test_the_report_says_in_plain_words_when_counting_wins(tmp_path):
    log = histories_of(shoppers(60))
    bundle = train_bundle(log, replace(BRIEF, history=0, kv="full"), CPU, tmp_path / "b")
    result = evaluate(bundle, log, CPU)
    assert result["own_counts"].keys() == result["own_successors"].keys() == result["popularity"].keys()
    assert result["new_to_user"]["own_counts"] == result["new_to_user"]["recent_popularity"]
    assert sum(band["cases"] for band in result["by_history_length"].values()) == result["cases"]
    assert TASK.summary(result, Evaluation()).remarks[0].startswith("Counting beats the model on this log")


def test_the_default_model_beats_counting_where_both_habits_and_fashion_matter(tmp_path):
    """Synthetic listeners play their own albums in order, and now and then the hit of the week."""
    rng, users = random.Random(0), {}
    for user in range(60):
        albums, rows = [rng.sample(range(300), 6) for _ in range(5)], []
        while len(rows) < 150:
            for track in rng.choice(albums):
                item = f"hit-{len(rows) // 50}" if rng.random() < 0.25 else f"track-{track}"
                rows.append((item, 50_000 * len(rows) + user))
        users[f"u{user}"] = rows
    log, cut = histories_of(users), at(50_000 * 135)
    bundle = train_bundle(log, replace(BRIEF, split="time", until=str(cut)), CPU, tmp_path / "b")
    result = evaluate(bundle, log, CPU)
    assert (bundle.config.head, bundle.config.history, bundle.config.visits) == ("history", 256, None)
    assert (result["counting"]["best"], result["counting"]["verdict"]) == ("own_successors", "better")
    assert bundle.item_ids[bundle.fallback.argmax()] == "hit-2" != bundle.item_ids[bundle.popularity.argmax()]


def test_items_newer_than_the_model_are_left_out_of_one_slice_only(tmp_path):
    users = {f"u{u}": [(f"i{(u + n) % 9}", 60 * n) for n in range(20)] for u in range(30)}
    bundle = train_bundle(histories_of(users), replace(BRIEF, kv="full"), CPU, tmp_path / "b")
    later = {
        user: [*events, ("i0", DAY), *(("fresh", DAY + 60 * n) for n in (1, 2, 3))]
        for user, events in users.items()
    }
    result = evaluate(bundle, histories_of(later), CPU, after=at(DAY - 1))
    known = result["known_to_model"]
    assert (result["cases"], result["unknown_targets"], known["cases"]) == (120, 90, 30)
    assert result["model"]["ndcg@10"] == pytest.approx(known["model"]["ndcg@10"] / 4) != 0
    assert result["own_successors"]["ndcg@10"] > known["own_successors"]["ndcg@10"] / 4


def test_where_users_repeat_items_that_are_new_the_head_finds_them_though_the_model_lacks_them():
    def plays(user):
        """A track that everybody knows, and then the day's two new ones in turn."""
        tracks = [
            track for day in range(12) for track in ("old", *[f"{user}/{day}/a", f"{user}/{day}/b"] * 4)
        ]
        return [(track, 60 * number) for number, track in enumerate(tracks)]

    log = histories_of({f"u{user}": plays(user) for user in range(30)})
    settings, found = replace(BRIEF, split="time", until=str(START + 60 * 90 - 1)), {}
    for asked in (None, False):
        bundle = train(log, replace(settings, own_new_items=asked), CPU)
        assert bool(bundle.config.own_new_items) == (asked is None)
        found[asked] = evaluate(bundle, log, CPU)["new_to_model"]["model"]["hr@10"]
    assert found[None] > 0.6 and found[False] == 0
