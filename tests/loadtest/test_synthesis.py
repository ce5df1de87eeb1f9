"""Synthetic users keep a planted dependence, invent none, and carry no id of the log."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
from scipy.stats import spearmanr

from ckv_loadtest.synthesis import SyntheticTraffic, synthesize, user_table
from ckv_offline.data.histories import Histories

DAY = 86_400 * 10**6


def log_of(lengths, first_days):
    ends = np.cumsum(lengths)
    items = np.where(np.arange(ends[-1]) % 4, 1, 0).astype(np.int32)
    times = np.repeat(first_days, lengths) * DAY
    return Histories([f"real-{n}" for n in ends], ["real-a", "real-b"], items, times, ends - lengths, ends)


@pytest.mark.parametrize("planted", [-0.8, 0, 0.8])
def test_columns_keep_their_values_and_their_dependence_but_rows_are_new(planted):
    rng = np.random.default_rng(0)
    table = np.exp(rng.multivariate_normal([0, 0], [[1, planted], [planted, 1]], 3000))
    made = synthesize(table, len(table), rng)
    assert (np.sort(made, 0) == np.sort(table, 0)).all()
    assert spearmanr(made).statistic == pytest.approx(planted, abs=0.08)
    assert len({*map(tuple, made)} & {*map(tuple, table)}) < 0.02 * len(table)


def test_a_rate_runs_from_the_first_event_to_a_day_after_the_log():
    assert user_table(log_of([20, 3], [1, 10])).tolist() == [[20, 2], [3, 3]]
    assert user_table(log_of([20], [0])).tolist() == [[20, 20]]


def test_busy_users_are_asked_more_and_every_id_is_the_servers_or_reserved():
    traffic = SyntheticTraffic(log_of([90, 10] * 50, [1] * 100), ["top", "next", "third"], 100, 5, seed=0)
    events = [event for request in traffic.histories(500) for event in request.events]
    lengths, requests = Counter(e.user_id for e in events), list(islice(traffic.requests(), 3000))
    assert sorted(lengths.values()) == [10] * 50 + [90] * 50
    assert np.mean([lengths[request.user_id] == 90 for request in requests]) == pytest.approx(0.9, abs=0.03)
    assert np.mean([event.item_id == "top" for event in events]) == pytest.approx(0.75, abs=0.03)
    assert not any(b"real" in message.SerializeToString() for message in (*events, *requests))


def test_one_user_is_enough():
    traffic = SyntheticTraffic(log_of([3], [0]), ["only"], 4, 5, seed=0)
    assert sum(len(request.events) for request in traffic.histories(500)) == 12
