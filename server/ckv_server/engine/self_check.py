"""The start-up check that this device's kernels compute what the plain torch model does."""

import random

import torch
from torch import Tensor

from ckv_kernels import ops
from ckv_models.cache_layout import CacheRows
from ckv_models.click_model import ClickModel
from ckv_models.clock import ticks
from ckv_models.errors import InputError
from ckv_models.pool import HalfPrecision, Pool
from ckv_models.sequence import KVTransform, SequenceModel

_EVENTS = 150  # Several pages, and more than one block of any kernel.
_CANDIDATES = 41
_TOLERANCE = 2e-3


class SelfCheck:
    """A synthetic history, short enough that the engine keeps the codes of all of it."""

    def __init__(self, model: SequenceModel, kept_events: int) -> None:
        self._model, rng = model, random.Random(0)
        shorter = model.config.window - min(model.config.windows or [model.config.window])
        events = range(min(_EVENTS, kept_events - shorter))
        numbers = model.config.event_numbers
        self.history = [(event**2 * 1_000_000, rng.randrange(numbers)) for event in events]
        self.now = 2 * self.history[-1][0]
        self.candidates = torch.tensor([rng.randrange(model.config.items) for _ in range(_CANDIDATES)])

    @torch.inference_mode()
    def verify(self, records: CacheRows, vector: Tensor) -> None:
        """Checks the stored codes against the reference router, and the vector given those codes."""
        model, device = self._model, vector.device
        items = torch.tensor([[item for _, item in self.history]], device=device)
        times = torch.from_numpy(ticks([[time for time, _ in self.history] + [self.now]])).to(device)
        expected = model(items, times[:, :-1], times[:, 1:], cache=self._checking(records, device))[0, -1]
        _require((vector - expected).norm() <= _TOLERANCE * expected.norm(), "the model's output", device)

    @torch.inference_mode()
    def verify_clicks(self, records: CacheRows, probabilities: Tensor) -> None:
        """The same for a click model, given its probabilities for `candidates`."""
        model, device = self._model, probabilities.device
        assert isinstance(model, ClickModel)
        items = torch.tensor([[item for _, item in self.history]], device=device)
        known = items.new_tensor([[len(self.history)]])
        layers = model.prefill(items, known, self._checking(records, device), by_item=False)
        expected = model.logits(self.candidates.to(device)[None], layers)[0].sigmoid()
        # Rounding may change what a search picks for a few candidates. A fault changes most of them.
        errors = (probabilities - expected).abs()
        _require(errors.median() <= _TOLERANCE * expected.median(), "the model's output", device)

    def _checking(self, records: CacheRows, device: torch.device) -> KVTransform:
        model = self._model

        def cache(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            block = model.blocks[layer]
            keys, values = (side.to(device) for side in records.layer(layer))
            cached_key, cached_value = block.as_cached(key, value)
            return (
                _checked(block.keys, key, cached_key, keys, f"layer {layer}'s keys"),
                _checked(block.values, value, cached_value, values, f"layer {layer}'s values"),
            )

        return cache


def _checked(codec: Pool | HalfPrecision, exact: Tensor, cached: Tensor, stored: Tensor, what: str) -> Tensor:
    if isinstance(codec, Pool):
        slots = torch.arange(len(stored), device=stored.device)
        found = ops.expand(stored, slots, codec.codebook(1), "torch")[None]
    else:
        found = stored.to(exact.dtype)[None]
    # A near-tie may pick another row, so compare how well each code fits, not the codes themselves.
    # Such a flip may even suit a later stage worse, so one poor fit is let pass. A fault causes more.
    error, expected = (found - exact).norm(dim=-1), (cached - exact).norm(dim=-1)
    fits = error <= 1.02 * expected + 5 * _TOLERANCE * exact.norm(dim=-1)
    _require((~fits).sum() <= 1, what, exact.device)
    return found


def _require(agrees: Tensor, what: str, device: torch.device) -> None:
    if not agrees:
        raise InputError(f"refusing to serve: on {device}, the kernels and the reference disagree on {what}")
