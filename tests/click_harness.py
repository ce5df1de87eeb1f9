"""Untrained click models, and the answers that they should give."""

import math
import random
from dataclasses import replace

import numpy as np
import torch

from ckv_models.click_hold import Hold
from ckv_models.config import ClickConfig, ModelConfig, choose_codes
from ckv_models.synthetic import random_bundle
from ckv_server.engine.filters import Filter

ITEMS = 60
VARIANTS = ("sim-hard", "sim", "eta", "sdim", "twin", "hstu")
LATEST = {"non_clicks": True, "context": (("page", "home"), ("page", "search"), ("phone", "old"))}
"""What the first release's models lack."""
HOLD = Hold(70, 40, (3, 8, 8))
BATCHED = [
    *((variant, "default", {}, {}) for variant in ("sim-hard", "sim", "sdim")),
    *((variant, "default", LATEST | {"hold": HOLD}, {}) for variant in ("eta", "twin", "hstu")),
    ("hstu", "full", LATEST, {}),
    ("hstu", "default", {"hold": HOLD}, {"attention": "codes"}),
]
"""A variant, its code, its other fields and the engine's options, for each way to score a batch."""


def click_bundle(variant, code="default", window=9, width=16, categories=4, seed=0, **more):
    kind = variant.partition("-")[0]
    click = ClickConfig(categories, hard_search=variant == "sim-hard", search_k=3)
    config = ModelConfig(ITEMS, kind, width, 2 if kind == "hstu" else 1, 2, window, click=click, **more)
    return random_bundle(replace(config, codes=None if code == "full" else choose_codes(config, code)), seed)


@torch.no_grad()
def chances(model, history, candidates, context=None):
    """From the model's own pass over a whole history."""
    layers = model.prefill(torch.tensor([history or [0]]), torch.tensor([[len(history)]]))
    rows = [model.context_row(name, (context or {}).get(name)) for name in model.config.context_columns]
    return model.logits(torch.tensor([list(candidates)]), layers, torch.tensor([[rows]]))[0].sigmoid()


def held_chances(model, timed_history, now, candidates, context=None):
    """For a model that holds a user's level. The history is of (time, number), oldest first."""
    hold, history = model.config.hold, [number for _, number in timed_history]
    periods = [math.ceil((time - hold.boundary) / hold.period) for time, _ in [*timed_history, (now, 0)]]
    settled = history[: len(history) - min(15, periods[:-1].count(max(periods)))]
    if len(history) - len(settled) > len(settled[-model.config.window :]) + 3:
        settled = history
    before, after = (chances(model, events, hold.items).logit().mean() for events in (settled, history))
    return (chances(model, history, candidates, context).logit() + before - after).sigmoid()


def mixed_batch(harness, users, now=100):
    """Rows and filters that differ in length, held events, candidates, context and boosts."""
    rng, numbers = random.Random(0), harness.bundle.config.event_numbers
    events = {
        f"user {user}": [(rng.randrange(now), rng.randrange(numbers)) for _ in range(count)]
        for user in range(users)
        for count in [(30, 1, 12, 3, 2)[user % 5]]
    }
    answers, filters = harness.request(events, now), []
    for user in range(users):
        allowed = np.array(sorted(rng.sample(range(ITEMS), (ITEMS, 7, 0, 20)[user % 4])), np.int32)
        context = ({"page": "home"}, None, {"page": "search", "phone": "old"})[user % 3]
        filters.append(Filter(25, allowed=allowed, context=context, boosts=[(allowed[:2], 0.5)] * (user % 2)))
    return torch.stack([answers[user][0] for user in events]), filters


def check_batch(harness, model, filters, rankings, now=100, tolerance=1e-6):
    """That `mixed_batch`'s rankings are those of the model's own pass over each user."""
    for user, (wanted, found) in enumerate(zip(filters, rankings, strict=True)):
        history, items = harness.history(f"user {user}"), wanted.allowed.tolist()
        if not items:
            assert not len(found.items)
            continue
        if model.config.hold:
            expected = held_chances(model, history, now, items, wanted.context)
        else:
            expected = chances(model, [number for _, number in history], items, wanted.context)
        expected[:2] += sum(amount for _, amount in wanted.boosts)
        by_item = dict(zip(items, expected.tolist(), strict=True))
        np.testing.assert_allclose(found.scores, [by_item[item] for item in found.items], atol=tolerance)
        np.testing.assert_allclose(found.scores, sorted(by_item.values())[::-1][: wanted.k], atol=tolerance)


def synthetic_rows(users=80, each=40, seed=0):
    """(user, item, Unix seconds, click, category). Each user likes one of four categories, and no item is
    more popular than another, so only a history can predict a click. Some impressions share a time."""
    rng = random.Random(seed)
    return [
        (
            user,
            item,
            1_700_000_000 + 1000 * (n - n % 2) + user,
            int(rng.random() < 0.05 + 0.85 * liked),
            item % 4,
        )
        for user in range(users)
        for n, item in enumerate(rng.choices(range(ITEMS), k=each))
        for liked in [item % 4 == user % 4]
    ]


def write_rows(path, rows, header="user_id,item_id,timestamp,is_click,category"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path
