"""Two bundles have one encoder version exactly when a user's cached state suits both."""

import random
from dataclasses import replace

import pytest
import torch

from ckv_models.rules import Rules
from engine_harness import ITEMS, bundle_of, recompute


@pytest.mark.parametrize("kind", ["sasrec", "hstu"])
def test_a_weight_leaves_the_version_alone_only_if_no_code_depends_on_it(kind):
    bundle, rng = bundle_of(kind, "full", head="history", history=8, outputs=ITEMS + 3), random.Random(0)
    history = [(second * 10**6, rng.randrange(ITEMS)) for second in range(12)]
    version, (_, codes), kept = bundle.encoder_version, recompute(bundle.model, history, 10**9), set()
    for name, tensor in bundle.model.state_dict().items():
        before = tensor.clone()
        tensor.add_(torch.rand_like(tensor))
        if replace(bundle).encoder_version == version:
            kept.add(name)
            torch.testing.assert_close(recompute(bundle.model, history, 10**9)[1], codes, rtol=0, atol=0)
        tensor.copy_(before)
    assert kept >= {"output_head.untied.weight", "output_head.trends", "layers.2.output.weight", "norm.bias"}
    assert not kept & {"embedding.weight", "layers.2.projection.weight", "layers.1.output.weight"}


def test_the_version_covers_the_items_and_the_rule_on_events_but_not_the_rule_on_replies():
    bundle = bundle_of("sasrec", "default")
    same = [replace(bundle, rules=Rules(include_seen=True)), replace(bundle, training={"note": 1})]
    other = [
        replace(bundle, rules=Rules(event_types=("buy",))),
        replace(bundle, item_ids=bundle.item_ids[::-1]),
    ]
    assert [each.encoder_version == bundle.encoder_version for each in same + other] == [
        True,
        True,
        False,
        False,
    ]
    assert len({each.version for each in [bundle, *same, *other]}) == 5


def test_the_sign_of_a_zero_leaves_the_version_alone():
    """A refresh's running average of the frozen weights drops it."""
    bundle, versions = bundle_of("sasrec", "default"), set()
    for zero in (-0.0, 0.0):
        bundle.model.state_dict()["layers.0.projection.weight"][0, 0] = zero
        versions.add(replace(bundle).encoder_version)
    assert len(versions) == 1
