"""The information estimators, each against a known answer and against data with no signal."""

import itertools
import math

import numpy as np
import pytest
import torch
from pytest import approx

from ckv_offline.research.studies import pid
from ckv_offline.research.studies.estimators.infobridge import infobridge
from ckv_offline.research.studies.estimators.infonce import infonce_anchor
from ckv_offline.research.studies.estimators.networks import Pairs
from ckv_offline.research.studies.gray_wyner import saved_bits
from ckv_offline.research.studies.head_roles import explained, score_bits
from ckv_offline.research.studies.pool_browser import telling_items
from ckv_offline.research.studies.readout import read_items
from ckv_offline.research.studies.self_test import gaussian_pair, sliced_information


def halves(*problems):
    x, y = (torch.stack(side) for side in zip(*problems, strict=True))
    pairs = Pairs(x, y, torch.arange(x.shape[1]))
    return map(pairs.take, pairs.user.chunk(2))


@pytest.mark.parametrize("estimator", [infonce_anchor, infobridge])
def test_neural_estimators(estimator, noise):
    x, other = noise(8000, 1), noise(8000, 1)
    dependent, independent = estimator(*halves((x, 0.8 * x + 0.6 * other), (x, other)), 0).mean(1)
    assert dependent == approx(0.511, rel=0.1)
    assert abs(independent) < 0.05


def test_the_anchor_reads_two_bits_from_four_copied_symbols(draw):
    symbols = torch.eye(4)[draw(4, 4000)]
    assert infonce_anchor(*halves((symbols, symbols)), 0).mean() / math.log(2) == approx(2, rel=0.1)


@pytest.mark.parametrize(("correlation", "sliced"), [(0, 0), (0.9, 0.059), (0.999, 0.076)])
def test_sliced_information_saturates(correlation, sliced):
    x, y, _ = gaussian_pair(-4 * math.log(1 - correlation**2), 8, 10_000, torch.Generator().manual_seed(0))
    # 128 slices of so skewed a quantity are a coarse sample of it.
    assert np.mean([sliced_information(x, y, seed) for seed in range(4)]) == approx(
        sliced, rel=0.15, abs=1e-3
    )


@pytest.mark.parametrize(
    ("gate", "bits"),
    [
        (lambda a, b: (a, b, a ^ b), (0, 0, 0, 1)),
        (lambda a, b: (a, b, a & b), (0.311, 0, 0, 0.5)),
        (lambda a, b: (a, b, 2 * a + b), (0, 1, 1, 0)),
        (lambda a, b: (a, a, a), (1, 0, 0, 0)),
        (lambda a, b: (a, b, b), (0, 0, 1, 0)),
    ],
    ids=["xor", "and", "copy", "identical", "private"],
)
def test_decomposition_of_logic_gates(gate, bits):
    rows = torch.tensor([gate(a, b) for a, b in itertools.product((0, 1), repeat=2)])
    assert pid.decompose(pid.count(*rows.T)) == approx(bits, abs=0.001)


def test_false_synergy_in_noise_is_what_the_null_expects(draw):
    index, private, outcome = draw(32, 20_000), draw(8, 20_000), draw(4, 20_000)
    parts = pid.decompose(pid.count(index, private, outcome))
    null = pid.null_added_bits(index, private, outcome, np.random.default_rng(0))
    assert null.mean() == approx(32 * 7 * 3 / (2 * 20_000 * math.log(2)), rel=0.1)
    assert parts.private_only + parts.synergy == approx(null.mean(), rel=0.15)


def test_saved_bits(draw):
    bits = draw(2, 40_000)
    flipped = bits ^ (draw(10, 40_000) == 0)
    assert saved_bits(bits[:20_000], flipped[:20_000], bits[20_000:], flipped[20_000:]).mean() == approx(
        0.531, abs=0.02
    )
    # Counting this table would find about two bits.
    assert saved_bits(*(draw(256, 20_000) for _ in range(4))).mean() == approx(0, abs=0.01)


def test_score_bits(noise, draw):
    labels, scores = draw(2, 20_000).bool().numpy(), noise(20_000).numpy()
    assert score_bits(scores + 2 * labels - 1, labels) == approx(0.486, rel=0.05)
    assert score_bits(scores, labels) == approx(0, abs=0.002)


def test_a_relation_that_only_follows_recency_explains_nothing(noise, draw):
    near = draw(2, 20_000).numpy()
    labels, scores = (near == 1) ^ (draw(10, 20_000) == 0).numpy(), noise(20_000).numpy() + 3 * near
    assert explained(scores, labels, 0 * near) > 0.3
    assert explained(scores, labels, near) < 0.01


@pytest.mark.parametrize(("modulus", "accuracy"), [(16, 1), (4, 0.25), (1, 1 / 16)])
def test_readout(draw, modulus, accuracy):
    seen, asked = draw(16, 5000), draw(16, 5000)
    # The second symbol is noise that no asked row shares, so the reader must fall back on the first.
    codes = (
        torch.stack((seen % modulus, draw(2, 5000)), 1),
        torch.stack((asked % modulus, torch.full((5000,), -1)), 1),
    )
    guesses = read_items(codes[0], seen, torch.ones(5000), codes[1])
    assert (guesses == asked).float().mean() == approx(accuracy, abs=0.02)


def test_telling_items_pass_over_one_that_is_everywhere():
    index = torch.tensor([0] * 10 + [1] * 10)
    items = torch.tensor([9] * 6 + [1, 1, 1, 2] + [9] * 6 + [3] * 4)
    assert telling_items(index, items) == {0: [1, 2], 1: [3]}
    assert telling_items(index, torch.arange(20) % 2) == {}
