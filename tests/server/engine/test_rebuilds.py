"""The CPU's own rebuild gives the codes that the model gives."""

import random
from dataclasses import replace

import pytest
import torch

from ckv_models.synthetic import random_bundle
from ckv_server.engine.core import Engine
from ckv_server.engine.options import EngineOptions
from engine_harness import ITEMS, bundle_of, in_float64, recompute


def history_of(length, rng):
    """With ties, and gaps of every size."""
    now, history = 0, []
    for _ in range(length):
        now += rng.choice([0, 0, 1, 3, 60, 5000]) * 1_000_000
        history.append((now, rng.randrange(ITEMS)))
    return history


@pytest.mark.parametrize("window", [1, 9, 270])
@pytest.mark.parametrize("code", ["default", "mixed", "wide", "shared"])
@pytest.mark.parametrize("kind", ["sasrec", "hstu"])
def test_a_rebuild_gives_the_models_codes_at_any_length(kind, code, window):
    bundle, rng = bundle_of(kind, code, window), random.Random(0)
    engine, model = Engine(bundle, EngineOptions(1 << 22)), in_float64(bundle)
    same = []
    for length in (1, 31, 33, 257, 2 * window + 20, engine.encoder.reach + 40):
        history = history_of(length, rng)
        records = engine.encoder(0, history, ()).records
        assert len(records) == min(length, engine.layout.kept_events)
        for layer, expected in enumerate(recompute(model, history, 0)[1]):
            found = torch.cat((records.keys[layer], records.values[layer]), 1)
            same += (found == torch.cat(expected, 1)[-len(found) :]).all(1).tolist()
    assert sum(same) >= 0.998 * len(same)  # A near-tie may go the other way in float32.


@pytest.mark.parametrize("sharpness", [1, 8])
def test_a_window_long_enough_for_factors_gives_the_same_codes(sharpness):
    bundle, history = bundle_of("sasrec", "default", 1100), history_of(1500, random.Random(0))
    for block in bundle.model.blocks:
        block.projection.weight[: bundle.config.width] *= sharpness**2
    records = Engine(bundle, EngineOptions(1 << 22)).encoder(0, history, ()).records
    for layer, expected in enumerate(recompute(in_float64(bundle), history, 0)[1]):
        found = torch.cat((records.keys[layer], records.values[layer]), 1)
        assert (found == torch.cat(expected, 1)[-len(found) :]).all(1).float().mean() >= 0.995


@pytest.mark.parametrize("search", ["auto", "faiss"])
def test_a_rebuild_pauses_in_every_layer(search):
    engine, pauses = Engine(bundle_of("sasrec", "default"), EngineOptions(1 << 22, search=search)), []
    engine.encoder(0, history_of(40, random.Random(0)), (), lambda: pauses.append(None))
    assert len(pauses) >= engine.config.layers


@pytest.mark.parametrize("windows", [(5, 40, 9), (40, 1, 40)])
@pytest.mark.parametrize("kind", ["sasrec", "hstu"])
def test_a_rebuild_honours_event_types_and_each_layers_window(kind, windows):
    config = replace(bundle_of(kind, "default", 40).config, windows=windows, types=("buy", "cart"))
    bundle, rng = random_bundle(config), random.Random(0)
    history = [(time, item + ITEMS * rng.randrange(3)) for time, item in history_of(200, rng)]
    fused, plain = (
        Engine(bundle, EngineOptions(1 << 22, search=search)).encoder(0, history, ()).records
        for search in ("auto", "faiss")
    )
    for ours, theirs in zip(fused.tensors, plain.tensors, strict=True):
        assert (ours != theirs).sum() <= 1
