"""Each click model's search against a plain loop, and what a prediction may depend on."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from ckv_models.bundle import Bundle
from ckv_models.cache_layout import CacheLayout
from click_harness import ITEMS, VARIANTS, chances, click_bundle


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


@pytest.mark.parametrize("variant", VARIANTS)
def test_neither_later_events_nor_other_candidates_reach_a_prediction(variant):
    model, rng = click_bundle(variant).model.double(), torch.Generator().manual_seed(2)
    history, candidates = (torch.randint(ITEMS, (2, 25), generator=rng) for _ in range(2))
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


@pytest.mark.parametrize("variant", ["eta", "sdim", "sim-hard"])
def test_hashes_and_categories_are_fixed_in_the_bundle(variant, tmp_path):
    bundle = click_bundle(variant)
    bundle.save(tmp_path / "model")
    loaded = Bundle.load(tmp_path / "model")
    assert loaded.config == bundle.config
    assert torch.equal(*(chances(b.model, [*range(9)], range(ITEMS)) for b in (bundle, loaded)))
