"""Exports, swaps, rollbacks and saved codes."""

from contextlib import closing
from dataclasses import replace
from unittest.mock import ANY

import pytest
import torch

from ckv_offline.files.event_file import read_histories
from ckv_store.base import open_store
from ckv_store.events import RESERVED_PREFIX, StoreError
from ckv_store.events import Event as Stored
from collectivekv import ItemUpdate, ModelStatus
from service_harness import (
    ADMIN,
    ITEMS,
    NotStarted,
    Server,
    best,
    ckv,
    events_of,
    eventually,
    model_scores,
    refused,
    scored,
    small_bundle,
)

HISTORY = [11 * n % 97 for n in range(70)]


@pytest.mark.parametrize("name", ["events.parquet", "events.csv", "it's [1].CSV.gz"])
def test_an_export_reads_back_exactly_and_has_no_load_test_user(tmp_path, name):
    ids = ["007", "7", "NA", "null", " padded ", 'a,"b"', "two\nlines", "=1+1", "é😀"]
    events = [
        Stored(user, item, 1_700_000_000_000_001 + n // 2, f"id {n}", ["", "buy"][n % 2])
        for user in ids
        for n, item in enumerate(ids)
    ]
    with closing(open_store(tmp_path / "store")) as store:
        store.append([*events, Stored("7", "undated"), Stored(f"{RESERVED_PREFIX}1", "7")])
        out = tmp_path / name
        assert ckv("store", "export", "--store", tmp_path / "store", "--out", out) == {
            "users": 9,
            "events": 82,
        }
        assert ckv("ingest", out, "--store", tmp_path / "store")["duplicates"] == 82
        assert ckv("ingest", out, "--store", tmp_path / "copy")["accepted"] == 82
        with closing(open_store(tmp_path / "copy")) as copy:
            assert [copy.history(user, 99) for user in ids] == [store.history(user, 99) for user in ids]
    assert sorted(read_histories(out).user_ids) == sorted(ids)


def test_an_export_that_cannot_be_made_leaves_nothing(tmp_path):
    with pytest.raises(StoreError, match="not a store"):
        ckv("store", "export", "--store", tmp_path / "store", "--out", tmp_path / "a.csv")
    assert not list(tmp_path.iterdir())
    open_store(tmp_path / "store").close()
    for out, message in (("a.xlsx", "must end with"), ("missing/a.csv", "No such file")):
        with pytest.raises(StoreError, match=message):
            ckv("store", "export", "--store", tmp_path / "store", "--out", tmp_path / out)
    assert ckv("store", "export", "--store", tmp_path / "store", "--out", tmp_path / "a.csv")["events"] == 0


@pytest.fixture
def path(bundle, tmp_path):
    bundle.save(tmp_path / "models" / "current")
    return tmp_path / "models" / "current"


@pytest.fixture
def start(path, tmp_path):
    return lambda *flags, bundle=path: Server(bundle, tmp_path / "store", "--admin-token", ADMIN, *flags)


def assert_serves(client, bundle, history=HISTORY):
    known = [bundle.item_index[f"item-{n}"] for n in history if f"item-{n}" in bundle.item_index]
    scores = model_scores(bundle.model, known)
    reply = client.recommend("u", 500, include_seen=True)
    assert reply.model_version == bundle.version
    assert scored(reply) == pytest.approx(dict(zip(bundle.item_ids, scores.tolist(), strict=True)), abs=1e-4)


def test_a_swap_from_the_same_path_counts_new_items_and_can_be_rolled_back(bundle, path, start):
    newer, history = small_bundle(1, items=ITEMS + 20), [*HISTORY, ITEMS + 5]
    newer.item_ids.reverse()
    with start() as server:
        client, reach = server.client(token=ADMIN), ("--target", server.target, "--token", ADMIN)
        refused("FAILED_PRECONDITION", client.rollback_model)
        client.ingest(events_of(history, "u"))
        assert_serves(client, bundle, history)
        newer.save(path)
        assert ckv("model", "load", path, *reach) == {
            "model_version": newer.version,
            "previous_model_version": bundle.version,
            "warnings": [],
            "encoder_version": newer.encoder_version,
            "canary_version": "",
            "canary_share": 0,
            "live_quality": [ANY],
        }
        misses = server.metric("ckv_cache_misses_total")
        assert_serves(client, newer, history)
        assert server.metric("ckv_cache_misses_total") == misses  # The swap warmed the user first.
        assert client.load_model("current") == ModelStatus(
            newer.version, bundle.version
        )  # A retry is harmless.
        assert ckv("model", "rollback", *reach) == ckv("model", "status", *reach)
        assert_serves(client, bundle, history)
        server.kill()
    with start() as server:  # The path still holds the model that was rolled back.
        assert_serves(server.client(), bundle, history)
        server.client(token=ADMIN).rollback_model()
        assert_serves(server.client(), newer, history)


def test_a_restart_keeps_a_swap_unless_it_names_a_new_deployment(bundle, path, start, tmp_path):
    second, third = small_bundle(2), small_bundle(3)
    second.save(path.with_name("second"))
    third.save(path.with_name("third"))

    def started(*flags, **named):
        with start(*flags, **named) as server:
            client = server.client(token=ADMIN)
            version = client.get_model().model_version
            client.load_model("second")
            return version

    assert [started(), started(), started("--forget-swaps")] == [
        bundle.version,
        second.version,
        bundle.version,
    ]
    assert started(bundle=path.with_name("third")) == third.version
    with closing(open_store(tmp_path / "store")) as store:
        assert set(store.bundle_versions()) == {second.version, third.version}
        store.drop_bundle(second.version)
    with pytest.raises(NotStarted, match="--forget-swaps"):
        start(bundle=path.with_name("third"))


def test_the_catalogue_follows_a_swap(bundle, path, start):
    replace(bundle, item_ids=bundle.item_ids[::-1]).save(path.with_name("reversed"))
    with start() as server:
        client = server.client(token=ADMIN)
        client.update_items([ItemUpdate(f"item-{ITEMS - 1}", hidden=True)])
        client.load_model("reversed")
        assert client.recommend(k=1).item_ids == [f"item-{ITEMS - 2}"]


def test_a_bad_bundle_is_refused_and_the_old_one_keeps_serving(bundle, path, start, tmp_path):
    small_bundle(4).save(tmp_path / "outside")
    path.with_name("link").symlink_to(tmp_path / "outside")
    small_bundle(5).save(path.with_name("damaged"))
    (path.with_name("damaged") / "items.json").write_text("[]")
    overflowing = small_bundle(6)
    overflowing.model.norm.weight.fill_(torch.finfo().max)
    overflowing.save(path.with_name("overflowing"))
    small_bundle(7, window=60_000).save(path.with_name("large"))
    with start("--cache-bytes", "400KB") as server:
        client = server.client(token=ADMIN)
        client.ingest(events_of(HISTORY, "u"))
        for name in ("../outside", tmp_path / "outside", "link"):
            refused("PERMISSION_DENIED", client.load_model, name)
        reasons = {
            "missing": "not exist",
            "damaged": "checksum",
            "overflowing": "finite|disagree",
            "large": "--cache-bytes",
            "a\0": "null",
        }
        for name, reason in reasons.items():
            refused("INVALID_ARGUMENT", client.load_model, name, match=reason)
        assert_serves(client, bundle)
        assert server.metric("ckv_model_swaps_total", result="refused") == 8


@pytest.mark.parametrize("crash", [False, True])
def test_a_restart_costs_a_read_and_not_a_rebuild(bundle, start, crash):
    with start() as server:
        client = server.client()
        client.recommend("u", events=events_of(HISTORY[:10]))
        for first in range(10, 64, 9):  # Never rebuilt, so only the stop or the background can save it.
            client.recommend("u", events=events_of(HISTORY[first : first + 9]))
        assert server.metric("ckv_cache_rebuilds_total") == 0
        if crash:
            eventually(lambda: server.metric("ckv_saved_codes_total", result="saved"))
            server.kill()
    with start() as server:
        server.client().ingest(events_of(HISTORY[64:66], "u"))
        assert_serves(server.client(), bundle, HISTORY[:66])
        assert (server.metric("ckv_cache_loads_total"), server.metric("ckv_cache_rebuilds_total")) == (1, 0)
        top = server.client().recommend("u").item_ids
    assert top == best(model_scores(bundle.model, HISTORY[:66]), 10, set(range(ITEMS)) - set(HISTORY[:66]))
