"""A setting enters the plan only if validation agrees."""

from dataclasses import replace

import pytest
import torch

from ckv_kernels.layout import CodeSpec
from ckv_models.config import LayerCode
from ckv_offline.data.splits import split_of
from ckv_offline.metrics.intervals import Estimate
from ckv_offline.pipeline import compress
from ckv_offline.research.studies import gray_wyner, pid, residual_modes, shared_codes
from ckv_offline.research.studies import validation as module
from ckv_offline.research.studies.finding import NoChange, Setting
from ckv_offline.research.studies.validation import Validation, agrees
from study_models import blank, catalogue_model, context_of, random_log

SAME, LOWER, HIGHER = Estimate(0, -0.01, 0.01), Estimate(-0.02, -0.03, -0.01), Estimate(0.02, 0.01, 0.03)


def validated(bundle, log=None, **options):
    log = log or random_log(bundle)
    split = split_of(bundle, log)
    context = context_of(bundle, split.train, **options)
    return context, Validation(context, log, split.validation)


@pytest.mark.parametrize(
    ("ndcg", "kl", "smaller", "needs_gain", "kept"),
    [
        (SAME, SAME, False, True, False),
        (SAME, SAME, False, False, True),
        (SAME, SAME, True, True, True),
        (SAME, HIGHER, True, True, False),
        (SAME, LOWER, False, True, True),
        (SAME, Estimate(-0.001, -0.0011, -0.0009), False, True, False),
        (HIGHER, HIGHER, False, True, True),
        (LOWER, LOWER, True, False, False),
    ],
)
def test_the_rule(ndcg, kl, smaller, needs_gain, kept):
    assert agrees(ndcg, kl, 0.1, smaller, needs_gain)[0] == kept


def test_a_worse_code_and_a_larger_one_stay_out_of_the_plan():
    context, validation = validated(catalogue_model())
    for spec, reason in ((CodeSpec(1, 2), "further from the full model"), (CodeSpec(4), "the budget is 8")):
        decision = validation.decide(Setting("", context.plan.with_codes((LayerCode(spec, spec),) * 2)))
        assert not decision.kept and reason in decision.reason
    assert context.plan == context.default


def test_a_first_layer_with_a_row_for_each_item_shares_its_index_at_no_loss():
    context, validation = validated(catalogue_model(), fewest_bytes=True, sample=2000)
    before = context.compressed_held
    decision = validation.decide(gray_wyner.run(context).outcome)
    first, second = context.plan.codes
    assert decision.kept and (first, second.nbytes) == (LayerCode(*[CodeSpec(1, 600)] * 2, shared=True), 1)
    assert validation.scores(context.compressed).kl.max() < 1e-4
    assert context.compressed_held is not before


def test_a_stated_budget_is_spent_and_otherwise_the_default_code_is_matched():
    small, large = (LayerCode(CodeSpec(n), CodeSpec(n), shared=True) for n in (1, 4))
    for fewest_bytes, expected in ((True, small), (False, large)):
        context = context_of(blank(20, layers=1), fewest_bytes=fewest_bytes)
        costs = [{context.default.codes[0]: 0.02, small: 0.021, large: 0.001}]
        assert shared_codes.chosen(context, costs) == (expected,)


def test_a_private_value_that_says_nothing_is_dropped():
    context, validation = validated(blank(20, layers=1))
    assert validation.decide(pid.run(context).outcome).kept
    assert context.plan.codes == (LayerCode(CodeSpec(1), CodeSpec(2)),)
    assert isinstance(pid.run(context).outcome, NoChange)


def test_a_private_value_gives_way_to_a_stage_that_does_more():
    outcome = residual_modes.run(context_of(blank(2000, layers=1))).outcome
    assert outcome.plan.codes == (LayerCode(CodeSpec(2), CodeSpec(2)),)
    assert isinstance(residual_modes.run(context_of(blank(20, layers=1))).outcome, NoChange)


@torch.no_grad()
def test_a_setting_of_distillation_is_tried_by_distilling_and_needs_a_gain():
    bundle = blank(20, layers=1, width=8)
    context, validation = validated(bundle, random_log(bundle, users=24, length=20))
    plan = context.plan.with_settings({"methods.high_band": 0.1})
    decision = validation.decide(Setting("", plan))
    assert decision.figures["distilled"] and not decision.kept and context.plan == context.default
    assert validation.decide(Setting("", plan, needs_gain=False)).kept
    assert context.plan == plan and context.compressed is validation.model(plan, distilled=True)


@torch.no_grad()
def test_a_loss_term_gets_no_credit_for_a_start_that_it_left_alone(monkeypatch):
    def undistilled(full, log, settings, device):
        return compress(full, log, replace(settings, distill_epochs=0), device)

    monkeypatch.setattr(module, "compress", undistilled)
    monkeypatch.setattr(module, "agrees", lambda *_: (True, "it is closer to the full model"))
    bundle = blank(20, layers=1, width=8)
    context, validation = validated(bundle, random_log(bundle, users=24, length=20))
    decision = validation.decide(Setting("", context.plan.with_settings({"methods.high_band": 0.1})))
    assert not decision.kept and decision.reason.startswith("no epoch") and context.plan == context.default
