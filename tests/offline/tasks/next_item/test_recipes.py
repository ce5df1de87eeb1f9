"""The paper's recipe, shared codes, and a log unlike MovieLens."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from ckv_kernels.layout import CodeSpec
from ckv_models.bundle import Bundle
from ckv_models.config import LayerCode
from ckv_models.errors import InputError
from ckv_models.sequence import SequenceModel
from ckv_offline.compression.pool_start import start_collective
from ckv_offline.data.histories import Histories
from ckv_offline.pipeline import check_plan, compress, train_bundle
from ckv_offline.tasks.next_item.activations import sample_activations
from ckv_offline.tasks.next_item.batches import Epoch
from ckv_offline.tasks.next_item.evaluation import evaluate
from ckv_offline.tasks.next_item.objectives import SoftmaxLoss
from ckv_offline.tasks.next_item.paper_loss import PaperLoss, balance_loss, peak_loss
from ckv_offline.tasks.next_item.ranking import user_vectors
from ckv_offline.training.settings import Settings
from engine_harness import Harness
from offline_logs import CPU, TINY, histories_of, shoppers

PAPER = replace(TINY, recipe="paper", epochs=6, width=16, learning_rate=0.02)


def test_the_papers_recipe_learns_and_is_served_as_it_was_evaluated(tmp_path):
    log = histories_of({f"u{u}": [f"i{(u + i) % 50}" for i in range(12)] for u in range(150)})
    train_bundle(log, PAPER, CPU, tmp_path / "b")
    bundle = Bundle.load(tmp_path / "b")
    result = evaluate(bundle, log, CPU)
    assert result["model"]["ndcg@10"] > 3 * result["popularity"]["ndcg@10"]
    assert bundle.config.kv_bytes_per_event == 4 and bundle.config.codes[0].router == "linear"
    assert Settings.load(None, bundle).layer_codes(bundle.config)[0].router == "nearest"

    known, harness = log.known_to(bundle.item_index), Harness(bundle, dtype=torch.float64)
    starts, ends = known.starts[:5], known.ends[:5]
    expected = user_vectors(bundle.model.double(), known, starts, ends, known.times[ends - 1])
    for user, vector in enumerate(expected):
        steps = [(int(known.times[i]), int(known.items[i])) for i in range(starts[user], ends[user])]
        torch.testing.assert_close(harness.request({user: steps}, steps[-1][0])[user][0], vector)


def test_the_gate_alone_gives_the_router_a_gradient(log):
    config = PAPER.model_config(len(log.item_ids))
    model = SequenceModel(replace(config, codes=PAPER.layer_codes(config)))
    batch = next(iter(Epoch(log, 8, 64, np.random.default_rng(0), CPU)))
    PaperLoss(SoftmaxLoss(torch.ones(config.items), 8), 0, 0)(model, batch).backward()
    assert all(parameter.grad.any() for parameter in model.blocks[0].keys.parameters())


def test_the_papers_losses_have_their_known_values():
    assert balance_loss(100 * torch.eye(8)) == pytest.approx(0, abs=1e-6)
    assert balance_loss(100 * torch.eye(8)[[0, 0]]) == pytest.approx(math.log(8))
    assert peak_loss(torch.tensor([0.0, 100.0])) == pytest.approx(math.log(2) / 2)


def test_what_the_papers_recipe_cannot_do_is_refused(full, log, tmp_path):
    one, two = ({"keys": {"stages": n}, "values": {"stages": n}} for n in (1, 2))
    for message, attempt in {
        "no full cache": lambda: replace(PAPER, kv="full"),
        "--keep-full": lambda: check_plan(PAPER, tmp_path / "b", tmp_path / "full"),
        "one stage": lambda: check_plan(replace(PAPER, codes=[two]), tmp_path / "b", None),
        "linear router": lambda: check_plan(
            replace(TINY, codes=[one | {"router": "linear"}]), tmp_path, None
        ),
        "cannot start from a bundle": lambda: Settings.load(None, full, recipe="paper"),
        "use it with ckv train": lambda: compress(full, log, PAPER, CPU),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()


def test_a_shared_code_restores_keys_from_the_values_code(full, log):
    [sample] = samples = sample_activations(full.model, log.known_to(full.item_index), 4000, 0)

    def errors(spec, shared):
        model = start_collective(full.model, (LayerCode(spec, spec, shared),), samples, 0)
        pairs = zip(model.as_cached(0, sample.key, sample.value), (sample.key, sample.value), strict=True)
        return [((cached - exact).square().mean() / exact.var(0).mean()).item() for cached, exact in pairs]

    assert max(errors(CodeSpec(1, full.config.items), True)) < 1e-6
    assert sum(errors(CodeSpec(2, 32), True)) < sum(errors(CodeSpec(1, 32), False))  # Two bytes each.
    assert errors(CodeSpec(1, 32, 2), True)[0] < errors(CodeSpec(1, 32), True)[0]


@pytest.mark.parametrize(
    "items, events, given, expected",
    [
        (3000, 9000, {}, (0.5, 1.0)),
        (3000, 9000, {"dropout": 0}, (0, 1.0)),
        (3000, 90_000, {}, (0.2, 0.05)),
        (300, 900, {"weight_decay": 0}, (0.2, 0)),
    ],
)
def test_a_sparse_log_gets_more_regularisation_unless_it_is_set(items, events, given, expected):
    numbers, span = np.arange(events), np.array([0, events])
    log = Histories(["u"], list(map(str, range(items))), numbers % items, numbers, span[:1], span[1:])
    chosen = Settings(**given).suited_to(log)
    assert (chosen.dropout, chosen.weight_decay) == expected


def test_a_log_of_repeats_in_baskets_is_learned(tmp_path):
    log = histories_of(shoppers(200))
    result = evaluate(train_bundle(log, replace(TINY, epochs=3), CPU, tmp_path / "b"), log, CPU)
    assert result["include_seen"]
    assert result["model"]["hr@10"] > 1.5 * max(
        result[name]["hr@10"] for name in ("popularity", "last_item_only")
    )
