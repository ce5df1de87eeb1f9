"""A sample of the queries, keys and values that a model computes on a log."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ckv_models.sequence import SequenceModel
from ckv_offline.batches import Epoch
from ckv_offline.histories import Histories

_BATCH_EVENTS = 2048


@dataclass(frozen=True)
class LayerSample:
    """Each is [events, width], on the host."""

    query: Tensor
    key: Tensor
    value: Tensor


@torch.no_grad()
def sample_activations(model: SequenceModel, histories: Histories, events: int, seed: int) -> list[LayerSample]:
    """About `events` events, thinned evenly from a pass over up to four times as many."""
    rng = np.random.default_rng(seed)
    share = max(0.25, events / histories.lengths.sum())
    inputs: list[Tensor] = []
    hooks = [block.norm.register_forward_pre_hook(lambda _, args: inputs.append(args[0])) for block in model.blocks]
    kept: list[list[Tensor]] = []
    for batch in Epoch(histories, model.config.window, _BATCH_EVENTS, rng, model.item_vectors.device):
        inputs.clear()
        model(batch.items, batch.times, batch.target_times)
        chosen = batch.real & torch.from_numpy(rng.random(batch.real.shape) < share).to(batch.real.device)
        kept.append([hidden[chosen] for hidden in inputs])
        events -= len(kept[-1][0])
        if events <= 0:
            break
    for hook in hooks:
        hook.remove()
    return [
        LayerSample(*(tensor.cpu().contiguous() for tensor in block.project(torch.cat(hidden))[:3]))
        for block, hidden in zip(model.blocks, zip(*kept, strict=True), strict=True)
    ]
