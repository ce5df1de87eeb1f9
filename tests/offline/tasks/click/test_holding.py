"""Holding a user's level: when training chooses it, and that evaluation and a server agree on it."""

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.special import expit

from ckv.main import cli
from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions
from ckv_offline.tasks.click.logits import model_logits, moving_logits
from click_harness import held_chances, synthetic_rows, write_rows
from collectivekv import Event
from service_harness import Server, ckv

SMALL = ("--model", "twin", "--width", 16, "--window", 12, "--epochs", 1, "--threads", 1)
HEADER = "user_id,item_id,timestamp,is_click"
START, SECONDS = 1_700_000_000, 1_000_000


def sparse_rows():
    """Synthetic. Users differ in how much they click and in nothing else, and have few impressions."""
    rng = np.random.default_rng(0)
    appeal = rng.normal(0, 0.5, 30)
    return [
        (user, item, START + time, int(rng.random() < expit(level + appeal[item])))
        for user, level in enumerate(rng.normal(size=1500))
        for item, time in zip(rng.integers(30, size=16), np.sort(rng.choice(SECONDS, 16, False)), strict=True)
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("holding")
    ckv("train", write_rows(folder / "log.csv", sparse_rows(), HEADER), *SMALL, "--out", folder / "model")
    return folder


def test_a_level_is_held_where_it_disorders_a_users_impressions_and_no_reply_changes_order(folder, tmp_path):
    (tmp_path / "free.toml").write_text("hold_level = false")
    ckv("train", folder / "log.csv", *SMALL, "--config", tmp_path / "free.toml", "--out", tmp_path / "free")
    held, free = (ckv("evaluate", path, folder / "log.csv") for path in (folder / "model", tmp_path / "free"))
    assert held["model"]["gauc"] > max(free["model"]["gauc"] + 0.04, held["regression"]["gauc"] - 0.02)
    assert held["model"]["auc"] > held["no_history"]["auc"] + 0.05
    assert held["model"]["list_auc"] == free["model"]["list_auc"]


def test_a_level_is_not_held_where_the_history_orders_them_unless_it_is_asked_for(tmp_path):
    log, config = (
        write_rows(tmp_path / "log.csv", synthetic_rows(), f"{HEADER},category"),
        tmp_path / "c.toml",
    )
    config.write_text("hold_level = true")
    assert "hold" not in ckv("train", log, *SMALL, "--out", tmp_path / "a")["model"]
    assert "hold" in ckv("train", log, *SMALL, "--config", config, "--out", tmp_path / "b")["model"]
    with pytest.raises(InputError, match="needs a log with times"):
        flags = f"--model twin --time-col none --config {config} --out {tmp_path / 'c'}"
        CliRunner().invoke(cli, f"train {log} {flags}", catch_exceptions=False)


def test_evaluation_and_a_server_hold_it_alike(folder, tmp_path):
    """The first period has more events than can be held, and the last has few."""
    bundle, rng = Bundle.load(folder / "model"), np.random.default_rng(0)
    boundary = bundle.config.hold.boundary // 10**6
    rows = [(0, rng.integers(30), boundary + second, rng.integers(2)) for second in range(-35, 5)]
    with read_events(write_rows(tmp_path / "one.csv", rows, HEADER), ReadOptions(rules=bundle.rules)) as file:
        known = file.impressions().known_to(bundle.item_index)
    history = [(time * 10**6, known.items[n] + 30 * (2 - c)) for n, (_, _, time, c) in enumerate(rows)]
    expected = [
        held_chances(bundle.model, history[:n], time, [number % 30]).item()
        for n, (time, number) in enumerate(history)
    ]
    assert expit(model_logits(bundle.model, known)) == pytest.approx(expected, abs=1e-5)
    assert abs(expit(moving_logits(bundle.model, known)) - expected).max() > 0.05

    events = [
        Event(item_id=str(item), time=int(time), event_type=f"is_click={c}") for _, item, time, c in rows
    ]
    with Server(folder / "model", tmp_path / "store") as server:
        replies = [
            server.client().rank("ann", [event.item_id], events=events[:n][-1:], time=event.time)
            for n, event in enumerate(events)
        ]
    assert [reply.items[0].score for reply in replies] == pytest.approx(expected, abs=1e-5)
