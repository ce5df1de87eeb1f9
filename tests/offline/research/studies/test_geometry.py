"""The estimators that work on vectors, each against a known answer and against noise."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from ckv_offline.metrics.intervals import bootstrap, event_mean
from ckv_offline.research.studies import svd
from ckv_offline.research.studies.frequency_bands import band_energy
from ckv_offline.research.studies.gray_wyner import split_error
from ckv_offline.research.studies.headroom import blahut_arimoto, gaussian_distortion, water_filling
from ckv_offline.research.studies.norm_balance import private_share
from ckv_offline.research.studies.pool_health import collapse, perplexity
from ckv_offline.research.studies.residual_modes import mode_errors
from ckv_offline.research.studies.sinks import attention_shares, lift

SPECTRUM = torch.tensor([4, 1, 0.25])


def test_spectrum_shares(noise):
    variances, _ = svd.spectrum(noise(50_000, 3) * SPECTRUM.sqrt())
    assert svd.cumulative_shares(variances).tolist() == approx([0.762, 0.952, 1], abs=0.005)


def test_overlap_is_one_for_a_planted_subspace_and_chance_for_noise(noise):
    plane = 3 * noise(4, 64)
    planted = (svd.spectrum(noise(2000, 4) @ plane + noise(2000, 64))[1] for _ in range(2))
    assert svd.overlap(*planted, 4) > 0.99
    assert svd.overlap(*(svd.spectrum(noise(2000, 64))[1] for _ in range(2)), 16) == approx(16 / 64, abs=0.04)


@pytest.mark.parametrize("share", [0, 0.2])
def test_group_share_is_unbiased_in_small_groups(noise, share):
    group = torch.arange(3000).repeat_interleave(3)
    vectors = share**0.5 * noise(3000, 16)[group] + (1 - share) ** 0.5 * noise(9000, 16)
    assert svd.group_share(vectors, group) == approx(share, abs=0.01)


def test_a_common_offset_alone_makes_users_look_alike(noise):
    user, vectors = torch.arange(100).repeat_interleave(20), noise(2000, 32)
    assert svd.mean_cosine(vectors, user) == approx(0, abs=0.02)
    assert svd.mean_cosine(vectors + 3, user) > 0.99


def test_water_filling():
    assert water_filling(SPECTRUM, 0.5) == approx((2, 1.25))
    assert gaussian_distortion(SPECTRUM, 2) == approx(1.25)
    assert gaussian_distortion(torch.zeros(3), 8) == approx(0, abs=1e-6)


def test_blahut_arimoto(noise, draw):
    gaussian = noise(4000, 1), noise(4000, 1), noise(32, 1)
    assert blahut_arimoto(*gaussian, slope=2, rounds=50) == approx((math.log(2), 0.25), rel=0.1)
    # Below the critical slope nothing is worth sending.
    assert blahut_arimoto(*gaussian, slope=0.2, rounds=50) == approx((0, 1), abs=0.05)
    clusters = (10 * draw(4, 2000)[:, None].float() for _ in range(2))
    assert blahut_arimoto(*clusters, 10 * torch.arange(4.0)[:, None], 1) == approx((math.log(4), 0), abs=0.01)


def test_modes_for_each_entry_help_only_where_entries_differ(noise, draw):
    entry, one = draw(2, 20_000), torch.zeros(20_000, dtype=torch.long)
    crossed = [noise(20_000, 1) * torch.eye(2)[entry] for _ in range(2)]
    assert mode_errors(crossed[0], entry, crossed[1], entry)[0] == approx(0, abs=1e-3)
    assert mode_errors(crossed[0], one, crossed[1], one)[0] == approx(0.5, rel=0.1)
    alike = [noise(20_000, 3) * SPECTRUM.sqrt() for _ in range(2)]
    assert mode_errors(alike[0], entry, alike[1], entry)[0] == approx(1.25, rel=0.03)


def test_a_common_index_helps_only_when_keys_and_values_are_related(noise):
    def errors(fitting, held):
        return split_error(fitting, held, 0, 4, seed=0), split_error(fitting, held, 6, 1, seed=0)

    separate, common = errors([noise(3000, 4)] * 2, [noise(3000, 4)] * 2)
    assert common < 0.6 * separate
    separate, common = errors(*([noise(3000, 4), noise(3000, 4)] for _ in range(2)))
    assert common > separate


def test_collapse(noise, draw):
    found = collapse(torch.tensor([[1.0], [3], [5], [7]]), torch.tensor([0, 0, 1, 1]))
    assert found == approx({"nc1": 0.25, "rnc1": 0.0625})
    assert collapse(noise(5000, 8), draw(4, 5000))["nc1"] > 500


def test_perplexity():
    assert perplexity(torch.arange(16).repeat(5)) == approx(16)
    assert perplexity(torch.full((50,), 7)) == approx(1)


def test_two_of_64_equal_dimensions_carry_their_share(noise):
    vectors, private, user = noise(4000, 64), torch.arange(64) < 2, torch.arange(4000) // 40
    assert private_share(vectors * ~private, vectors * private, user).value == approx(0.031, abs=0.002)
    assert private_share(vectors, 0 * vectors, user).value == 0


def test_sink_lift():
    scores, due, user = torch.zeros(5, 100), torch.full((5,), 0.01), torch.arange(5)
    assert lift(attention_shares(scores, softmax=True)[:, 0], due, user).value == approx(1)
    assert lift(attention_shares(scores - 1, softmax=False)[:, 0], due, user).value == approx(1, abs=1e-4)
    scores[:, 0] = math.log(11)
    assert lift(attention_shares(scores, softmax=True)[:, 0], due, user).value == approx(10)


def test_bands(noise):
    white = noise(200, 64, 8)
    assert band_energy(white) / band_energy(white).sum() == approx([0.25] * 4, abs=0.015)
    slow = torch.cos(torch.pi * (torch.arange(64) + 0.5)[:, None] * torch.arange(16) / 64)
    smoothed = slow @ torch.linalg.pinv(slow) @ white
    assert band_energy(smoothed - white) / band_energy(white) == approx([0, 1, 1, 1], abs=1e-3)


def test_intervals_cover_the_truth_and_count_users_not_events(noise):
    intervals = [bootstrap(noise(100)) for _ in range(100)]
    assert 88 <= sum(low < 0 < high for _, low, high in intervals) < 100
    user = torch.arange(100).repeat_interleave(50)
    _, low, high = event_mean(noise(100)[user], user)
    assert high - low == approx(2 * 1.96 / np.sqrt(100), rel=0.25)
