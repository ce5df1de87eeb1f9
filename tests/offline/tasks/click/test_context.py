"""Context and non-clicks, from a log to a real server, and back from its store to a new model."""

import random

import numpy as np
import pytest
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_models.rules import Rules
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions
from ckv_offline.tasks.click.logits import model_logits
from click_harness import ITEMS, LATEST, chances, click_bundle, write_rows
from collectivekv import Event, RecommendRequest
from service_harness import Server, ckv, refused, scored

SMALL = ("--width", 16, "--window", 12, "--epochs", 1, "--threads", 1)
HEADER = "user_id,item_id,timestamp,is_click,page"


def paged_rows():
    """Synthetic. Half the users click eagerly, and everyone clicks more on the search page."""
    rng = random.Random(0)
    return [
        (user, rng.randrange(20), 1_700_000_000 + 100 * n + user, int(rng.random() < chance), page)
        for user in range(60)
        for n, page in enumerate(rng.choices(["home", "search"], k=40))
        for chance in [0.05 + 0.45 * (user % 2) + 0.45 * (page == "search")]
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    log = write_rows(folder / "log.csv", paged_rows(), HEADER)
    ckv("train", log, "--model", "twin", "--context-cols", "page", *SMALL, "--out", folder / "model")
    return folder


def test_the_context_and_the_non_clicks_each_help_and_an_incumbent_keeps_its_context(folder, tmp_path):
    log, plain = folder / "log.csv", tmp_path / "plain"
    ckv("train", log, "--model", "twin", *SMALL, "--out", plain)
    ours, other = (
        ckv("evaluate", folder / "model", log),
        ckv("evaluate", plain, log, "--incumbent", folder / "model"),
    )
    assert ours["model"]["auc"] > max(other["model"]["auc"], ours["no_history"]["auc"]) + 0.05
    assert ours["regression"]["auc"] > 0.8 and other["incumbent"] == ours["model"]

    ckv(
        "train",
        log,
        "--warm-start",
        plain,
        "--context-cols",
        "page",
        "--epochs",
        1,
        "--out",
        tmp_path / "child",
    )
    assert ckv("evaluate", tmp_path / "child", log)["model"]["auc"] > other["model"]["auc"] + 0.05


def test_a_server_answers_as_evaluation_does_whether_it_steps_or_rebuilds(folder, tmp_path):
    bundle, rows = Bundle.load(folder / "model"), paged_rows()[:80]
    reading = ReadOptions(rules=bundle.rules, context_cols=("page",))
    with read_events(write_rows(tmp_path / "two.csv", rows, HEADER), reading) as file:
        offline = 1 / (
            1 + np.exp(-model_logits(bundle.model, file.impressions().known_to(bundle.item_index)))
        )
    events = [Event(item_id=str(item), time=time, event_type=f"is_click={c}") for _, item, time, c, _ in rows]
    with Server(folder / "model", tmp_path / "store") as server:
        client = server.client()

        def score(user_id, place, sent):
            _, item, time, _, page = rows[place]
            reply = client.rank(user_id, [str(item)], events=sent, time=time, context={"page": page})
            return reply.items[0].score

        stepped = [score("ann", n, events[:n][-1:]) for n in range(40)]
        assert stepped == pytest.approx(offline[:40], abs=1e-5)
        assert [score(user, 79, events[40:79]) for user in ("bob", "")] == pytest.approx(
            [offline[79]] * 2, abs=1e-5
        )

        home, search, unknown, none = (
            scored(reply)
            for reply in client.batch_recommend(
                RecommendRequest("bob", 20, include_seen=True, context=context)
                for context in ({"page": "home"}, {"page": "search"}, {"page": "new", "x": "y"}, None)
            )
        )
        assert unknown == none and all(home[item] < none[item] < search[item] for item in none)
        refused(
            "INVALID_ARGUMENT", client.recommend, "bob", context={"page": "x" * 257}, match="context has 257"
        )
        refused(
            "INVALID_ARGUMENT",
            client.recommend,
            "bob",
            context=dict.fromkeys(map(str, range(65)), ""),
            match="65 entries",
        )
        with pytest.raises(TypeError, match="spelled as in the log"):
            client.rank("bob", ["1"], context={"page": 1})


def test_only_clicks_are_seen_and_only_tracked_non_clicks_count(tmp_path):
    bundle, rng = click_bundle("hstu", **LATEST), random.Random(0)
    bundle.rules = Rules(label="click", event_types=("view",))
    bundle.save(tmp_path / "model")
    outcomes = {
        "view": 0,
        "view;click=1": 1,
        "click=0": 2,
        "view;click=false": 2,
        "click=": None,
        "share;click=0": None,
    }
    sent = [(rng.randrange(ITEMS), rng.choice([*outcomes])) for _ in range(120)]
    kept = [(item, outcomes[kind]) for item, kind in sent if outcomes[kind] is not None]
    history = [item + ITEMS * outcome for item, outcome in kept if outcome < 2 or bundle.model.tracked[item]]
    unseen = sorted(set(range(ITEMS)) - {item for item, outcome in kept if outcome < 2})
    expected = dict(
        zip((f"item-{item}" for item in unseen), chances(bundle.model, history, unseen).tolist(), strict=True)
    )
    events = [Event(item_id=f"item-{item}", event_type=kind) for item, kind in sent]
    with Server(tmp_path / "model", tmp_path / "store") as server:
        client = server.client()
        for first in range(0, 120, 8):
            stepped = client.recommend("ann", ITEMS, events=events[first : first + 8])
        for reply in (stepped, *(client.recommend(user, ITEMS, events=events) for user in ("bob", ""))):
            assert scored(reply) == pytest.approx(expected, abs=1e-4)


def test_a_model_retrains_from_the_store_that_it_was_served_from(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        ckv("ingest", folder / "log.csv", "--store", "store", "--bundle", folder / "model")["accepted"]
        == 2400
    )
    stray = [("0", "1", 1_700_000_001, kind) for kind in ("click=0", "dwell=3")]
    ckv("ingest", write_rows(tmp_path / "stray.csv", stray, "user,item,time,event_type"), "--store", "store")
    ckv("store", "export", "--store", "store", "--out", "export.csv")
    for flags, message in (
        ("", r"is_click \(2,400 events\), click"),
        ("--label-col liked", "labels are: is_click"),
    ):
        with pytest.raises(InputError, match=message):
            CliRunner().invoke(cli, f"train export.csv --model twin --out x {flags}", catch_exceptions=False)

    ckv("train", "export.csv", "--model", "twin", "--label-col", "is_click", *SMALL, "--out", "fresh")
    ckv("train", "export.csv", "--warm-start", folder / "model", "--epochs", 1, "--out", "warm")
    fresh, warm = (ckv("evaluate", name, folder / "log.csv") for name in ("fresh", "warm"))
    assert fresh["cases"] == 240 and 0.65 < fresh["model"]["auc"] < warm["model"]["auc"] - 0.05
