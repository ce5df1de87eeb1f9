"""Click models from the command line to a real server."""

from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.bundle import Bundle
from ckv_models.config import BY_ID
from ckv_models.errors import InputError
from ckv_offline.data.periods import Periods
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions
from ckv_offline.tasks.click.logits import model_logits
from ckv_offline.tasks.click.settings import ClickSettings
from click_harness import chances, click_bundle, synthetic_rows, write_rows
from collectivekv import Event
from service_harness import ADMIN, Server, ckv, events_of, refused, scored, small_bundle

SMALL = ("--width", 16, "--window", 12, "--epochs", 1, "--threads", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    write_rows(folder / "log.csv", synthetic_rows())
    (folder / "quick.toml").write_text("learning_rate = 0.01\n")
    ckv(
        *("train", folder / "log.csv", "--model", "sim", "--search", "hard", *SMALL),
        *("--config", folder / "quick.toml", "--out", folder / "sim", "--keep-full", folder / "full"),
    )
    return folder


def test_a_trained_model_learns_from_the_history_and_survives_compression(folder):
    full, ours = (ckv("evaluate", folder / name, folder / "log.csv") for name in ("full", "sim"))
    assert ours["cases"] == 320 and not ours["trained_on_test"]
    assert min(full["model"]["auc"], ours["model"]["auc"]) > 0.75
    assert max(ours["no_history"]["auc"], ours["popularity"]["auc"]) < 0.62
    assert ours["model"]["log_loss"] < ours["popularity"]["log_loss"]
    sizes = ckv("inspect", folder / "sim")
    assert (sizes["task"], sizes["kv_bytes_per_event"], sizes["full_kv_bytes_per_event"]) == ("click", 2, 64)


def test_compress_and_the_comparison_with_an_incumbent(folder):
    log, out = folder / "log.csv", folder / "paper"
    made = ckv("compress", folder / "full", log, "--code", "paper", "--epochs", 0, "--out", out)
    assert made["kv_bytes_per_event"] == 6  # The paper's four, and the event's number.
    result = ckv("evaluate", out, log, "--incumbent", folder / "full", "--after", 1_700_030_000)
    assert result["comparison"]["difference"] == pytest.approx(
        result["model"]["auc"] - result["incumbent"]["auc"]
    )
    assert result["trained_on_test"] and not result["passed"]


def test_non_clicks_give_way_to_a_budget_that_only_the_code_fits_unless_they_are_asked_for():
    tight = ClickSettings(code="paper", budget=0.008)
    assert ClickSettings(budget=0.004).model_config(21_845).non_clicks
    assert not ClickSettings(budget=0.004).model_config(21_846).non_clicks
    assert not tight.model_config(100).non_clicks
    assert tight.layer_codes(replace(tight, non_clicks=True).model_config(100)) == (BY_ID,)
    with pytest.raises(InputError, match="too small"):
        replace(tight, budget=0.007).layer_codes(ClickSettings().model_config(100))


def test_a_warm_start_whose_items_outgrow_the_budget_drops_non_clicks_unless_they_are_asked_for(tmp_path):
    parent = click_bundle("twin", width=128, non_clicks=True)
    settings = ClickSettings.load(None, parent, budget=0.004)
    for items, non_clicks in [(21_845, True), (21_846, None)]:
        config = settings.click_config(items, 0, warm=True)
        assert config.non_clicks is non_clicks
        assert replace(config, codes=settings.layer_codes(config)).kv_bytes_per_event == 2
    (tmp_path / "asked.toml").write_text("non_clicks = true")
    asked = ClickSettings.load(tmp_path / "asked.toml", parent, budget=0.004)
    with pytest.raises(InputError, match="budget"):
        asked.layer_codes(asked.click_config(21_846, 0, warm=True))


@pytest.mark.parametrize(
    ("model", "config", "flags", "size", "non_clicks"),
    [
        ("twin", "", "--code paper --budget 0.0625", 2, True),
        ("hstu", "", "--code paper --budget 0.0625", 6, True),
        (
            "twin",
            "codes = [{keys = {stages = 1}, values = {stages = 1}, shared = true}]",
            "--budget 0.02",
            1,
            None,
        ),
    ],
)
def test_a_budget_that_only_the_code_fits_is_met_by_compression_and_a_warm_start_too(
    model, config, flags, size, non_clicks, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    log = write_rows(tmp_path / "log.csv", synthetic_rows())
    (tmp_path / "code.toml").write_text(config)
    ckv("train", log, "--task", "click", "--model", model, *SMALL, "--kv", "full", "--out", "full")
    made = ckv("compress", "full", log, "--config", "code.toml", *flags.split(), "--out", "small")
    assert (made["kv_bytes_per_event"], made["model"].get("non_clicks")) == (size, non_clicks)
    warm = "--warm-start", "full", "--config", "code.toml", "--epochs", 1, "--threads", 1
    made = ckv("train", log, *warm, *flags.split(), "--out", "next")
    assert (made["kv_bytes_per_event"], made["model"].get("non_clicks")) == (size, non_clicks)


def test_a_model_learns_from_the_newest_events_and_knows_their_items(tmp_path):
    end = 1_700_040_000
    newest = [(user, "new", end + user, 1, 0) for user in range(80)] + [(0, "rare", end, 0, 0)]
    log = write_rows(tmp_path / "log.csv", synthetic_rows() + newest)
    ckv("train", log, "--model", "twin", *SMALL, "--until", end + 100, "--out", tmp_path / "model")
    bundle = Bundle.load(tmp_path / "model")
    assert bundle.model.prior.argmax() == bundle.item_index["new"] and "rare" in bundle.item_index
    assert bundle.popularity[bundle.item_index["new"]] == 40  # The other users validate.


def test_a_warm_start_keeps_the_weights_and_categories_and_adds_new_ones(folder, tmp_path):
    """The category "!" sorts first, so numbering the names afresh would shift all the others."""
    shelves = [(item, item % 4) for item in range(30)] + [("twin", 2), ("novel", "!")]
    items = write_rows(tmp_path / "items.csv", shelves, "item,category")
    new = [(user, item, 1_700_000_500, user % 2, 0) for user in range(20) for item in ("twin", "novel")]
    log = write_rows(tmp_path / "log.csv", [row for row in synthetic_rows() if row[1] != 59] + new)
    (tmp_path / "still.toml").write_text("learning_rate = 1e-9")
    ckv(
        *("train", log, "--warm-start", folder / "full", "--items", items, "--kv", "full", "--epochs", 1),
        *("--config", tmp_path / "still.toml", "--out", tmp_path / "child"),
    )
    parent, child = Bundle.load(folder / "full"), Bundle.load(tmp_path / "child")
    assert child.item_ids == [*parent.item_ids, "novel", "twin"] and child.config.click.hard_search
    of_two = parent.model.categories[parent.item_index["2"]]
    assert child.model.categories.tolist() == [*parent.model.categories.tolist(), 5, of_two]
    assert child.model.item_vectors[:-2].allclose(parent.model.item_vectors, atol=1e-4)
    lost = parent.item_index["59"]
    assert child.model.prior[lost] == parent.model.prior[lost] and child.model.prior[-1] != 0


@pytest.mark.parametrize("model", ["sim", "eta", "sdim", "twin", "hstu"])
def test_every_model_trains_and_distils_with_categories_from_a_file(model, tmp_path):
    log = write_rows(
        tmp_path / "log.csv", [row[:4] for row in synthetic_rows(16, 20)], "user,item,time,label"
    )
    items = write_rows(tmp_path / "items.csv", [(item, item % 3) for item in range(50)], "item,shelf")
    made = ckv(
        *("train", log, "--task", "click", "--model", model, *SMALL, "--out", tmp_path / "model"),
        *("--items", items, "--category-col", "shelf"),
    )
    assert made["model"]["click"]["categories"] == 3 and made["kv_ratio"] <= 1 / 16
    steps = [bool(made["training"][phase]["steps"]) for phase in ("full", "collective")]
    assert steps == [True, model == "hstu"]  # The others' caches lose nothing.


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train log.csv --out x --model sim --task next-item", "sim predicts clicks"),
        ("train log.csv --out x --task click --model sasrec", "model must be one of sim"),
        ("train log.csv --out x --model twin --search hard", "only sim has a hard search"),
        (
            "train log.csv --out x --model sim --search hard --category-col none",
            "needs the items' categories",
        ),
        ("train log.csv --out x --model eta --split leave-one-out", "split must be time"),
        ("train log.csv --out x --model eta --recipe paper", "recipe does not apply"),
        ("train log.csv --out x --warm-start sim --task next-item", "start from predicts clicks"),
        ("train log.csv --out x --warm-start sim --search soft", "search is hard in the bundle"),
        ("train log.csv --out x --search hard", "--search does not apply to the task next-item"),
        ("train log.csv --out x --category-col category", "--category-col needs --task click"),
        ("train log.csv --out x --context-cols category", "--context-cols needs --task click"),
        ("train log.csv --out x --model twin --context-cols page", "there is no column 'page'"),
        ("train log.csv --out x --model twin --context-cols is_click", "holds the label"),
        ("train log.csv --out x --model twin --context-cols timestamp", "put numbers and times into bands"),
        ("compress sim log.csv --out x", "already compressed"),
        ("top-k sim log.csv --out x", "ckv top-k needs a next-item model"),
        ("study full log.csv --out x", "needs a next-item model"),
        ("replay sim log.csv", "needs a next-item model"),
        ("onboarding sim log.csv", "needs a next-item model"),
        ("explain sim log.csv --user 1 --item 1", "needs a next-item model"),
        ("export sim --format vllm --out x", "needs a next-item model"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(folder, monkeypatch, command, message):
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(cli, command.split(), catch_exceptions=False)
    assert not (folder / "x").exists()


def test_a_server_answers_as_evaluation_does(folder):
    bundle, store = Bundle.load(folder / "sim"), folder / "store"
    with read_events(folder / "log.csv", ReadOptions(rules=bundle.rules)) as file:
        known = file.impressions().known_to(bundle.item_index)
    periods = Periods.of(bundle, known)
    test = periods.test(known)
    offline = 1 / (1 + np.exp(-model_logits(bundle.model, test)))
    past = [row for row in synthetic_rows() if row[2] * 10**6 <= periods.test_after]
    ckv(
        "ingest",
        write_rows(folder / "past.csv", past),
        "--store",
        store,
        "--bundle",
        folder / "sim",
    )
    small_bundle().save(folder / "next-item")
    (hstu := click_bundle("hstu")).save(folder / "hstu")

    with Server(folder / "sim", store, "--admin-token", ADMIN, "--attention", "codes") as server:
        client = server.client(token=ADMIN)
        for user in range(12):
            user_id = test.clicks.user_ids[user]
            for time in np.unique(test.times[test.users == user]):
                shown = np.flatnonzero((test.users == user) & (test.times == time))
                names = [bundle.item_ids[item] for item in test.items[shown]]
                served = scored(client.rank(user_id, names))
                assert [served[name] for name in names] == pytest.approx(offline[shown], abs=1e-5)
                types = [f"is_click={int(label)}" for label in test.clicked[shown]]
                client.ingest(
                    [
                        Event(user_id=user_id, item_id=n, event_type=t)
                        for n, t in zip(names, types, strict=True)
                    ]
                )

        everything = scored(client.rank(user_id, bundle.item_ids))
        assert [*scored(client.recommend(user_id, k=5, include_seen=True))] == [*everything][:5]
        cold = client.rank("nobody", ["unknown", "3"])
        assert [item.item_id for item in cold.items] == ["3", "unknown"]
        assert cold.items[0].score == pytest.approx(
            chances(bundle.model, [], [bundle.item_index["3"]]).item()
        )
        assert len(client.similar_items("3", k=4)) == 4

        refused("INVALID_ARGUMENT", client.load_model, "next-item", match="mean something else")
        client.load_model("hstu")
        history = [n * 7 % 60 for n in range(40)]
        served = scored(client.rank("new", hstu.item_ids, events=events_of(history)))
        expected = chances(hstu.model, history, range(60))
        assert [served[name] for name in hstu.item_ids] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_warm_start_retires_items_and_a_small_gate_says_what_it_needs(folder, tmp_path):
    rows = [row for row in synthetic_rows() if row[1] != 7 or row[2] < 1_700_005_000]
    log, parent = write_rows(tmp_path / "log.csv", rows), Bundle.load(folder / "full")
    flags = ("--warm-start", folder / "full", "--retire-days", 0.2, "--epochs", 1, "--out", tmp_path / "new")
    ckv("train", log, *flags)
    assert Bundle.load(tmp_path / "new").item_ids == [item for item in parent.item_ids if item != "7"]
    few = write_rows(tmp_path / "few.csv", [row for row in rows if row[0] < 14])
    gate = ("evaluate", tmp_path / "new", few, "--incumbent", folder / "full", "--gate")
    result = CliRunner().invoke(cli, list(map(str, gate)))
    assert result.exit_code == 3 and "the test has 14 and the gate needs 30; test on" in result.stdout
