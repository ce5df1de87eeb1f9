"""The rule for three seeds."""

from dataclasses import asdict

import pytest

from ckv_offline.metrics.seeds import Figures, SeededRow
from ckv_offline.research.ablations.table import draw


def row(aim, guard=None):
    guard = guard and Figures("cost", guard, (1, 1, 1), lower_is_better=True)
    return SeededRow("ours", "plain", "small", Figures("gain", aim, (1, 1, 1), lower_is_better=False), guard)


@pytest.mark.parametrize(
    ("aim", "guard", "verdict"),
    [
        ((1.1, 1.1, 1.01), None, "wins"),
        ((1.1, 1.1, 1.1), (1.2, 1.2, 0.99), "wins"),
        ((1.1, 1.1, 1.1), (1.1, 1.1, 1.1), "trades"),
        ((2, 2, 1), None, "ties"),
        ((1.04, 1.04, 1.04), (0.5, 0.5, 0.5), "ties"),
        ((0.9, 0.9, 0.9), None, "loses"),
        ((1, 1, 1), (1.1, 1.1, 1.1), "loses"),
    ],
)
def test_a_verdict_needs_every_seed_and_the_margin(aim, guard, verdict):
    assert row(aim, guard).verdict == verdict


def test_the_table_shows_means_and_each_seeds_difference():
    tables = draw({"log": {"contests": {"new": [asdict(row((1.5, 2, 2.5), (1, 1, 1)))]}}}, ["old"])
    assert list(tables) == ["three-seeds"]
    cells = "| ours | plain | log, small | gain: 2 / 1 | +0.5, +1, +1.5 | cost: 1 / 1 | wins |"
    assert tables["three-seeds"].splitlines()[-1] == cells
