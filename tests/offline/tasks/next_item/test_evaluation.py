import math
from dataclasses import replace

import duckdb
import numpy as np
import pytest
import torch

from ckv_models.clock import ticks
from ckv_models.config import ModelConfig, choose_codes
from ckv_models.errors import InputError
from ckv_models.rules import Rules
from ckv_models.synthetic import random_bundle
from ckv_offline.insights import top_k
from ckv_offline.metrics.comparison import compare
from ckv_offline.tasks.next_item import ranking
from ckv_offline.tasks.next_item.evaluation import evaluate
from offline_logs import CPU, at, histories_of, random_users

KNOWN = 24  # Of the log's 30 items.
USERS = {
    **random_users(),
    "stranger": ["item-29"] * 9 + ["item-3"],
    "glutton": [f"item-{i}" for i in range(22)],
}
LOG = histories_of(USERS)


def bundle_of(kind="sasrec", include_seen=False, seed=0):
    config = ModelConfig(KNOWN, kind, width=8, layers=2, window=4, time_buckets=12 if kind == "hstu" else 1)
    bundle = random_bundle(replace(config, codes=choose_codes(config, "default")), seed)
    popularity = (torch.arange(KNOWN) % 5).float()  # With ties.
    return replace(bundle, popularity=popularity, rules=Rules(include_seen), training={"last_time": at(1)})


def brute_force(bundle, events, second, popular=False, context=None):
    """The whole list for one history, computed alone and without padding."""
    known = [(bundle.item_index[item], at(i)) for i, item in enumerate(events) if item in bundle.item_index]
    scores = bundle.popularity / bundle.popularity.sum()
    if known and not popular:
        items, times = zip(*known[-(context or 0) :], strict=True)
        asked = torch.from_numpy(ticks([[at(second)]]))
        output = bundle.model(torch.tensor([items]), torch.from_numpy(ticks([times])), asked, outputs=1)
        scores = bundle.model.item_vectors @ output[0, 0]
    ranked = sorted(zip(bundle.item_ids, scores.tolist(), strict=True), key=lambda pair: -pair[1])
    return [pair for pair in ranked if bundle.rules.include_seen or pair[0] not in events]


@pytest.mark.parametrize(
    "kind, include_seen, after", [("sasrec", False, None), ("hstu", True, 11), ("sasrec", False, 11)]
)
def test_metrics_equal_a_brute_force_count(monkeypatch, kind, include_seen, after):
    monkeypatch.setattr(ranking, "_BATCH_SCORES", 7 * KNOWN)
    bundle = bundle_of(kind, include_seen)
    result = evaluate(bundle, LOG, CPU, k=5, after=after and at(after))
    cases = [(row, len(row) - 1) for row in USERS.values() if len(row) >= 3]
    if after:
        cases = [(row, i) for row in USERS.values() for i in range(after + 1, len(row))]
    assert result["cases"] == len(cases)
    assert result["unknown_targets"] == sum(row[i] not in bundle.item_index for row, i in cases) > 0
    for name, how in {"model": {}, "last_item_only": {"context": 1}, "popularity": {"popular": True}}.items():
        lists = [
            ([item for item, _ in brute_force(bundle, row[:i], i, **how)[:5]], row[i]) for row, i in cases
        ]
        gains = [1 / math.log2(top.index(target) + 2) for top, target in lists if target in top]
        assert gains
        assert result[name] == pytest.approx(
            {"hr@5": len(gains) / len(cases), "ndcg@5": sum(gains) / len(cases)}
        )


def test_training_on_the_test_period_warns_and_fails_the_gate(caplog):
    bundle = bundle_of()
    fair = evaluate(bundle, LOG, CPU, after=at(1), incumbent=bundle)
    assert fair["passed"] and fair["comparison"]["interval_95"] == [0, 0] and not caplog.text
    unfair = evaluate(bundle, LOG, CPU, after=at(0), incumbent=bundle)
    assert unfair["trained_on_test"] and unfair["comparison"]["incumbent_trained_on_test"]
    assert not unfair["passed"] and "the incumbent was trained on the test period" in caplog.text


def test_an_empty_test_period_is_an_error():
    with pytest.raises(InputError, match="its last event is at 2023-11-14T22:13:41Z"):
        evaluate(bundle_of(), LOG, CPU, after=at(21))


def test_the_interval_is_paired_and_counts_users():
    new, old = torch.tensor([0.0] * 30 + [torch.inf] * 10), torch.tensor([0.0] * 10 + [torch.inf] * 30)
    reach = 1.96 * np.std([1] * 20 + [0] * 20, ddof=1) / 40**0.5
    for copies in (1, 3):
        result = compare(new.repeat(copies), old.repeat(copies), np.tile(np.arange(40), copies), 10, 0.05)
        assert result["interval_95"] == pytest.approx([0.5 - reach, 0.5 + reach])
        assert result["verdict"] == "better" and result["holds"]


@pytest.mark.parametrize(
    "users, lost, max_drop, verdict, holds",
    [
        (40, 1, 0.05, "no clear difference", True),
        (40, 1, 0.01, "no clear difference", False),
        (4000, 40, 0.05, "worse", False),
        (5, 0, 0.05, "too few users", False),
    ],
)
def test_the_gate(users, lost, max_drop, verdict, holds):
    new = torch.tensor([torch.inf] * lost + [0.0] * (users - lost))
    result = compare(new, torch.zeros(users), np.arange(users), 10, max_drop)
    assert (result["verdict"], result["holds"]) == (verdict, holds)


@pytest.mark.parametrize("kind, include_seen", [("sasrec", False), ("hstu", True)])
def test_top_k_equals_brute_force_for_every_user(tmp_path, monkeypatch, kind, include_seen):
    monkeypatch.setattr(top_k, "_BATCH_USERS", 7)
    users = {**USERS, 'it\'s "007"': ["item-29"]}
    bundle, out = bundle_of(kind, include_seen), tmp_path / "top's.parquet"
    counts = top_k.write_top_k(bundle, histories_of(users), out, CPU, k=5, time=at(30))
    expected = [
        (user, rank, item, pytest.approx(score, abs=1e-4), source, bundle.version)
        for user, row in users.items()
        for source in ["model" if set(row) & set(bundle.item_ids) else "popular"]
        for rank, (item, score) in enumerate(brute_force(bundle, row, 30)[:5], 1)
    ]
    assert duckdb.read_parquet(str(out)).fetchall() == expected
    assert counts["rows"] == len(expected) and counts["popular_users"] >= 1
    assert list(tmp_path.iterdir()) == [out]
