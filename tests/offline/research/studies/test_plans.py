"""Planted models get the plans that they were built to need."""

import itertools

import numpy as np
import pytest
from pytest import approx

from ckv_kernels.layout import CodeSpec
from ckv_offline.research.studies import rate_distortion
from ckv_offline.research.studies.context import specs_of
from ckv_offline.research.studies.estimators.allocation import cheapest, cheapest_uniform
from study_models import catalogue_model, context_of, low_rank_model


def planned(bundle):
    finding = rate_distortion.run(context_of(bundle, budgets=(6,)))
    return specs_of(finding.outcome.plan.codes), finding.figures["budgets"]["6"]


def test_a_catalogue_in_the_first_layer_gets_a_row_for_each_item_and_no_byte_is_wasted():
    (first_keys, first_values, *second), result = planned(catalogue_model())
    assert first_values == CodeSpec(1, 1024)
    assert [spec.nbytes for spec in (first_keys, *second)] == [1, 1, 1]
    assert result["kl"] < 1e-5


def test_low_rank_values_in_the_second_layer_get_private_values():
    (*first, second_keys, second_values), result = planned(low_rank_model())
    assert second_values.private >= 8
    assert [(spec.stages, spec.pool_size) for spec in first] == [(1, 256)] * 2
    assert second_keys.nbytes == 1
    assert result["kl"] < 0.1 * result["uniform_kl"]


@pytest.mark.parametrize("seed", range(5))
def test_the_allocation_is_the_best_that_brute_force_finds(seed):
    rng = np.random.default_rng(seed)
    specs = [CodeSpec(1), CodeSpec(2), CodeSpec(1, 512), CodeSpec(2, private=1), CodeSpec(4)]
    costs = [{spec: rng.random() / spec.nbytes for spec in specs} for _ in range(4)]

    def total(choice):
        return sum(cost[spec] for cost, spec in zip(costs, choice, strict=True))

    allowed = [c for c in itertools.product(specs, repeat=4) if sum(spec.nbytes for spec in c) <= 8]
    assert list(map(total, cheapest(costs, 8, 3))) == approx(sorted(map(total, allowed))[:3], abs=1e-4)
    uniform = sorted(total(choice) for choice in allowed if choice[:2] == choice[2:])
    assert list(map(total, cheapest_uniform(costs, 4, 3))) == approx(uniform[:3], abs=1e-4)
