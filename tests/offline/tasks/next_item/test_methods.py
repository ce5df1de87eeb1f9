import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from ckv_kernels.layout import CodeSpec
from ckv_models.config import ModelConfig
from ckv_models.pool import Pool
from ckv_models.synthetic import random_bundle
from ckv_offline.research.ablations.variable_rate import ExactSinks, HardEvents, threshold_for
from ckv_offline.research.ablations.verdict import Contrast, verdict
from ckv_offline.tasks.next_item.methods.bottleneck import Bottleneck, divergence
from ckv_offline.tasks.next_item.methods.high_band import band_energy, band_errors
from ckv_offline.tasks.next_item.methods.popularity import club, fit_critic, popularity_information
from ckv_offline.tasks.next_item.methods.structure import StructureLoss, moments
from ckv_offline.tasks.next_item.methods.tail_clip import tail_reach
from ckv_offline.tasks.next_item.methods.user_choice import select
from ckv_offline.training.missing_inputs import withheld


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("share", "cosine"), [(0, 0.8), (0.6, 0.180), (1, -1)])
def test_removing_the_mean_tells_similar_events_apart(share, cosine):
    rows, real = torch.tensor([[[3.0, 1], [3, -1], [50, 50]]]), torch.tensor([[True, True, False]])
    shift, scale = moments(rows, real, share)
    first, second, _ = (rows - shift)[0]
    assert F.cosine_similarity(first, second, dim=0) == approx(cosine, abs=1e-3)
    assert scale.flatten().tolist() == approx([0, 1], abs=1e-5)


def test_the_structure_loss_is_zero_for_a_copy_and_never_looks_ahead():
    loss, teacher, real = StructureLoss(4), torch.randn(2, 6, 4), torch.arange(6).expand(2, 6) < 4
    assert loss(teacher, teacher, real).item() == approx(0, abs=1e-6)
    assert loss(teacher.flip(1), teacher, real) > 0.3
    torch.nn.init.normal_(loss.taps)
    student = torch.randn(2, 6, 4, requires_grad=True)
    loss(student, teacher, real).backward()
    assert torch.equal(student.grad.abs().sum(2) > 0, real)


def test_white_noise_fills_the_bands_evenly():
    energy = band_energy(torch.randn(200, 16, 8))
    assert (energy / energy.sum()).tolist() == approx([0.25] * 4, rel=0.1)


def test_keeping_only_the_slowest_band_loses_the_other_three():
    from scipy.fft import idct

    spectrum = torch.randn(3, 16, 8)
    slow = spectrum * (torch.arange(16) < 4)[:, None]
    teacher, student = (torch.from_numpy(idct(x.numpy(), axis=1, norm="ortho")) for x in (spectrum, slow))
    real = torch.ones(3, 16, dtype=torch.bool)
    real[2, -1], student[2] = False, 100
    assert band_errors(student, teacher, real).tolist() == approx([0, 1, 1, 1], abs=1e-3)
    assert band_errors(student[:, :9], teacher[:, :9], real[:, :9]).tolist() == [0] * 4


def test_the_bottlenecks_rate():
    assert divergence(torch.tensor(1.0), torch.tensor(0.5).log()) == approx(0.818, abs=1e-3)


def test_a_prior_by_index_does_not_charge_for_what_the_index_says():
    indices = torch.arange(200)[:, None] % 2
    private, rates = 32.0 * (2 * indices - 1), {}
    for by_index in (False, True):
        bottleneck = Bottleneck(CodeSpec(pool_size=2, private=1), by_index)
        optimizer = torch.optim.SGD(bottleneck.parameters(), 1e-3)
        for _ in range(80):
            optimizer.zero_grad()
            noisy, rate = bottleneck(private, indices)
            rate.mean().backward()
            optimizer.step()
        rates[by_index] = rate.mean().item()
        assert (noisy - private).std().item() == approx(16, rel=0.2)
    assert rates == approx({False: 2, True: 0}, abs=1e-3)


def test_club_of_a_fair_bit_with_a_tenth_flipped():
    labels = torch.arange(1000) % 2.0
    signs = (2 * labels - 1) * torch.where(torch.arange(1000) < 100, -1, 1)
    assert club(signs * math.log(9), labels) == approx(0.879, abs=1e-3)
    assert club(signs * fit_critic(signs[:, None], labels), labels) == approx(0.879, rel=0.1)


def test_the_popularity_penalty_sees_only_preferences_that_follow_popularity():
    counts, targets = torch.arange(400.0), torch.randint(400, (4000,))
    items = torch.stack((counts / 100, torch.randn(400)), 1)
    biased, fair = (
        popularity_information(torch.tensor(taste).expand(4000, 2), items, targets, counts)
        for taste in ([1.0, 0], [0, 1.0])
    )
    assert biased > 1
    assert fair == approx(0, abs=0.05)
    assert popularity_information(torch.ones(4000, 2), items, targets, torch.ones(400)) == 0


@pytest.mark.parametrize(("conflict", "chosen", "volume"), [(0, [0, 1], 2.639), (0.1, [0, 2], 2.610)])
def test_spice_passes_over_a_gradient_that_conflicts(conflict, chosen, volume):
    gradients = torch.tensor([[3.0, 0], [-2, 0], [0, 0.6]])
    picked = gradients[select(gradients, 2, conflict)]
    assert torch.equal(picked, gradients[chosen])
    assert torch.logdet(torch.eye(2) + picked.T @ picked) == approx(volume, abs=1e-3)


def test_half_the_events_keep_three_quarters_of_the_gain():
    gains = torch.tensor([8.0, 4, 2, 2])
    assert gains[gains <= threshold_for(gains, 0.5)].sum() == 4


def pool_of(private, width=2):
    pool = Pool(CodeSpec(pool_size=2, private=private), width).requires_grad_(False)
    for weights in (pool.encoder, pool.basis):
        weights.copy_(torch.eye(private, width))
    pool.rows.zero_()
    return pool


def test_hard_events_get_the_rich_code_and_the_mask_is_paid_for():
    vectors = torch.arange(1, 17.0)[:, None].expand(16, 2) / 16
    store = HardEvents(pool_of(0), pool_of(2), 2, vectors)
    assert store.mean_bytes(vectors) == 2
    assert torch.equal(store(vectors), vectors * (torch.arange(16) >= 9)[:, None])


def test_only_the_largest_hidden_states_stay_exact():
    model = random_bundle(ModelConfig(10, width=8, layers=1)).model
    hidden = F.normalize(torch.randn(1, 10, 8), dim=2) * torch.arange(1, 11)[:, None]
    norms, nbytes = hidden.norm(dim=2)[0], 2 + 1 / 8 + 0.2 * 30
    sinks = ExactSinks(model.blocks[0], pool_of(0, 8), pool_of(0, 8), nbytes, norms)
    _, key, value, _ = model.blocks[0].project(hidden)
    for cached, exact in zip(model.as_cached(0, key, value), (key, value), strict=True):
        assert torch.equal(cached, exact.half().float() * (norms > 8.5)[:, None])
    assert sinks.mean_bytes(norms) == approx(nbytes)


def test_inputs_are_withheld_by_whole_rows():
    kept = withheld(torch.full((4000, 3, 2), 7), 0.25).flatten(1)
    assert kept.unique(dim=0).tolist() == [[0] * 6, [7] * 6]
    assert (kept == 0).float().mean() == approx(0.25, rel=0.1)


def test_a_fitted_tail_is_as_heavy_as_the_true_one():
    rng = np.random.default_rng(0)
    assert tail_reach(torch.from_numpy(2 * rng.standard_t(3, 8000)), 0.01) == approx(2 * 5.841, rel=0.1)
    assert tail_reach(torch.from_numpy(rng.normal(size=8000)), 0.01) == approx(2.576, rel=0.1)


def falls(share, reach=0.01):
    return Contrast(1 - share, 1, -share - reach, -share + reach, lower_is_better=True)


@pytest.mark.parametrize(
    ("aim", "quality", "kl", "expected"),
    [
        (falls(0.1), falls(0), falls(0), "wins"),
        (falls(0.1), falls(0), falls(-0.03), "wins"),
        (falls(0.03), falls(0), falls(0), "ties"),
        (falls(0.1, reach=0.2), falls(0), falls(0), "ties"),
        (falls(0.1), Contrast(0.98, 1, -0.03, -0.01, lower_is_better=False), falls(0), "trades"),
        (falls(0.1), falls(0), falls(-0.1), "trades"),
        (falls(-0.1), falls(0), None, "loses"),
    ],
)
def test_the_rule_for_a_winner(aim, quality, kl, expected):
    assert verdict(aim, quality, kl) == expected
