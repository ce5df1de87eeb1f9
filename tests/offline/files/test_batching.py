"""The batches for a store, beside the plain query that defines their events, ids and order."""

import logging
import os
import random
import sys
from contextlib import closing

import pytest

from ckv_models import progress
from ckv_offline.files import batching, watching
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions
from ckv_store.base import open_store
from service_harness import Server, ckv, small_bundle


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"time_col": "none"},
        {"order_col": "place", "event_types": ("view",)},
        {"min_label": 3.0},
        {"min_label": 3.0, "keeps_non_clicks": True, "type_col": "none"},
    ],
    ids=str,
)
def test_batches_hold_the_same_events_however_they_are_cut(options, log, monkeypatch):
    for name, size in (("_RANGE_EVENTS", 100), ("_BATCH_EVENTS", 30), ("MOST_EVENTS", 50)):
        monkeypatch.setattr(batching, name, size)
    rng = random.Random(0)
    cells = (
        ["bot"] * 20 + [f"é{n}" for n in range(60)],
        ["a", "a", "b\x1f", "long" * 64],
        [-5, 1_700_000_000, 1_700_000_001],
        ["view", "buy", ""],
        [1, 5, ""],
        [2, 1.5, ""],
    )
    rows = (",".join(str(rng.choice(column)) for column in cells) for _ in range(900))
    log.write("\n".join(["user,item,time,event,rating,place", *rows]))
    with read_events(log.path, ReadOptions(**options)) as file:
        for keep_all in (False, True):
            batches = list(file.batches(keep_all))
            [expected] = file.events(999, keep_all)
            assert [event for batch in batches for event in batch.events()] == expected
            assert len(expected) == file.count(keep_all) and max(map(len, batches)) == 50


def test_a_short_history_that_was_ingested_is_served_without_a_rebuild(log, tmp_path):
    log.write("user,item,time\n" + "".join(f"ann,item-{n},{1_700_000_000 + n}\n" for n in range(5)))
    ckv("ingest", log.path, "--store", tmp_path / "store")
    with closing(open_store(tmp_path / "store")) as store, read_events(log.path) as file:
        store.append([event._replace(user_id="twin") for event in next(file.events(9))])
    small_bundle().save(tmp_path / "model")
    with Server(tmp_path / "model", tmp_path / "store") as server:
        assert server.client().recommend("ann") == server.client().recommend("twin")
        assert server.metric("ckv_cache_rebuilds_total") == 0


def test_slow_work_logs_its_progress_and_the_time_left(log, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    log.write("SELECT i % 999 AS user, i % 77 AS item, 1700000000 + i AS time FROM range(20000) t(i)")
    ckv("ingest", log.path, "--store", tmp_path / "quick")
    assert " left" not in caplog.text
    monkeypatch.setattr(progress, "_LINE_EVERY_SECONDS", 1e-6)
    monkeypatch.setattr(watching, "_POLL_SECONDS", 0.002)
    ckv("ingest", log.path, "--store", tmp_path / "slow")
    for stage in ("reading log", "sorting", "storing"):
        assert any(line.startswith(stage) and "%, 00:" in line for line in caplog.messages), caplog.text


@pytest.mark.long
def test_the_benchmark_compares_two_environments(tmp_path):

    (other := tmp_path / "python").write_text(
        f"#!/bin/sh\nPYTHONPATH='{os.environ.get('PYTHONPATH', '')}' exec '{sys.executable}' \"$@\"\n"
    )
    other.chmod(0o755)
    result = ckv("bench", "ingest", "--rows", 2000, "--release-python", other)
    assert result["speedup"] == result["release_cpu_seconds"] / result["cpu_seconds"] > 0
