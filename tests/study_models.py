"""Synthetic logs and hand-made models whose right answers are known."""

import numpy as np
import torch

from ckv_models.config import ModelConfig
from ckv_models.synthetic import random_bundle
from ckv_offline.data.histories import Histories
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.options import StudyOptions

WIDTH = 32
QUERY, KEY, VALUE = (slice(part * WIDTH, (part + 1) * WIDTH) for part in range(3))


def random_log(bundle, users=200, length=40):
    """Items drawn evenly, so that a history says nothing about the next item."""
    items = np.random.default_rng(0).integers(bundle.config.items, size=(users, length))
    return log_of(bundle, items)


def log_of(bundle, items):
    users, length = items.shape
    starts = np.arange(users) * length
    times = np.tile(np.arange(length), users) * 600 * 10**6
    names = [f"user-{user}" for user in range(users)]
    return Histories(names, bundle.item_ids, items.ravel().astype(np.int32), times, starts, starts + length)


def context_of(bundle, log=None, **options):
    return StudyContext(bundle, log or random_log(bundle), StudyOptions(**{"sample": 4096, **options}))


def blank(items, **shape):
    """A model whose predictions are sharp enough to move when its cache does."""
    bundle = random_bundle(ModelConfig(items, **{"width": WIDTH, "window": 8, **shape}))
    bundle.model.norm.weight.mul_(10)
    return bundle


def silence(block, part):
    block.projection.weight[part] = 0
    block.projection.bias[part] = 0


def catalogue_model():
    """Only the first layer's values matter, and they are 600 unrelated vectors."""
    bundle = blank(600)
    first, second = bundle.model.blocks
    for block, part in ((first, KEY), (second, KEY), (second, VALUE)):
        silence(block, part)
    first.output.weight.mul_(4)
    return bundle


def low_rank_model():
    """The first layer has 100 distinct vectors, and the second's values fill eight dimensions."""
    bundle = blank(100)
    first, second = bundle.model.blocks
    silence(second, KEY)
    silence(second, VALUE)
    generator = torch.Generator().manual_seed(0)
    out, into = (torch.linalg.qr(torch.randn(WIDTH, 8, generator=generator)).Q for _ in range(2))
    second.projection.weight[VALUE] = 8 * out @ into.T
    first.output.weight.mul_(8)
    return bundle
