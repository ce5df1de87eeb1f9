"""Saved codes come from a store that others write to, and the kernels check no index."""

from array import array
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ckv_server.engine.core import Engine, Update
from ckv_server.engine.filters import Filter
from ckv_server.engine.options import EngineOptions
from ckv_server.serving.snapshots import pack, unpack
from ckv_store.code_tags import CodeTagger
from ckv_store.events import HistoryVersion
from click_harness import click_bundle
from engine_harness import bundle_of
from fuzzing import mutated, rounds, unhurried

VERSION = HistoryVersion(40, bytes(range(16)))
TAGGER = CodeTagger(bytes(32))
MODELS = {
    "mixed": lambda: bundle_of("hstu", "mixed"),
    "shared": lambda: bundle_of("sasrec", "shared"),
    "wide": lambda: bundle_of("sasrec", "wide", window=1),
    "full": lambda: bundle_of("sasrec", "full"),
    "click": lambda: click_bundle("sim-hard"),
    "outcomes": lambda: click_bundle("hstu", non_clicks=True),
}


@cache
def engine_of(name):
    return Engine(MODELS[name](), EngineOptions(1 << 22))


@cache
def snapshot_of(name, length=40):
    step = 4 if name == "outcomes" else 1  # So that its events have all three outcomes.
    return engine_of(name).encoder(VERSION, [(n * 10**8, step * n) for n in range(length)], range(length))


def answer(engine, snapshot, tokens=()):
    vectors, [result] = engine.advance([Update(None, snapshot, tokens, None, 2 * 10**15)])
    if result is None or result.row is None:
        return None
    return engine.search.search(vectors, [Filter(5, result.seen)])[0].scores.tolist()


def check_safe(engine, snapshot):
    """First what the kernels would follow blindly, and then the kernels themselves."""
    records, items = snapshot.records, range(engine.config.items)
    for layer, code in enumerate(engine.config.codes or ()):
        for spec, rows in zip((code.keys, code.values), records.layer(layer), strict=True):
            assert (spec.unpack(rows)[0] < spec.pool_size).all()
    numbers = [*(number for _, number in snapshot.recent), *map(int, records.columns.get("number", ()))]
    assert all(0 <= number < len(items) * (3 if engine.config.non_clicks else 1) for number in numbers)
    assert all(item in items for item in snapshot.seen)
    for tokens in ((), [(10**15, 1)], [(30 * 10**8, 2)] * 32):
        assert np.isfinite(answer(engine, snapshot, tokens) or 0).all()


@pytest.mark.parametrize("length", [0, 1, 16, 17, 40])
@pytest.mark.parametrize("name", MODELS)
def test_sound_codes_give_the_same_answer(name, length):
    engine, snapshot = engine_of(name), snapshot_of(name, length)
    assert answer(engine, unpack(pack(snapshot), engine)) == answer(engine, snapshot)


@unhurried
def test_mutated_codes_are_dropped_or_safe_even_with_a_right_tag():
    kept = 0
    for rng in rounds("saved-codes", 700):
        name = rng.choice(list(MODELS))
        engine, data = engine_of(name), pack(snapshot_of(name, rng.choice([0, 1, 17, 40, 40, 40])))
        tagged = TAGGER.attach(data, "u")
        assert (damaged := mutated(rng, tagged)) == tagged or TAGGER.check(damaged, "u") is None
        if snapshot := unpack(mutated(rng, data), engine):
            check_safe(engine, snapshot)
            kept += 1
    assert kept > 50


def with_rows(snapshot, change):
    records = snapshot.records.map(lambda tensor: tensor.clone())
    change(records)
    return replace(snapshot, records=records)


UNSAFE = {
    "an index past its pool": ("mixed", lambda s: with_rows(s, lambda rows: rows.values[0][3, 0].fill_(5))),
    "a wide index past its pool": ("wide", lambda s: with_rows(s, lambda rows: rows.keys[0][3, 1].fill_(3))),
    "a vector that is not finite": ("full", lambda s: with_rows(s, lambda rows: rows.keys[1].fill_(np.inf))),
    "times out of order": ("mixed", lambda s: with_rows(s, lambda rows: rows.columns["time"][0].fill_(9))),
    "an unknown category": ("click", lambda s: with_rows(s, lambda rows: rows.columns["category"].fill_(5))),
    "an unknown outcome": (
        "outcomes",
        lambda s: with_rows(s, lambda rows: rows.columns["number"].fill_(180)),
    ),
    "an unknown recent item": ("mixed", lambda s: replace(s, recent=[*s.recent[:-1], (10**15, 60)])),
    "recent events out of order": ("full", lambda s: replace(s, recent=s.recent[::-1])),
    "no recent events": ("mixed", lambda s: replace(s, recent=[])),
    "no rows": ("mixed", lambda s: replace(s, records=s.records.map(lambda tensor: tensor[:0]))),
    "a negative seen item": ("mixed", lambda s: replace(s, seen=array("i", [-1, 2]))),
    "seen items out of order": ("mixed", lambda s: replace(s, seen=array("i", [2, 1]))),
}


@pytest.mark.parametrize("fault", UNSAFE)
def test_unsafe_codes_are_dropped(fault):
    name, spoil = UNSAFE[fault]
    assert unpack(pack(spoil(snapshot_of(name))), engine_of(name)) is None


@pytest.mark.parametrize("at", [24, 28, 32])
def test_a_huge_count_takes_no_memory(at, monkeypatch):
    engine, data = engine_of("full"), bytearray(pack(snapshot_of("full")))
    data[at : at + 4] = b"\xff" * 4
    monkeypatch.setattr(engine.layout, "empty", None)
    assert unpack(bytes(data), engine) is None


def test_rows_beyond_those_kept_are_left_out():
    engine, snapshot = engine_of("full"), snapshot_of("full")
    padded = replace(snapshot, records=snapshot.records.map(lambda tensor: tensor.repeat(9, 1)))
    assert len((found := unpack(pack(padded), engine)).records) == engine.layout.kept_events
    assert answer(engine, found) == answer(engine, snapshot)
