"""A synthetic event log in which the history says much more than its last item does."""

import csv
from pathlib import Path

import numpy as np

_TOPICS, _TOPIC_ITEMS, _TASTES = 25, 20, 2
_START = 1_700_000_000


def write_synthetic_log(path: Path, users: int, seed: int = 0) -> None:
    """Each user likes two of 25 topics, and two events in five are a passing trend that tells nothing.

    So a model must look past the last item to learn both tastes. Nobody meets an item twice.
    """
    rng = np.random.default_rng(seed)
    trends = 100
    names = [f"topic{topic:02}-{item:02}" for topic in range(_TOPICS) for item in range(_TOPIC_ITEMS)]
    names += [f"trend-{item:02}" for item in range(trends)]
    appeal = 1 / np.arange(2, _TOPIC_ITEMS + 2)
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("user_id", "item_id", "timestamp"))
        for user in range(users):
            liked = np.zeros((_TOPICS, _TOPIC_ITEMS))
            liked[rng.choice(_TOPICS, _TASTES, replace=False)] = 0.6 * appeal / appeal.sum() / _TASTES
            chances = np.concatenate((liked.ravel(), np.full(trends, 0.4 / trends)))
            items = rng.choice(len(names), rng.integers(14, 32), replace=False, p=chances)
            times = _START + np.cumsum(rng.integers(10, 86_400, len(items)))
            writer.writerows(
                (f"user-{user}", names[item], time) for item, time in zip(items, times, strict=True)
            )
