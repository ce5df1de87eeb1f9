from dataclasses import replace

import pytest
import torch

from ckv_models.errors import InputError
from ckv_offline.pipeline import train_bundle
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.training.muon import Muon, orthogonalised
from ckv_offline.training.settings import Settings
from offline_logs import CPU, TINY, histories_of


@pytest.mark.parametrize("seed", range(3))
def test_singular_vectors_stay_and_the_values_come_near_one(seed):
    torch.manual_seed(seed)
    left, right = torch.linalg.qr(torch.randn(2, 16, 16))[0]
    matrices = torch.stack([scale * (left * torch.logspace(-1.5, 0, 16)) @ right for scale in (1e-3, 1e3)])
    inner = left.T @ orthogonalised(matrices) @ right.T
    values = inner.diagonal(dim1=1, dim2=2)
    assert (inner - values.diag_embed()).abs().max() < 1e-3
    assert values.min() > 0.6 and values.max() < 1.25


def test_each_square_of_a_stack_moves_as_far_whatever_its_gradient():
    stack = torch.zeros(12, 4, requires_grad=True)
    stack.grad = torch.cat([scale * torch.eye(4) for scale in (100, -0.01, 0)])
    Muon([stack], lr=0.1, weight_decay=0).step()
    large, small, none = stack.detach().split(4)
    assert torch.allclose(large, -small, atol=1e-4) and large.diag().max() < -0.02 and not none.any()


def test_it_is_the_default_only_from_scratch(tmp_path):
    log = histories_of({f"u{u}": [f"i{(u + i) % 50}" for i in range(12)] for u in range(60)})
    muon, adamw = (
        train_bundle(log, replace(TINY, kv="full", epochs=1, **how), CPU, tmp_path / str(len(how)))
        for how in ({}, {"optimizer": "adamw"})
    )
    ours, theirs = (bundle.model.blocks[0].projection.weight for bundle in (muon, adamw))
    assert muon.training["full"]["settings"]["optimizer"] == "muon" and not torch.equal(ours, theirs)
    assert Settings.load(None, muon).optimizer == "adamw"
    for settings, name in ((Settings, "sgd"), (ClickSettings, "adamw")):
        with pytest.raises(InputError, match="optimizer"):
            settings(optimizer=name)
