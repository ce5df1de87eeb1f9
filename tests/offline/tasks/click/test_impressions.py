"""What an impression may see, from the file to its prediction, and the metrics."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse

from ckv_models.click_model import ClickModel
from ckv_models.click_outcomes import Outcome
from ckv_models.errors import InputError
from ckv_models.rules import Rules
from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.files.categories import read_categories
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions
from ckv_offline.metrics.clicks import AUC, metrics
from ckv_offline.tasks.click import pieces
from ckv_offline.tasks.click.evaluation import compare, figures
from ckv_offline.tasks.click.logits import model_logits
from ckv_offline.tasks.click.regression import Regression
from ckv_offline.tasks.click.start import measure_rates
from click_harness import ITEMS, LATEST, chances, click_bundle, synthetic_rows, write_rows


def read(path, **options):
    with read_events(path, ReadOptions(needs_label=True, **options)) as file:
        return file.impressions()


def histories(log):
    """Non-clicks are in capitals."""
    names, events = log.events.item_ids, log.events
    letters = [
        names[item].upper() if outcome == Outcome.PASSED_OVER else names[item]
        for item, outcome in zip(events.items, log.outcomes, strict=True)
    ]
    return [
        "".join(letters[events.starts[user] : end]) for user, end in zip(log.users, log.ends, strict=True)
    ]


def impressions_of(rows):
    user, item, time, click, _ = np.array(rows).T
    columns = {"user": user, "item": item, "time": time, "counts": click > 0, "labelled": click >= 0}
    users = [str(n) for n in range(user.max() + 1)]
    return Impressions.from_rows(users, [f"item-{n}" for n in range(ITEMS + 5)], columns, Rules(), {})


def test_an_impression_sees_only_its_users_strictly_earlier_events(tmp_path):
    rows = [("u", "d", 30, 0), ("u", "a", 10, 1), ("u", "a", 10, 1), ("u", "b", 20, "true")]
    rows += [("u", "c", 20, 0), ("u", "x", 25, ""), ("t", "e", 40, 0), ("v", "f", 5, 1)]
    path = write_rows(tmp_path / "log.csv", rows, "user_id,item_id,timestamp,clicked")
    log = read(path)
    assert [log.clicks.item_ids[item] for item in log.items] == list("eaabcdf")
    assert log.clicked.tolist() == [False, True, True, True, False, False, True]
    assert histories(log) == ["", "", "", "aa", "aa", "aabC", ""]
    assert histories(log.known_to({"b": 0, "d": 1})) == ["", "", "", "", "", "b", ""]
    assert histories(read(path, time_col="none")) == ["", "", "D", "Da", "Daa", "Daab", ""]


def test_a_stores_export_carries_its_labels_and_an_unlabelled_event_is_only_history(tmp_path):
    rows = [("u", "a", 10, "", 1), ("u", "b", 20, "click=0", 2), ("u", "c", 30, "click=1", 3)]
    log = read(write_rows(tmp_path / "log.csv", rows, "user_id,item_id,timestamp,event_type,event_id"))
    assert (log.clicked.tolist(), histories(log), log.clicks.rules.label) == (
        [False, True],
        ["a", "aB"],
        "click",
    )


@pytest.mark.parametrize(
    ("column", "message"), [("rating", "a higher --min-label"), ("price", "column with --label-col")]
)
def test_a_log_without_both_labels_is_refused(tmp_path, column, message):
    path = write_rows(
        tmp_path / "log.csv", [("u", "a", 10, 3), ("u", "b", 20, 5)], f"user,item,time,{column}"
    )
    with pytest.raises(InputError, match=message):
        read(path)


def test_a_context_follows_its_row_whatever_the_order_and_the_rows_skipped(tmp_path):
    rows = [
        ("v", "a", 30, 0, " 007", 1),
        ("", "x", 1, 1, "lost", 1),
        ("u", "b", 20, 1, "", 2),
        ("u", "c", 10, 0, "7", 3),
    ]
    path = write_rows(tmp_path / "log.csv", rows, "user_id,item_id,timestamp,clicked,Page,slot")
    log = read(path, context_cols=("page",), known_context=("SLOT", "absent"))
    found = {name: [values[n] for n in numbers] for name, (values, numbers) in log.context.items()}
    assert found == {"Page": ["7", "", "007"], "SLOT": ["3", "2", "1"]}


def test_an_items_category_is_the_first_listed_and_the_commonest(tmp_path):
    rows = [
        ("007", "Toys|Games"),
        ("7", " Books "),
        ("7", "Art"),
        ("7", "Books"),
        ("8", "NA"),
        ("9", '"A, B"'),
    ]
    path = write_rows(tmp_path / "items.csv", rows, "Movie ID,Genres")
    assert read_categories(path, None) == {"007": "Toys", "7": "Books", "9": "A"}
    with pytest.raises(InputError, match="pass --category-col"):
        read_categories(write_rows(path, rows, "item,shelf"), None)
    assert read_categories(path, "shelf")["007"] == "Toys"


def test_the_periods_follow_each_other_and_never_cut_a_moment():
    log = impressions_of([(u, i, t // 4000, c, k) for u, i, t, c, k in synthetic_rows(20)])
    periods = Periods.choose(log, None)
    parts = periods.training(log), periods.validation(log, 100), periods.test(log)
    assert [len(part) for part in parts] == [680, 40, 80]
    assert parts[0].times.max() == parts[1].times.max() < parts[2].times.min()
    held_out = parts[0].take(np.isin(parts[0].users, parts[1].users))
    assert held_out.times.max() < parts[1].times.min()
    assert periods.training_part(log.clicks, log).lengths.sum() == parts[0].clicked.sum()

    released = replace(periods, validation_users=None)
    parts = released.training(log), released.validation(log, 100), released.test(log)
    assert [len(part) for part in parts] == [640, 80, 80]
    assert all(earlier.times.max() < later.times.min() for earlier, later in itertools.pairwise(parts))
    with pytest.raises(InputError, match="too few distinct times"):
        Periods.choose(replace(log, times=log.times * 0), None)


@pytest.mark.parametrize("more", [{}, LATEST], ids=["clicks", "outcomes"])
@pytest.mark.parametrize("variant", ["sim-hard", "hstu"])
def test_pieces_give_what_each_impressions_own_history_gives(variant, more, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_EVENTS", 8)
    bundle = click_bundle(variant, window=4, **more)
    rows = [
        (u, ITEMS + 1 if i == 7 else i, t, int(c or t % 3 == 0), k) for u, i, t, c, k in synthetic_rows(2, 50)
    ]
    found = torch.from_numpy(model_logits(bundle.model, impressions_of(rows).known_to(bundle.item_index)))
    for place, (user, item, time, _, _) in list(enumerate(rows))[::3]:
        earlier = [
            i + ITEMS * (2 - c) * bool(more)
            for u, i, t, c, _ in rows
            if u == user and t < time and i < ITEMS and (c or (more and bundle.model.tracked[i]))
        ]
        expected = (
            chances(bundle.model, earlier, [item])[0] if item < ITEMS else bundle.model.prior.mean().sigmoid()
        )
        torch.testing.assert_close(found[place].sigmoid(), expected)


def test_a_training_pass_shows_each_impression_once_with_its_window():
    rows, model = synthetic_rows(3, 300), click_bundle("twin").model
    log, config = impressions_of(rows), model.config
    places = []
    for batch in pieces.Pieces(log, model, 256, np.random.default_rng(0)):
        for row, column in batch.real.nonzero().tolist():
            places.append(place := int(batch.places[row, column]))
            seen = batch.history[row, : batch.known[row, column]].tolist()
            earlier = [i for u, i, t, c, _ in rows if c and u == rows[place][0] and t < rows[place][2]]
            assert seen[-config.window :] == earlier[-config.window :]
    assert sorted(places) == [*range(len(log))]


def test_the_metrics_agree_with_counting_pairs():
    log, rng = impressions_of(synthetic_rows(9, 8)), np.random.default_rng(0)
    logits, weights = rng.integers(-2, 3, len(log)) / 2, rng.integers(3, size=len(log)).astype(float)

    def counted(chosen):
        clicks, others = (logits[chosen][log.clicked[chosen] == label] for label in (True, False))
        return np.mean((np.sign(clicks[:, None] - others) + 1) / 2)

    mixed = [user for user in range(9) if len(set(log.clicked[log.users == user])) == 2]
    chance = 1 / (1 + np.exp(-logits))
    assert len(mixed) < 9
    assert metrics(logits, log) == pytest.approx(
        {
            "auc": counted(slice(None)),
            "gauc": np.mean([counted(log.users == user) for user in mixed]),
            "log_loss": -np.log(np.where(log.clicked, chance, 1 - chance)).mean(),
        }
    )
    repeated = np.repeat(np.arange(len(log)), weights.astype(int))
    assert AUC(logits, log.clicked)(weights) == pytest.approx(counted(repeated))


def test_list_auc_does_not_mark_a_model_down_for_learning_how_much_a_user_clicks():
    """Nothing tells one of a user's impressions from another, so a fair figure is a half."""
    rng = np.random.default_rng(0)
    rows = [
        (u, 0, t, int(rng.random() < rate), 0) for u, rate in enumerate(rng.random(200)) for t in range(4)
    ]
    model = ClickModel(click_bundle("twin", "full", non_clicks=True).config).eval()
    log = impressions_of(rows).known_to({"item-0": 0})
    model.tally_weights.data[0, 0] = 1
    found = figures(model_logits(model, log), log, model)
    assert found["auc"] > 0.6 and found["gauc"] < 0.3 and found["list_auc"] == 0.5


def test_the_regression_finds_the_effects_and_shrinks_a_field_that_has_none():
    rng = np.random.default_rng(0)
    users, items, pages = np.repeat(np.arange(400), 30), *(rng.integers(n, size=12_000) for n in (ITEMS, 2))
    effects = rng.normal(size=ITEMS)
    clicks = rng.random(12_000) < 1 / (1 + np.exp(-effects[items] - pages))
    log = impressions_of(np.stack((users, items, np.arange(12_000) % 30, clicks, pages), axis=1))
    fitted = Regression.tuned(log, [pages])
    assert np.corrcoef(fitted.items[:ITEMS], effects)[0, 1] > 0.97
    assert np.diff(fitted.context[0]) == pytest.approx(1, abs=0.15)
    assert fitted.users.std() < 0.18  # The first penalty leaves 0.27.
    unknown = replace(log.take(users == 0), items=np.full(30, -1))
    assert fitted.logits(unknown, [np.full(30, 9)]) == pytest.approx(fitted.intercept + fitted.users[0])


def test_traits_tell_the_effects_of_items_that_were_hardly_shown():
    rng = np.random.default_rng(0)
    items, liked = rng.integers(ITEMS - 2, size=3000), np.arange(ITEMS) % 2
    clicks = rng.random(3000) < 0.2 + 0.6 * liked[items]
    log = impressions_of(
        np.stack((np.arange(3000) // 30, items, np.arange(3000) % 30, clicks, items), axis=1)
    )
    log = log.known_to(click_bundle("twin").item_index)
    plain, told = (
        Regression.tuned(log, [], x).items[-2:] for x in (None, sparse.csr_array(1.0 * liked[:, None]))
    )
    assert not plain.any() and np.diff(told) == pytest.approx(2 * np.log(4), abs=0.4)


def test_where_clicks_are_rare_only_the_most_telling_non_clicks_enter_a_history():
    rng = np.random.default_rng(0)
    rows = [(u, i, t, int(rng.random() < i / 600), k) for u, i, t, _, k in synthetic_rows(100, 100)]
    log, model = (
        impressions_of(rows).known_to(click_bundle("twin").item_index),
        click_bundle("twin", non_clicks=True).model,
    )
    measure_rates(model, log)
    outcomes = pieces.as_read_by(model, log).outcomes
    assert 3 <= (outcomes == Outcome.PASSED_OVER).sum() / log.clicked.sum() < 3.5
    assert model.prior[model.tracked].min() >= model.prior[~model.tracked].max()
    measure_rates(roomy := click_bundle("twin", window=128, non_clicks=True).model, log)
    assert roomy.tracked.all() and roomy.tracked_share == 1
    assert 0.2 < model.tracked_share < 0.5


def test_a_comparison_tells_a_worse_model_from_the_same_one():
    log = impressions_of(synthetic_rows(40, 10))
    noise = np.random.default_rng(0).normal(size=len(log))
    good = noise + 2 * log.clicked
    verdicts = [compare(new, old, log, 0.05) for new, old in ((noise, good), (good, noise), (good, good))]
    assert [(v["verdict"], v["holds"]) for v in verdicts] == [
        ("worse", False),
        ("better", True),
        ("no clear difference", True),
    ]
