import logging
from dataclasses import replace

import pytest
import torch

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.splits import split_of
from ckv_offline.metrics.ranks import metrics
from ckv_offline.pipeline import check_plan, compress, train_bundle
from ckv_offline.tasks.next_item.evaluation import evaluate
from ckv_offline.tasks.next_item.ranking import model_ranks
from ckv_offline.tasks.next_item.training import train as train_full
from ckv_offline.training.checkpoint import Checkpoint, Checkpoints
from ckv_offline.training.settings import Settings
from ckv_offline.training.warm_start import grown_model
from offline_logs import BRIEF, CPU, START, TINY, histories_of, random_users, same_weights

NOISE = histories_of(random_users())


def assert_learned(result):
    ndcg = {name: result[name]["ndcg@10"] for name in ("model", "last_item_only", "popularity")}
    assert ndcg["model"] > 1.2 * max(ndcg["last_item_only"], ndcg["popularity"]), ndcg
    assert not result["trained_on_test"]


def test_the_model_learns_from_history(full, log):
    assert_learned(evaluate(full, log, CPU))


def test_compression_keeps_the_quality_in_four_bytes(full, collective, log):
    result = evaluate(collective, log, CPU, incumbent=full)
    assert_learned(result)
    assert result["model"]["ndcg@10"] > 0.9 * result["incumbent"]["ndcg@10"]
    assert collective.config.kv_bytes_per_event == 4
    with pytest.raises(InputError, match="already compressed"):
        compress(collective, log, TINY, CPU)


def test_hstu_learns_with_time(log, tmp_path):
    bundle = train_bundle(log, replace(TINY, model="hstu"), CPU, tmp_path / "b")
    assert bundle.config.uses_time
    assert_learned(evaluate(Bundle.load(tmp_path / "b"), log, CPU))


@pytest.mark.parametrize("budget, nbytes", [(None, 4), (4 / 32, 4), (0.1, 3), (0.07, 2)])
def test_a_budget_is_a_ceiling(tmp_path, budget, nbytes):
    bundle = train_bundle(NOISE, replace(BRIEF, epochs=1, budget=budget), CPU, tmp_path / "b")
    assert bundle.config.kv_bytes_per_event == nbytes


def test_an_impossible_plan_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="too small"):
        check_plan(replace(BRIEF, budget=0.01), tmp_path / "b", None)
    with pytest.raises(InputError, match="separate directories"):
        check_plan(BRIEF, tmp_path / "b", tmp_path / "b" / "full")


def test_training_stops_early_and_keeps_the_best_epoch():
    bundle = train_full(NOISE, replace(BRIEF, epochs=100, patience=3), CPU)
    record = bundle.training["full"]
    assert record["epochs"] == record["best_epoch"] + 3 < 100
    ranks = model_ranks(bundle.model, split_of(bundle, NOISE).validation, bundle.rules.include_seen)
    assert metrics(ranks) == record["validation"]


@pytest.mark.parametrize("stop_after", [1, 4], ids=["training", "distilling"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, caplog, stop_after):
    log = histories_of({f"u{u}": [f"i{(u + i) % 50}" for i in range(12)] for u in range(150)})
    settings, save, saves = (
        replace(BRIEF, epochs=3, distill_epochs=2, negatives=20, width=16),
        Checkpoint.save,
        [],
    )
    unbroken = train_bundle(log, settings, CPU, tmp_path / "unbroken")
    assert unbroken.training["full"]["best_epoch"] > 1 and unbroken.training["collective"]["best_epoch"] > 1

    def save_then_stop(*arguments):
        saves.append(save(*arguments))
        if len(saves) == stop_after:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        train_bundle(log, settings, CPU, tmp_path / "resumed")
    assert not (tmp_path / "resumed").exists()
    with caplog.at_level(logging.INFO):
        resumed = train_bundle(log, settings, CPU, tmp_path / "resumed")
    assert "resuming" in caplog.text and len(saves) == 5
    assert resumed.version == unbroken.version
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "unbroken"]


def test_a_checkpoint_that_is_damaged_or_of_another_job_is_ignored(tmp_path):
    checkpoints, fresh = Checkpoints(tmp_path / "b"), train_full(NOISE, BRIEF, CPU)
    other = train_full(NOISE, replace(BRIEF, seed=1), CPU, checkpoints)
    assert same_weights(train_full(NOISE, BRIEF, CPU, checkpoints), fresh) and not same_weights(other, fresh)
    [file] = checkpoints.directory.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert same_weights(train_full(NOISE, BRIEF, CPU, checkpoints), fresh)


@pytest.mark.parametrize("model", ["sasrec", "hstu"])
@pytest.mark.parametrize(
    "users, include_seen",
    [
        ({"u": "pqrs"}, False),
        ({"u": "ppppp", "v": "pppp"}, True),
        ({"u": "pppppp", "v": "qqqqq", "w": "r"}, True),
        ({"u": [(item, -START) for item in "pqrst"], "v": [(item, -START) for item in "tsrq"]}, False),
    ],
    ids=["tiny", "one item", "all repeats", "no times"],
)
def test_a_degenerate_log_still_gives_a_sound_bundle(tmp_path, model, users, include_seen):
    log = histories_of(users)
    train_bundle(log, replace(BRIEF, model=model), CPU, tmp_path / "b")
    bundle = Bundle.load(tmp_path / "b")
    assert bundle.rules.include_seen == include_seen
    assert evaluate(bundle, log, CPU)["model"]["hr@10"] == 1


@pytest.mark.parametrize(
    "users, until, message",
    [
        ({"u": "pq", "v": "p"}, None, "too small"),
        ({"u": "p", "v": "q"}, None, "too small"),
        ({"u": "pqrs"}, "2001-01-01", "before the log's first event"),
        ({"u": [(item, -START) for item in "pqrs"]}, "2001-01-01", "needs a log with times"),
    ],
)
def test_a_log_with_nothing_to_learn_is_refused(users, until, message):
    with pytest.raises(InputError, match=message):
        train_full(histories_of(users), replace(BRIEF, until=until), CPU)


@pytest.mark.parametrize("kind", ["full", "collective"])
def test_a_grown_model_keeps_its_parents_weights(request, kind):
    parent = request.getfixturevalue(kind)
    grown, weights = (
        grown_model(parent, replace(parent.config, items=parent.config.items + 3), 0.0),
        parent.model.state_dict(),
    )
    assert grown.config.codes is None and len(grown.item_vectors) == parent.config.items + 3
    assert all(torch.equal(new[: len(weights[n])], weights[n]) for n, new in grown.state_dict().items())


def test_a_warm_start_takes_its_shape_and_code_from_its_parent(collective):
    settings = Settings.load(None, collective, width=None)
    assert (settings.width, settings.layers, settings.split) == (32, 1, "time")
    assert settings.layer_codes(collective.config) == collective.config.codes
    assert Settings.load(None, collective, code="paper").codes is None
    with pytest.raises(InputError, match="width is 32 in the bundle"):
        Settings.load(None, collective, width=64)


def test_flags_override_the_config_file(tmp_path):
    (tmp_path / "c.toml").write_text("width = 16\nepochs = 3\n")
    assert Settings.load(tmp_path / "c.toml", epochs=5, width=None) == Settings(width=16, epochs=5)


@pytest.mark.parametrize(
    "line", ["widht = 8", "width = 8.5", "width = true", "dropout = 1", "learning_rate = nan", "split = 'x'"]
)
def test_a_bad_setting_is_named(tmp_path, line):
    (tmp_path / "c.toml").write_text(line)
    with pytest.raises(InputError, match=line.split()[0]):
        Settings.load(tmp_path / "c.toml")


@pytest.mark.parametrize("budget", [None, 0.07], ids=["separate", "shared"])
def test_a_warm_starts_first_layer_stays_exact_as_items_are_added(tmp_path, budget):
    settings = replace(BRIEF, layers=2, epochs=1, distill_epochs=0, budget=budget)
    bundle = None
    for items in (300, 320, 340):
        log = histories_of({f"u{u}": [f"item-{(10 * u + n) % items}" for n in range(12)] for u in range(40)})
        chosen = Settings.load(None, bundle, epochs=1, distill_epochs=0) if bundle else settings
        bundle = train_bundle(log, chosen, CPU, tmp_path / str(items), parent=bundle)
        exact = bundle.model.first_layer(torch.arange(items))
        torch.testing.assert_close(bundle.model.as_cached(0, *exact), exact, rtol=0, atol=5e-3)
        assert bundle.config.codes[0].shared == bool(budget)


def test_the_defaults_learn_a_log_of_short_sessions(tmp_path):
    ring = {f"u{user}": [f"i{(user + step) % 60}" for step in range(3 + (user == 0))] for user in range(600)}
    bundle = train_bundle(histories_of(ring), Settings(), CPU, tmp_path / "model")
    starts = torch.tensor([[bundle.item_index[f"i{item}"]] for item in range(60)])
    scores = bundle.model.output_head.scores(bundle.model(starts)[:, 0]).scatter(1, starts, -torch.inf)
    assert [bundle.item_ids[item] for item in scores.argmax(1)] == [
        f"i{(item + 1) % 60}" for item in range(60)
    ]


@pytest.mark.parametrize("kv", ["full", "collective"])
def test_a_model_to_serve_ends_by_learning_the_events_that_validation_held_out(kv, tmp_path):
    users = {
        f"u{user}": [*(f"i{(user + step) % 20}" for step in range(5)), f"last {user}"] for user in range(60)
    }
    log, settings = histories_of(users), replace(TINY, split="time", kv=kv, distill_learning_rate=0.05)
    before, after = train_full(log, settings, CPU), train_bundle(log, settings, CPU, tmp_path / "model")
    held = split_of(before, log).validation
    assert (before.popularity[held.histories.items[held.targets]] == 0).all()
    assert after.popularity.tolist() == log.item_counts().tolist()
    ranks = [model_ranks(bundle.model, held, False).mean() for bundle in (before, after)]
    assert ranks[1] < ranks[0] - 5
