import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ckv_models.config import ModelConfig
from ckv_models.synthetic import random_bundle
from ckv_offline.tasks.next_item.batches import Epoch
from ckv_offline.tasks.next_item.objectives import SoftmaxLoss
from offline_logs import CPU, histories_of, random_users

ITEMS = 30
POPULARITY = torch.arange(ITEMS).float() ** 2


@pytest.fixture(scope="module")
def batch():
    [batch] = Epoch(histories_of(random_users(items=ITEMS)), 32, 10_000, np.random.default_rng(0), CPU)
    assert len(batch.targets) > 256  # More than one chunk of rows.
    return batch


def model_of(seed):
    return (
        random_bundle(ModelConfig(ITEMS, width=8, layers=1, window=32), seed).model.train().requires_grad_()
    )


def all_logits(model, batch):
    return model(batch.items, batch.times, batch.target_times)[batch.real] @ model.item_vectors.T


def assert_same_gradients(model, ours, reference):
    parameters = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(ours, parameters),
        torch.autograd.grad(reference, parameters),
        atol=1e-6,
        rtol=1e-4,
    )


@pytest.mark.parametrize("teacher_weight", [0.0, 0.7])
def test_the_hand_applied_gradient_is_autograds(batch, teacher_weight):
    model, teacher = model_of(0), model_of(1)
    loss = SoftmaxLoss(POPULARITY, negatives=ITEMS)(model, batch, None, teacher, teacher_weight)
    logits, taught = all_logits(model, batch), all_logits(teacher, batch).detach().softmax(1)
    wanted = torch.lerp(F.one_hot(batch.targets, ITEMS).float(), taught, teacher_weight)
    torch.testing.assert_close(loss, F.cross_entropy(logits, batch.targets))
    assert_same_gradients(model, loss, F.cross_entropy(logits, wanted))


def test_sampled_negatives_are_corrected_and_never_the_target(batch):
    model, loss = model_of(0), SoftmaxLoss(POPULARITY, negatives=10)
    torch.manual_seed(0)
    drawn = loss._draw()[0][1:]
    torch.manual_seed(0)
    ours = loss(model, batch)
    logits, chances = all_logits(model, batch), F.normalize((POPULARITY + 1).sqrt(), p=1, dim=0)
    negatives = (logits - (10 * chances).log())[:, drawn].masked_fill(batch.targets[:, None] == drawn, -1e9)
    sampled = torch.cat((logits.gather(1, batch.targets[:, None]), negatives), 1)
    reference = F.cross_entropy(sampled, torch.zeros_like(batch.targets))
    torch.testing.assert_close(ours, reference)
    assert_same_gradients(model, ours, reference)
