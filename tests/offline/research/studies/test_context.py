"""What the studies measure is what the model computes, and planted faults are found."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

from ckv_kernels.layout import CodeSpec
from ckv_models.config import LayerCode
from ckv_offline.compression.pool_start import LayerSample, start_collective
from ckv_offline.data.lengths import counting_up
from ckv_offline.research.studies import (
    head_roles,
    information,
    norm_balance,
    pool_health,
    positional_heads,
    readout,
    self_test,
    sinks,
    svd,
)
from ckv_offline.research.studies.sampling.probe import Probe
from ckv_offline.research.studies.sampling.trace import Slot
from ckv_offline.tasks.next_item.ranking import user_vectors
from study_models import KEY, QUERY, VALUE, WIDTH, blank, context_of, log_of, random_log, silence


@pytest.fixture(scope="module", params=["sasrec", "hstu"])
def context(request):
    bundle = blank(300, kind=request.param, time_buckets=30 if request.param == "hstu" else 1)
    log = random_log(bundle, users=80)
    made = context_of(bundle, replace(log, ends=log.ends - np.arange(80) % 39))
    codes = (
        LayerCode(CodeSpec(1, 512), CodeSpec(2, 16, 1)),
        LayerCode(CodeSpec(0, private=2), CodeSpec(2, 8)),
    )
    made.adopt(made.plan.with_codes(codes))
    return made


def test_the_groups_share_no_user(context):
    users = np.concatenate(list(context.users.values()))
    assert len(set(users)) == len(users)


def test_a_trace_ends_in_the_vectors_that_evaluation_ranks_with(context):
    log, users = context.histories, context.users["held"]
    ends = log.ends[users] - 1
    for model, trace in ((context.full, context.held), (context.compressed, context.compressed_held)):
        expected = user_vectors(model, log, log.starts[users], ends, log.times[ends])
        distances = (expected[:, None] - trace.output[trace.lengths.cumsum(0) - 1]).abs().amax(2)
        assert distances.amin(1).max() < 0.01


def test_the_pools_are_those_that_compression_starts_from(context):
    samples = [
        LayerSample(context.fitting[layer, "key"], context.fitting[layer, "value"]) for layer in range(2)
    ]
    started = start_collective(context.full, context.plan.codes, samples, context.seed)
    torch.testing.assert_close(context.compressed.state_dict(), started.state_dict())
    keys, _ = started.first_layer(torch.arange(300))
    torch.testing.assert_close(started.blocks[0].keys(keys), keys)


def test_the_probe_measures_kl(context):
    (batch,) = panel = context.panels["held"]
    probe = Probe(context.full, panel, context.scored_items)
    swaps = {slot: lambda _, exact, slot=slot: slot.pool(context.compressed)(exact) for slot in context.slots}
    full, ours = (
        (batch.outputs(model, 16) @ model.item_vectors.T).log_softmax(2)
        for model in (context.full, context.compressed)
    )
    each, valid = (full.exp() * (full - ours)).sum(2), batch.valid[:, -16:]
    assert probe.divergence(swaps) == approx((each * valid).sum(1) / valid.sum(1), rel=0.01, abs=1e-4)
    assert probe.divergence({}).max() == 0


def test_attention_without_sinks_has_no_lift(context):
    context = context_of(context.bundle, random_log(context.bundle, users=800))
    for found in sinks.run(context).figures.values():
        assert (found["lift"], found["null"]) == approx((1, 1), abs=0.35)


def test_a_planted_sink_is_found():
    bundle = blank(100, layers=1, window=32)
    block, item = bundle.model.blocks[0], bundle.model.item_vectors[7].mul_(5)
    silence(block, QUERY)
    block.projection.bias[QUERY] = 0.05
    block.projection.weight[KEY] = block.norm(item * WIDTH**0.5)
    finding = sinks.run(context_of(bundle, random_log(bundle, users=400), sample=8192))
    assert finding.figures["layer 1"]["lift"] > 5
    assert finding.outcome.passed and "sinks of layer 1" in finding.outcome.text

    context = context_of(bundle, random_log(bundle, users=400), sample=8192)
    values = Slot(0, "value").pool(context.compressed)
    values.rows[0, values.route(0, bundle.model.first_layer(torch.tensor([7]))[1])] += 100
    values.rows[1] = 0
    outcome = sinks.run(context).outcome
    assert not outcome.passed and "sinks of layer 1 are badly coded" in outcome.text


@pytest.mark.parametrize("personal", [True, False])
def test_a_personal_residual_is_found_only_where_it_was_planted(personal, noise):
    """An item is a loud common part, plus a quiet part that marks the users who meet it."""
    bundle, rng = blank(200, layers=1), np.random.default_rng(0)
    block, vectors = bundle.model.blocks[0], bundle.model.item_vectors
    vectors.zero_()[:, :4], vectors[:, 4:] = (
        noise(20, 4).repeat(10, 1),
        0.08 * noise(10, 28).repeat_interleave(20, 0),
    )
    block.projection.weight[KEY] = torch.eye(WIDTH)
    groups = rng.integers(10, size=(200, 1 if personal else 40))
    finding = svd.run(context_of(bundle, log_of(bundle, 20 * groups + rng.integers(20, size=(200, 40)))))
    assert finding.figures["layer 1 K"]["residual_is_more_personal"] == personal
    assert finding.figures["layer 1 K"]["shared"]
    assert finding.figures["layer 1 K"]["item_share"] == approx(1, abs=1e-3)


def copying_model():
    """Predicts recent items through its first head, and attends evenly with the other three."""
    bundle = blank(8, layers=1, heads=4)
    model, block = bundle.model, bundle.model.blocks[0]
    for parameter in model.parameters():
        parameter.zero_()
    model.item_vectors.copy_(torch.eye(8, WIDTH))
    model.norm.weight.fill_(1)
    block.norm.weight.fill_(1)
    block.projection.weight[VALUE] = torch.eye(8, WIDTH).repeat(4, 1)
    block.output.weight[:8, :8] = 5 * torch.eye(8)
    block.output.weight[:8, 8:] = 0.05 * torch.eye(8).repeat(1, 3)
    block.log_slopes.copy_(torch.tensor([-0.7, -20, -20, -20]))
    return bundle


def repeating_log(bundle):
    """Most events repeat the one before the last."""
    rng = np.random.default_rng(0)
    items = rng.integers(8, size=(600, 40))
    for step in range(2, 40):
        items[:, step] = np.where(rng.random(600) < 0.8, items[:, step - 2], items[:, step])
    return log_of(bundle, items)


def test_the_one_head_that_reads_order_is_found():
    bundle = copying_model()
    finding = positional_heads.run(context_of(bundle, repeating_log(bundle)))
    assert finding.outcome.text.startswith("Order rests on layer 1 head 1")
    assert finding.outcome.passed and finding.figures["concentration"] > 0.9
    assert positional_heads.run(context_of(bundle)).outcome.inconclusive
    assert positional_heads.concentration([0.2] * 4 + [-1]) == approx(0.25)


def test_a_cache_that_loses_the_order_fails():
    bundle = copying_model()
    context = context_of(bundle, repeating_log(bundle))
    Slot(0, "value").pool(context.compressed).rows.zero_()
    outcome = positional_heads.run(context).outcome
    assert not outcome.passed and "takes 100% of its worth" in outcome.text


@pytest.mark.parametrize("damaged", [False, True])
def test_a_head_that_finds_the_same_item_fails_only_if_its_keys_are_lost(damaged):
    bundle = blank(12, layers=1)
    projection = bundle.model.blocks[0].projection
    projection.weight[QUERY] = projection.weight[KEY]
    context = context_of(bundle)
    if damaged:
        keys = Slot(0, "key").pool(context.compressed)
        keys.rows.zero_(), keys.basis.zero_()
    outcome = head_roles.run(context).outcome
    assert outcome.passed != damaged and ("same item" in outcome.text) == damaged


def test_the_self_test_fails_an_estimator_that_sees_information_everywhere(monkeypatch):
    monkeypatch.setattr(self_test, "_SAMPLES", 1024)
    for name in ("infonce_anchor", "infobridge"):
        monkeypatch.setattr(self_test, name, lambda train, test, seed: torch.ones(test.x.shape[:2]))
    finding = self_test.run(context_of(blank(12)))
    assert not finding.outcome.passed and "independence" in finding.figures["failed"]["InfoBridge"]


def test_the_information_gate_fails_a_cache_that_forgets():
    bundle = copying_model()
    context = context_of(bundle, repeating_log(bundle), sample=8192)
    values = Slot(0, "value").pool(context.compressed)
    values.rows.zero_()
    finding = information.run(context)
    assert finding.outcome.passed is False, finding.summary
    assert finding.figures["infonce_nats"]["compressed"].value < 0.05 < finding.control["lost_nats"].low


def test_a_collapsed_pool_and_a_clipped_private_value_are_found():
    context = context_of(blank(300))
    assert pool_health.run(context).outcome.passed
    context = context_of(context.bundle)
    keys = Slot(1, "key").pool(context.compressed)
    keys.rows[0, 4:] += 100
    keys.step /= 16
    health, balance = pool_health.run(context).outcome, norm_balance.run(context).outcome
    assert not health.passed and health.text.startswith("Few rows are in use in layer 2 K, stage 1:")
    assert not balance.passed and balance.text.startswith("The step is too fine in layer 2 K: compress")


def test_a_step_too_coarse_for_a_private_value_is_found():
    context = context_of(blank(300))
    assert norm_balance.run(context).outcome.passed
    context = context_of(context.bundle)
    Slot(1, "key").pool(context.compressed).step *= 256
    outcome = norm_balance.run(context).outcome
    assert not outcome.passed and outcome.text.startswith("The step is too coarse in layer 2 K")


def shop_log(bundle):
    """Visits of three events, of which a third are purchases. Only those are predicted."""
    log, rng = random_log(bundle, users=60, length=30), np.random.default_rng(1)
    types = (rng.random(len(log.items)) < 1 / 3).astype(np.uint8)
    log = replace(
        log, times=log.times // (1800 * 10**6) * 1800 * 10**6, types=types, type_names=("view", "buy")
    )
    return log.in_visits().typed(["buy"], ["buy"])


def test_types_visits_and_windows_are_traced_as_evaluation_reads_them():
    bundle = blank(50, kind="hstu", time_buckets=30, types=("buy",), visits=True, windows=(8, 3))
    bundle.model.type_vectors.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    context = context_of(bundle, log := shop_log(bundle))
    users, trace = context.users["held"], context.held
    firsts = log.visit_numbers(log.starts[users] + 1)
    counts = log.visit_numbers(log.ends[users]) - firsts
    cases = log.cases(np.repeat(users, counts), np.repeat(firsts, counts) + counting_up(counts))
    starts, ends = cases.starts[cases.firsts], cases.ends[cases.firsts]
    expected = user_vectors(context.full, log, starts, ends, log.times[ends])
    distances, case = (trace.output[trace.predicts, None] - expected).abs().amax(2).min(1)
    assert distances.max() < 0.01 and sorted(case.tolist()) == list(range(len(expected)))
    targets = set(zip(cases.groups.tolist(), log.items[cases.targets].tolist(), strict=True))
    assert set(zip(case.tolist(), trace.next_item[trace.predicts].tolist(), strict=True)) <= targets


def test_a_shared_code_is_traced_as_the_model_reads_it():
    made = context_of(blank(300), budgets=(2,))
    model, trace = made.compressed, made.compressed_held
    assert all(code.shared for code in model.config.codes)
    outputs = [batch.outputs(model, 10**6)[batch.valid] for batch in made.panels["held"]]
    torch.testing.assert_close(trace.output, torch.cat(outputs), rtol=0, atol=1e-3)
    torch.testing.assert_close(
        trace[0, "key"], made.held[0, "key"], rtol=0, atol=5e-3
    )  # A row for each item.
    assert all(trace.codes(Slot(n, "key")).equal(trace.codes(Slot(n, "value"))) for n in range(2))
    assert readout.run(made).figures["accuracy"]["layer 1"]["whole code"] == 1
