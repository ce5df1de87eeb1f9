"""Each click model's search against a plain loop, and what a prediction may depend on."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ckv_models.bundle import Bundle
from ckv_models.cache_layout import CacheLayout
from ckv_models.config import BY_ID
from ckv_models.errors import InputError
from click_harness import ITEMS, LATEST, VARIANTS, chances, click_bundle


def plain_reading(model, variant, history, candidate):
    """What one candidate reads from the first layer, event by event."""
    block, config = model.blocks[0], model.config
    history = history[-config.window :]
    events = range(len(history))
    keys, values = block.as_cached(*model.first_layer(torch.tensor(history)))
    normed = block.norm(model.embed(torch.tensor(candidate)))
    if variant == "sdim":
        total = torch.zeros_like(normed)
        for planes, event in itertools.product(block.planes.split(3, dim=1), torch.cat((keys, values), 1)):
            total += event * torch.equal(event @ planes > 0, normed @ planes > 0)
        return total / 16

    projected = block.projection(normed)
    query, own_key = (F.silu(projected) if variant == "hstu" else projected).split(config.width)[:2]
    output = []
    for head, columns in enumerate(torch.arange(config.width).chunk(config.heads)):
        scores = keys[:, columns] @ query[columns] / config.head_size**0.5
        scores += block.lag_bias()[-len(history) :, head]
        if variant == "hstu":
            output.append(F.silu(scores) @ values[:, columns] / config.window)
            continue
        if variant == "sim-hard":
            merits = {t: 0 for t in events if model.categories[history[t]] == model.categories[candidate]}
        elif variant == "sim":
            merits = {t: round(float(keys[t] @ block.search(normed)), 9) for t in events}
        elif variant == "eta":
            merits = {
                t: -((keys[t] @ block.planes > 0) != (own_key @ block.planes > 0)).sum() for t in events
            }
        else:
            merits = dict(enumerate(scores))
        picked = sorted(merits, key=merits.get)[-config.click.search_k :]  # Ties go to the newer.
        output.append(scores[picked].softmax(0) @ values[picked][:, columns])
    return torch.cat(output)


@pytest.mark.parametrize("code", ["full", "default"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_candidate_reads_what_a_plain_loop_finds(variant, code):
    model, rng = click_bundle(variant, code).model.double(), torch.Generator().manual_seed(1)
    history, candidates = (torch.randint(12, (1, 14), generator=rng) for _ in range(2))
    known = torch.arange(1, 15)[None]
    block = model.readers[0]
    query = block.project_query(model.embed(candidates), model.categories[candidates])
    found = block.attend(query, model.prefill(history, known)[0])[0]
    for n, candidate in enumerate(candidates[0].tolist()):
        expected = plain_reading(model, variant, history[0, : n + 1].tolist(), candidate)
        torch.testing.assert_close(found[n], expected)
    assert found.abs().sum() > 0


def test_the_tallies_are_sums_over_the_window():
    model, rng = click_bundle("twin", **LATEST).model.double(), torch.Generator().manual_seed(3)
    items, outcomes = (torch.randint(most, (14,), generator=rng).tolist() for most in (6, 3))
    model.tracked[:6], model.mean_effect[0] = torch.arange(6) % 2 == 0, np.log(0.25)
    model.tracked_share.fill_(0.5)
    numbers = torch.tensor([outcomes]) * ITEMS + torch.tensor([items])
    [kv], candidates = model.prefill(numbers, torch.tensor([[12]])), torch.arange(6)[None]
    found = model.tallies(candidates, kv)[0]
    for candidate, category in enumerate(model.categories[:6]):
        sums = torch.zeros(5, 6, dtype=torch.float64)
        for age, (item, outcome) in enumerate(zip(items[11:2:-1], outcomes[11:2:-1], strict=True)):
            effect, times = model.effects[item], 2 * bool(outcome and model.tracked[item])
            same = bool(category and model.categories[item] == category), item == candidate
            weights = sums.new_tensor([1, 0.5 ** (age / 16), 0.5 ** (age / 3), *same])
            scaled = outcome == 2, effect.sigmoid(), 1, effect - np.log(0.25)
            sums += weights.outer(sums.new_tensor([outcome == 0, outcome == 1, *(times * x for x in scaled)]))
        unlabelled, clicks, misses, due, shown, appeal = sums.T
        odds = (clicks + 2.5) / (misses + 10) / ((due + 2.5) / (shown - due + 10))
        parts = odds.log(), shown / (shown + 12.5), unlabelled.log1p() / 4, appeal / (shown + 2)
        expected = torch.stack(parts, dim=1)
        torch.testing.assert_close(found[candidate], expected.flatten())


@pytest.mark.parametrize("variant", VARIANTS[:-1])
def test_ids_give_what_a_full_cache_gives(variant):
    by_id = click_bundle(variant, **LATEST).model
    full = click_bundle(variant, "full", **LATEST).model
    full.load_state_dict(by_id.state_dict(), strict=False)
    assert torch.equal(*(chances(model, [*range(0, 3 * ITEMS, 13)], range(ITEMS)) for model in (by_id, full)))


@pytest.mark.parametrize(("variant", "kept"), [*((variant, 2) for variant in VARIANTS[:-1]), ("hstu", 8)])
def test_the_events_numbers_are_among_the_reported_bytes(variant, kept):
    config = click_bundle(variant, width=128, **LATEST).config
    assert config.kv_bytes_per_event == CacheLayout(config).event_bytes == kept


def test_only_a_cache_with_the_events_numbers_can_do_without_a_code():
    with pytest.raises(InputError, match="can have no code"):
        replace(click_bundle("twin").config, codes=(BY_ID,))
    with pytest.raises(InputError, match="can have no code"):
        replace(click_bundle("hstu", **LATEST).config, codes=(BY_ID, BY_ID))


@pytest.mark.parametrize("more", [{}, LATEST], ids=["clicks", "outcomes"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_neither_later_events_nor_other_candidates_reach_a_prediction(variant, more):
    model, rng = click_bundle(variant, **more).model.double(), torch.Generator().manual_seed(2)
    history, candidates = (
        torch.randint(n, (2, 25), generator=rng) for n in (ITEMS * (3 if more else 1), ITEMS)
    )
    known = torch.stack((torch.arange(25), torch.arange(25) // 2))
    together = model.logits(candidates, model.prefill(history, known)).sigmoid()
    for row, n in itertools.product(range(2), range(0, 25, 4)):
        alone = chances(model, history[row, : known[row, n]].tolist(), [candidates[row, n]])
        torch.testing.assert_close(together[row, n], alone[0])
    assert not torch.allclose(together[0], chances(model, [], candidates[0].tolist()))


@pytest.mark.parametrize(
    ("variant", "categories", "kept", "full"),
    [
        ("sim-hard", 255, 4, 512),
        ("sim-hard", 256, 4, 512),
        ("sim", 4, 4, 512),
        ("eta", 4, 4, 512),
        ("twin", 4, 4, 512),
        ("sdim", 4, 2, 256),
        ("hstu", 4, 8, 1024),
    ],
)
def test_the_reported_bytes_are_all_that_the_arena_keeps(variant, categories, kept, full):
    config = click_bundle(variant, width=128, categories=categories).config
    assert (config.kv_bytes_per_event, config.full_kv_bytes_per_event) == (kept, full)
    assert CacheLayout(config).event_bytes == kept


@pytest.mark.parametrize(("more", "version"), [({}, 1), (LATEST, 2)])
@pytest.mark.parametrize("variant", ["eta", "sdim", "sim-hard"])
def test_hashes_and_categories_are_fixed_in_the_bundle(variant, more, version, tmp_path):
    bundle = click_bundle(variant, **more)
    bundle.save(tmp_path / "model")
    assert json.loads((tmp_path / "model/bundle.json").read_text())["format_version"] == version
    loaded = Bundle.load(tmp_path / "model")
    assert loaded.config == bundle.config
    assert torch.equal(*(chances(b.model, [*range(9)], range(ITEMS)) for b in (bundle, loaded)))
