"""Untrained click models, and the answers that they should give."""

from dataclasses import replace

import torch

from ckv_models.config import ClickConfig, ModelConfig, choose_codes
from ckv_models.synthetic import random_bundle

ITEMS = 60
VARIANTS = ("sim-hard", "sim", "eta", "sdim", "twin", "hstu")


def click_bundle(variant, code="default", window=9, width=16, categories=4, seed=0):
    kind = variant.partition("-")[0]
    click = ClickConfig(categories, hard_search=variant == "sim-hard", search_k=3)
    config = ModelConfig(ITEMS, kind, width, 2 if kind == "hstu" else 1, 2, window, click=click)
    return random_bundle(replace(config, codes=None if code == "full" else choose_codes(config, code)), seed)


@torch.no_grad()
def chances(model, history, candidates):
    """From the model's own pass over a whole history."""
    pasts = model.remember(torch.tensor([history or [0]]), torch.tensor([[len(history)]]))
    return model.logits(torch.tensor([list(candidates)]), pasts)[0].sigmoid()
