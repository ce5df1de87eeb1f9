"""Untrained models, for benchmarks and tests: speed and cache behaviour do not depend on training."""

import torch

from ckv_models.bundle import Bundle
from ckv_models.click_model import ClickModel, new_model
from ckv_models.config import ModelConfig
from ckv_models.heads import HistoryHead


@torch.no_grad()
def random_bundle(config: ModelConfig, seed: int = 0) -> Bundle:
    """Its item ids are `item-0`, `item-1` and so on, from the most popular."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = new_model(config).eval().requires_grad_(False)
        model.item_vectors.normal_(std=0.3 * config.width**-0.5)
        for name, parameter in model.named_parameters():
            if name.endswith(("norm.weight", "norm.bias", "time_bias", "position_bias")):
                parameter.add_(0.3 * torch.randn_like(parameter))
        if config.outputs:
            model.output_head.item_vectors.normal_(std=0.3 * config.width**-0.5)
        if config.types:
            model.type_vectors.normal_(std=0.3 * config.width**-0.5)
        if isinstance(head := model.output_head, HistoryHead):
            head.trends.exponential_()
            head.trend_weights.normal_(std=0.1)
            head.temperature.fill_(0.8)
            head.blend.copy_(torch.tensor([2.0, 0.3, -0.5, -1.0]))
        if isinstance(model, ClickModel):
            model.categories.random_(model.category_embedding.num_embeddings)
            model.prior.normal_(std=0.3)
            model.head[-1].get_parameter("weight").normal_(std=0.5)
            if config.non_clicks:
                model.effects.normal_(std=0.5)
                model.tally_weights.normal_(std=0.3)
                model.tracked.bernoulli_(0.8)
            if config.context:
                model.context_table[1:].normal_(std=0.3)
    item_ids = [f"item-{item}" for item in range(config.output_items)]
    return Bundle(model.round_weights(), item_ids, torch.arange(config.output_items, 0, -1).float())
