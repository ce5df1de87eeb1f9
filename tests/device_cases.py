"""Checks of the Triton engine path, run on a GPU when there is one and in the interpreter otherwise."""

import random

import torch

from engine_harness import ITEMS, Harness, bundle_of, recompute

MODELS = [("sasrec", "default"), ("hstu", "mixed"), ("sasrec", "full")]


def check_step(kind, code, device, rounds):
    """Three users, so that the batch is padded to four. The window is short, so that it slides."""
    bundle, rng = bundle_of(kind, code, window=3), random.Random(0)
    harness = Harness(bundle, backend="triton", device=torch.device(device), page_size=4)
    harness.engine.warm_up()
    now, agreed = 0, []
    for events in [2] + [1] * rounds:
        now += rng.randrange(1, 1000) * 1_000_000
        batch = {user: [(now, rng.randrange(ITEMS)) for _ in range(events)] for user in "abc"}
        for user, (vector, _) in harness.request(batch, 2 * now).items():
            expected, _ = recompute(bundle.model, harness.history(user), 2 * now)
            agreed.append(torch.allclose(vector.cpu(), expected, atol=2e-3))
    assert harness.rebuilds == 0
    assert sum(agreed) >= 0.95 * len(agreed)  # A near-tie in the router may flip a code.
