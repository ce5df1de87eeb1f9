from dataclasses import replace

import numpy as np

from ckv_models.bundle import Bundle
from ckv_offline.data.splits import Holdout, cases_after, leave_one_out, split_of
from ckv_offline.pipeline import compress
from ckv_offline.tasks.next_item.batches import Epoch
from ckv_offline.tasks.next_item.training import train as train_full
from offline_logs import BRIEF, CPU, START, as_lists, at, histories_of, random_users, same_weights


def targets(cases):
    histories = cases.histories
    return [
        (histories.user_ids[user], histories.item_ids[histories.items[target]])
        for user, target in zip(cases.users, cases.targets, strict=True)
    ]


def test_leave_one_out_holds_back_the_last_two_events_of_users_who_can_spare_them():
    split = leave_one_out(histories_of({"a": "pqrs", "b": "pq", "c": "srq"}), 10)
    assert as_lists(split.train) == {"a": ["p", "q"], "b": ["p", "q"], "c": ["s"]}
    assert targets(split.validation) == [("a", "r"), ("c", "r")]
    assert targets(split.test) == [("a", "s"), ("c", "q")]


def test_the_held_out_users_depend_on_ids_and_not_on_order():
    users = random_users()
    chosen = [
        sorted(targets(leave_one_out(histories_of(dict(order)), 7).test))
        for order in (users.items(), reversed(users.items()))
    ]
    assert chosen[0] == chosen[1] and len(chosen[0]) == 7


def test_a_time_split_trains_on_the_newest_events_of_nine_users_in_ten():
    histories = histories_of({f"u{i}": "pqrst" for i in range(6000)})
    split = Holdout("time", until=at(3)).apply(histories)
    assert np.bincount(split.train.lengths).tolist() == [0, 0, 0, 600, 5400]
    assert {item for _, item in targets(split.validation)} == {"s"}
    assert {item for _, item in targets(split.test)} == {"t"}


def test_a_warm_start_validates_on_events_that_its_parent_never_saw():
    users = {f"u{i}": "pqrs" if i < 60 else "pqr" for i in range(200)}
    split = Holdout("time", new_after=at(2)).apply(histories_of(users))
    assert [item for _, item in targets(split.validation)] == ["s"] * 30


def test_cases_after_a_time_are_capped_for_each_user_and_spread_evenly():
    histories = histories_of({"heavy": [f"{i:03}" for i in range(103)], "new": [("n", 50)], "old": "pq"})
    heavy = [("heavy", f"{i:03}") for i in range(8, 103, 10)]
    assert targets(cases_after(histories, at(2), 10)) == [*heavy, ("new", "n")]
    assert targets(cases_after(histories, at(2), 10, first_events=False)) == heavy


def test_nothing_after_until_reaches_the_bundle(tmp_path):
    users, settings = random_users(), replace(BRIEF, split="time", until=str(START + 9))
    other = {user: events[:10] + ["later"] * len(events[10:]) for user, events in users.items()}
    bundles = [
        compress(train_full(log, settings, CPU), log, BRIEF, CPU) for log in map(histories_of, (users, other))
    ]
    assert same_weights(*bundles) and "later" not in bundles[1].item_ids
    assert bundles[0].popularity.equal(bundles[1].popularity)
    bundles[0].save(tmp_path / "b")
    split = split_of(Bundle.load(tmp_path / "b"), histories_of(users))
    assert split.train.item_counts().tolist() == bundles[0].popularity.tolist()


def test_an_epoch_has_every_pair_once():
    users = {f"u{n}": [f"{n}-{i:02}" for i in range(n)] for n in range(1, 40, 3)}
    histories, pairs = histories_of(users), []
    for batch in Epoch(histories, 8, 32, np.random.default_rng(0), CPU):
        assert batch.items.shape[1] <= 8
        pairs += zip(batch.items[batch.real].tolist(), batch.targets.tolist(), strict=True)
    named = sorted((histories.item_ids[a], histories.item_ids[b]) for a, b in pairs)
    assert named == sorted((row[i], row[i + 1]) for row in users.values() for i in range(len(row) - 1))
