"""A sample of the keys and values that a model computes on a log."""

import numpy as np
import torch
from torch import Tensor

from ckv_models.sequence import SequenceModel
from ckv_offline.compression.pool_start import LayerSample
from ckv_offline.data.histories import Histories
from ckv_offline.tasks.next_item.batches import Epoch

_BATCH_EVENTS = 2048


@torch.no_grad()
def sample_activations(
    model: SequenceModel, histories: Histories, events: int, seed: int
) -> list[LayerSample]:
    """About `events` events, thinned evenly from a pass over up to four times as many."""
    rng = np.random.default_rng(seed)
    share = max(0.25, events / histories.lengths.sum())
    computed: list[Tensor] = []

    def cache(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        computed.extend((key, value))
        return model.as_cached(layer, key, value)

    kept = []
    for batch in Epoch(histories, model.config.window, _BATCH_EVENTS, rng, model.device):
        computed.clear()
        model(batch.items, batch.times, batch.target_times, cache=cache)
        chosen = batch.real & torch.from_numpy(rng.random(batch.real.shape) < share).to(batch.real.device)
        kept.append([vectors[chosen].cpu() for vectors in computed])
        events -= len(kept[-1][0])
        if events <= 0:
            break
    joined = [torch.cat(parts) for parts in zip(*kept, strict=True)]
    return [LayerSample(*pair) for pair in zip(joined[0::2], joined[1::2], strict=True)]
