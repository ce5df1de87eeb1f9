"""How far predictions move from the full model's when keys or values are swapped."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from ckv_models.sequence import SequenceModel
from ckv_offline.research.studies.sampling.panel import Batch, Panel
from ckv_offline.research.studies.sampling.trace import Slot

Swap = Callable[[Batch, Tensor], Tensor]
"""Given a batch and the exact vectors of its last positions, the vectors to attend to."""

_PREDICTIONS = 6000
_MOST_PER_USER = 16


class Probe:
    """KL(full ‖ swapped) in nats, over `items`, for the predictions after each user's newest events."""

    def __init__(self, model: SequenceModel, panel: Panel, items: Tensor) -> None:
        self._model, self._panel, self._items = model, panel, model.output_head.item_vectors[items]
        users = sum(len(batch.items) for batch in panel)
        count = min(max(_PREDICTIONS // users, 1), _MOST_PER_USER)
        self._asked = [_newest_predictions(batch, count) for batch in panel]
        self._each = torch.cat([asked.sum(1) for asked in self._asked])
        # KL = logsumexp(ours) − logsumexp(full) − E_full[ours − full], and that mean is linear in the output.
        self._full = self._outputs({})
        self._normaliser = self._log_sums(self._full)
        self._mean_item = torch.cat(
            [(x @ self._items.T).softmax(1) @ self._items for x in self._full.split(128)]
        )

    def divergence(self, swaps: Mapping[Slot, Swap]) -> Tensor:
        """Each user's mean."""
        outputs = self._outputs(swaps)
        each = self._log_sums(outputs) - self._normaliser - ((outputs - self._full) * self._mean_item).sum(1)
        return (torch.repeat_interleave(self._each).bincount(each.double()) / self._each).clamp(min=0)

    def _outputs(self, swaps: Mapping[Slot, Swap]) -> Tensor:
        def cache(batch: Batch, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            key, value = (
                swaps[slot](batch, exact) if slot in swaps else exact
                for slot, exact in ((Slot(layer, "key"), key), (Slot(layer, "value"), value))
            )
            return key, value

        return torch.cat(
            [
                batch.outputs(self._model, asked.shape[1], partial(cache, batch))[asked]
                for batch, asked in zip(self._panel, self._asked, strict=True)
            ]
        )

    def _log_sums(self, outputs: Tensor) -> Tensor:
        return torch.cat([(part @ self._items.T).logsumexp(1) for part in outputs.split(128)])


def _newest_predictions(batch: Batch, count: int) -> Tensor:
    """A mask over as many of the last positions as hold each user's `count` newest."""
    asked = batch.predicts & (batch.predicts.flip(1).cumsum(1).flip(1) <= count)
    return asked[:, int(asked.any(0).nonzero()[0]) :]
