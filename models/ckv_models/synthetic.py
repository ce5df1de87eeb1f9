"""Untrained models, for benchmarks and tests: speed and cache behaviour do not depend on training."""

import torch

from ckv_models.bundle import Bundle
from ckv_models.config import ModelConfig
from ckv_models.sequence import SequenceModel


@torch.no_grad()
def random_bundle(config: ModelConfig, seed: int = 0) -> Bundle:
    """Its item ids are `item-0`, `item-1` and so on, from the most popular."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = SequenceModel(config).eval().requires_grad_(False)
        model.item_vectors.normal_(std=0.3 * config.width**-0.5)
        for name, parameter in model.named_parameters():
            if name.endswith(("norm.weight", "norm.bias", "time_bias", "position_bias")):
                parameter.add_(0.3 * torch.randn_like(parameter))
    item_ids = [f"item-{item}" for item in range(config.items)]
    return Bundle(model.round_weights(), item_ids, torch.arange(config.items, 0, -1).float())
