"""Small logs and settings for the offline tests."""

from dataclasses import replace

import numpy as np
import torch

from ckv_offline.data.histories import Histories
from ckv_offline.training.settings import Settings

CPU = torch.device("cpu")
TINY = Settings(
    width=32,
    layers=1,
    window=32,
    epochs=6,
    distill_epochs=1,
    learning_rate=8e-3,
    dropout=0.1,
    batch_events=512,
)
BRIEF = replace(TINY, width=8, window=8, epochs=2)
START = 1_700_000_000


def histories_of(users):
    """From {user: [item or (item, seconds after START)]}. Plain items are a second apart."""
    rows = [
        [e if isinstance(e, tuple) else (e, i) for i, e in enumerate(events)] for events in users.values()
    ]
    item_ids = sorted({item for row in rows for item, _ in row})
    lengths = np.array([len(row) for row in rows])
    return Histories(
        list(users),
        item_ids,
        np.array([item_ids.index(item) for row in rows for item, _ in row], np.int32),
        np.array([at(seconds) for row in rows for _, seconds in row], np.int64),
        np.cumsum(lengths) - lengths,
        np.cumsum(lengths),
    )


def at(seconds):
    return (START + seconds) * 10**6


def random_users(users=40, items=30, longest=20, seed=0):
    rng = np.random.default_rng(seed)
    return {
        f"u{user}": [f"item-{item}" for item in rng.integers(items, size=rng.integers(1, longest))]
        for user in range(users)
    }


def as_lists(histories):
    return {
        user: [histories.item_ids[item] for item in histories.items[start:end]]
        for user, start, end in zip(histories.user_ids, histories.starts, histories.ends, strict=True)
    }


def same_weights(first, second):
    a, b = first.model.state_dict(), second.model.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def shoppers(users, items=150, seed=0):
    """Baskets of five at one time, mostly drawn from each user's six staples."""
    rng = np.random.default_rng(seed)
    baskets = {}
    for user in range(users):
        staples = rng.choice(items, 6, replace=False)
        drawn = np.where(rng.random(30) < 0.75, rng.choice(staples, 30), rng.integers(items, size=30))
        baskets[f"u{user}"] = [(f"i{item}", 86_400 * (n // 5)) for n, item in enumerate(drawn)]
    return baskets
