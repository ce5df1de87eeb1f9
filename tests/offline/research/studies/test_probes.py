"""Known answers for `automata`, `rare_signals` and `pool_merging`."""

import copy
import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ckv_models.errors import InputError
from ckv_offline.compression.plan import read_plan
from ckv_offline.pipeline import compress
from ckv_offline.research.ablations.probes import erased
from ckv_offline.research.studies import automata, pool_merging, rare_signals
from ckv_offline.research.studies.automata import Answer, Oracle, ask_at_random, learn
from ckv_offline.research.studies.finding import NoChange
from ckv_offline.research.studies.options import StudyOptions
from ckv_offline.research.studies.run import study
from ckv_offline.tasks.next_item.methods.merging import merge_rows, sample_gradients
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings
from offline_logs import CPU
from study_models import VALUE, blank, catalogue_model, context_of, log_of, random_log, silence

SECRET = (2, 0, 3, 1, 1, 2, 0, 3)


def examining(context, model):
    context.given = replace(context.bundle, model=model)
    return context


def lock(words, broken):
    """It says only whether an odd number of the secret's letters is in. A wrong one starts it again."""
    answers = []
    for word in words:
        done = 0
        for letter in word:
            done = done + 1 if SECRET[done : done + 1] == (letter,) else 0
        answers.append(Answer(done % 2, 9 if broken and done == len(SECRET) else done % 2))
    return answers


def test_the_automaton_finds_a_deep_parting_that_as_many_random_histories_miss():
    ours, control, sound = (Oracle(partial(lock, broken=broken)) for broken in (True, True, False))
    machine = learn(ours, 4, np.random.default_rng(0))
    fresh = ask_at_random(control, 4, np.random.default_rng(0), len(ours.known))
    assert ours.partings()[0] == SECRET and not control.partings()
    assert len(machine.states) == len(SECRET) + 2  # The empty history has no answer, so it has its own.
    assert all(machine.answer(word) == control.known[word] for word in fresh)
    assert len(control.known) == len(ours.known) <= automata.QUERIES
    learn(sound, 4, np.random.default_rng(0))
    assert not sound.partings()


def test_automata_fails_a_model_whose_values_are_lost_and_passes_the_same_model():
    context = context_of(catalogue_model())
    same = automata.run(examining(context, context.full))
    assert same.outcome.passed and not same.listings and not same.figures["lengths"]
    silence((broken := copy.deepcopy(context.full)).blocks[0], VALUE)
    finding = automata.run(examining(context, broken))
    assert not finding.outcome.passed
    expected, instead, *history = finding.listings["Where they part"][1]
    assert expected != instead and history and set(history) <= set(context.bundle.item_ids)


def test_rare_signals_fails_when_rare_items_are_erased_though_the_mean_error_is_small():
    bundle, rng = catalogue_model(), np.random.default_rng(0)
    items = np.where(
        rng.random((200, 40)) < 0.015, rng.integers(20, 600, (200, 40)), rng.integers(20, size=(200, 40))
    )
    context = context_of(bundle, log_of(bundle, items))
    sound = rare_signals.run(context)
    assert sound.outcome.passed and sound.figures["kept"].value == pytest.approx(1, abs=0.01)
    noisy = copy.deepcopy(exact := context.compressed)
    noisy.blocks[0].output.weight.mul_(0.7)
    harmless, lost = (
        rare_signals.run(examining(context, m)) for m in (noisy, erased(exact, np.arange(20, 600)))
    )
    assert not lost.outcome.passed and lost.figures["kept"].value == pytest.approx(0, abs=0.01)
    assert lost.control["kept_of_usual_items"].value > 0.9
    assert harmless.outcome.passed and harmless.control["mean_kl"] > lost.control["mean_kl"]


def test_rare_signals_is_inconclusive_if_the_model_ignores_the_past():
    assert rare_signals.run(context_of(blank(40, window=1))).outcome.inconclusive


def test_rows_that_differ_only_where_predictions_do_not_look_merge_first():
    rows = torch.tensor([[0.0, 0], [0, 3], [1, 0], [1, 3]])
    merged = partial(merge_rows, rows, torch.tensor([1.0, 2, 1, 2]), size=2)
    assert sorted(merged(torch.tensor([1.0, 0]).diag()).tolist()) == [[0, 2], [1, 2]]
    assert sorted(merged(torch.eye(2)).tolist()) == [[0.5, 0], [0.5, 3]]


def test_the_gradients_give_the_fisher_information(noise):
    """Moving one event's value by a small d adds a KL of about d·Fd / 2."""
    bundle = blank(30, layers=1, window=2)
    model, log, step = bundle.model, random_log(bundle, users=4000, length=2), 0.05 * noise(32)
    gradients = sample_gradients(model, log, 4000, 0)[1][0].value
    items = torch.from_numpy(log.items[log.starts, None]).long()
    exact, moved = (
        (model(items, cache=lambda _, k, v, d=d: (k, v + d))[:, 0] @ model.item_vectors.T)
        .double()
        .log_softmax(1)
        for d in (0, step)
    )
    divergence = float((exact.exp() * (exact - moved)).sum(1).mean())
    assert float((gradients @ step).square().mean()) / 2 == pytest.approx(divergence, rel=0.15)


def test_a_pool_with_twins_is_merged_in_the_bundle_and_one_without_is_kept(tmp_path):
    bundle = catalogue_model()
    assert isinstance(pool_merging.run(context_of(bundle)).outcome, NoChange)
    bundle.model.embedding.weight[300:] = bundle.model.embedding.weight[:300] + 1e-4 * torch.linspace(
        -1, 1, 32
    )
    log = random_log(bundle)
    results = study(bundle, log, StudyOptions(("pool_merging",), sample=4096), tmp_path)
    assert results["studies"]["pool_merging"]["outcome"] == "setting"
    assert json.loads((tmp_path / "plan.json").read_text())["settings"] == {"methods.pool_merging": 2}
    settings = read_plan(tmp_path / "plan.json", bundle).applied(Settings(distill_epochs=0))
    pool, (_, values) = (
        compress(bundle, log, settings, CPU).model.blocks[0].values,
        bundle.model.first_layer(torch.arange(600)),
    )
    assert pool.rows.shape[:2] == (1, 300)
    assert torch.equal(*pool.encode(values).split(300)) and len(pool.encode(values).unique(dim=0)) == 300


@pytest.mark.parametrize("table", [{"pool_merging": 1}, {"pool_merging": 5}, {"lookalikes": 1.5}])
def test_settings_out_of_range_are_refused(table):
    with pytest.raises(InputError, match=f"methods.{min(table)} must be"):
        Methods.from_table(table)
