"""The one object that a study is given. Whatever it holds is computed once, when first asked for."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels.layout import CodeSpec
from ckv_models.bundle import Bundle
from ckv_models.config import LayerCode, choose_codes
from ckv_models.errors import InputError
from ckv_models.sequence import SequenceModel
from ckv_offline.compression.pool_start import (
    LayerSample,
    assign,
    catalogue_vectors,
    fit_shared_keys,
    fit_stage,
)
from ckv_offline.data.histories import Histories
from ckv_offline.research.studies.options import StudyOptions
from ckv_offline.research.studies.sampling.ladder import Ladder
from ckv_offline.research.studies.sampling.panel import make_panel
from ckv_offline.research.studies.sampling.trace import EVERYTHING, Slot, Trace, record

MIN_USERS = 20
_MOST_HELD_USERS = 1500
_MOST_SCORED_ITEMS = 8192


class StudyContext:
    """Users fall into three groups: pools are fitted to one, `held` measures and chooses, `scoring` checks.

    `histories` hold training events only, in the bundle's item numbering. A compressed bundle stands
    in for the full model too, by attending to its exact keys and values.
    """

    def __init__(
        self, bundle: Bundle, histories: Histories, options: StudyOptions, compressed: Bundle | None = None
    ) -> None:
        self.bundle, self.histories, self.options, self.seed = bundle, histories, options, options.seed
        self.config = replace(bundle.config, codes=None)
        self.full = self._with_codes(None)
        self.given = compressed or (bundle if bundle.config.codes else None)
        self.slots = [Slot(layer, side) for layer in range(self.config.layers) for side in ("key", "value")]
        # Studies that propose a plan run first, and replace these.
        self.codes = choose_codes(self.config, "default", options.budgets[0] / (4 * self.config.width))

        self.span = max(64, min(self.config.receptive_field, options.sample // 128))
        users = self.rng().permutation(np.flatnonzero(histories.lengths >= 2))
        if len(users) < MIN_USERS:
            raise InputError(
                f"the log is too small to study: it needs {MIN_USERS} users with two training events of "
                f"items that the model knows, and has {len(users)}"
            )
        most = min(len(users) // 4, _MOST_HELD_USERS)
        held = self._enough(users[:most], 0.75 * options.sample)
        scoring = self._enough(users[most : 2 * most], 0.75 * options.sample)
        fitting = self._enough(users[2 * most :], 4 * options.sample)
        self.users = {"fitting": fitting, "held": held, "scoring": scoring}
        self.panels = {name: make_panel(histories, group, self.span) for name, group in self.users.items()}

    def rng(self) -> np.random.Generator:
        """A fresh generator, so that a study's result does not depend on which others ran."""
        return np.random.default_rng(self.seed)

    @cached_property
    def fitting(self) -> Trace:
        """Keys and values only, of events thinned so that they come from many users."""
        events = sum(int(batch.valid.sum()) for batch in self.panels["fitting"])
        return record(self.full, self.panels["fitting"], ("key", "value"), self.options.sample / events)

    @cached_property
    def held(self) -> Trace:
        return record(self.full, self.panels["held"], EVERYTHING)

    @cached_property
    def scoring(self) -> Trace:
        return record(self.full, self.panels["scoring"], ("output",))

    @cached_property
    def compressed(self) -> SequenceModel:
        """The given compressed model, or else the k-means start of the plan so far."""
        if self.given:
            return self.given.model
        model = self._with_codes(self.codes)
        for slot, spec in zip(self.slots, specs_of(self.codes), strict=True):
            slot.pool(model).load_state_dict(self.ladders[slot].pool(spec).state_dict())
        for layer, code in enumerate(self.codes):
            if code.shared:
                keys, values = self.slots[2 * layer : 2 * layer + 2]
                sample = LayerSample(self.fitting[keys], self.fitting[values])
                catalogue = None if layer else catalogue_vectors(self.full)
                fit_shared_keys(keys.pool(model), values.pool(model), sample, catalogue)
        return model

    @cached_property
    def compressed_held(self) -> Trace:
        return record(self.compressed, self.panels["held"], EVERYTHING)

    @cached_property
    def compressed_scoring(self) -> Trace:
        return record(self.compressed, self.panels["scoring"], ("key_code", "value_code", "output"))

    @cached_property
    def held_items(self) -> Tensor:
        """The items of the held and scoring users, sorted. A first layer's ladder has a vector for each."""
        batches = self.panels["held"] + self.panels["scoring"]
        return torch.cat([batch.items.flatten() for batch in batches]).unique()

    @cached_property
    def ladders(self) -> dict[Slot, Ladder]:
        by_item, catalogue = self.full.first_layer(self.held_items), catalogue_vectors(self.full)
        rows = torch.searchsorted(self.held_items, self.held.item)
        return {
            slot: Ladder(self.fitting[slot], self.held[slot], torch.arange(len(rows)), None, self.seed)
            if slot.layer
            else Ladder(self.fitting[slot], by_item[i], rows, catalogue[i] if catalogue else None, self.seed)
            for i, slot in enumerate(self.slots)
        }

    @cached_property
    def scored_items(self) -> Tensor:
        """The items that predictions are compared over: all, or a large catalogue's most popular."""
        return self.bundle.popularity.argsort(descending=True, stable=True)[:_MOST_SCORED_ITEMS]

    def item_classes(self, items: Tensor, count: int) -> Tensor:
        """Clusters of the item embeddings, which stand in for the categories that a log does not have."""
        vectors = self.full.item_vectors
        return assign(vectors[items], fit_stage(vectors[self.fitting.item], count, self.seed))

    def _enough(self, users: NDArray[np.int64], events: float) -> NDArray[np.int64]:
        lengths = np.minimum(self.histories.lengths[users] - 1, self.span)
        return users[: np.searchsorted(lengths.cumsum(), events) + 1]

    def _with_codes(self, codes: tuple[LayerCode, ...] | None) -> SequenceModel:
        model = SequenceModel(replace(self.config, codes=codes)).eval().requires_grad_(False)
        weights = self.bundle.model.state_dict()
        shared = {
            name: weight for name, weight in weights.items() if not {"keys", "values"} & {*name.split(".")}
        }
        model.load_state_dict(shared, strict=False)
        return model


def specs_of(codes: tuple[LayerCode, ...]) -> tuple[CodeSpec, ...]:
    """In the order of `StudyContext.slots`."""
    return tuple(spec for code in codes for spec in (code.keys, code.values))


def codes_of(specs: tuple[CodeSpec, ...]) -> tuple[LayerCode, ...]:
    return tuple(map(LayerCode, specs[0::2], specs[1::2]))
