"""The one object that a study is given. Whatever it holds is computed once, when first asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_kernels.layout import CodeSpec
from ckv_models.bundle import Bundle
from ckv_models.config import LayerCode, ModelConfig, choose_codes
from ckv_models.errors import InputError
from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_offline.compression.plan import Plan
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
from ckv_offline.research.studies.sampling.panel import input_lengths, make_panel
from ckv_offline.research.studies.sampling.trace import EVERYTHING, Slot, Trace, record

MIN_USERS = 20
_MOST_HELD_USERS = 1500
_MOST_SCORED_ITEMS = 8192
_CLASSED_EVENTS = 16_384


class StudyContext:
    """Users fall into three groups: pools are fitted to one, `held` measures and chooses, `scoring` checks.

    `histories` hold training events only, in the bundle's item numbering. A compressed bundle stands
    in for the full model too, by attending to its exact keys and values. A refresh is studied on the
    items that its encoder knows.
    """

    def __init__(
        self, bundle: Bundle, histories: Histories, options: StudyOptions, compressed: Bundle | None = None
    ) -> None:
        bundle, compressed = bundle.encoded_items_only(), compressed and compressed.encoded_items_only()
        self.bundle, self.histories, self.options, self.seed = bundle, histories, options, options.seed
        self.config = replace(bundle.config, codes=None)
        self.full = self._with_codes(None)
        self.given = compressed or (bundle if bundle.config.codes else None)
        self.slots = [Slot(layer, side) for layer in range(self.config.layers) for side in ("key", "value")]
        self.budget = options.budgets[0] * self.config.layers  # Bytes an event.
        self.plan = self.default = Plan(_default_codes(self.config, options))
        self._planned: SequenceModel | None = None
        self._starts: dict[tuple[LayerCode, ...], SequenceModel] = {}
        self._pools: dict[tuple[int, LayerCode], tuple[Pool, Pool]] = {}

        self.span = max(64, min(self.config.receptive_field, options.sample // 128))
        self._lengths = np.minimum(input_lengths(histories), self.span)
        users = self.rng().permutation(np.flatnonzero(self._lengths))
        if len(users) < MIN_USERS:
            raise InputError(
                f"the log is too small to study: it needs {MIN_USERS} users with two training "
                f"{'visits' if histories.visits else 'events'} of items that the model knows, "
                f"and has {len(users)}"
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

    @property
    def compressed(self) -> SequenceModel:
        """The given compressed model, or else the plan so far: its k-means start, if it has only codes."""
        return self.given.model if self.given else self._planned or self.start(self.plan.codes)

    def adopt(self, plan: Plan, model: SequenceModel | None = None) -> None:
        self.plan, self._planned = plan, model
        for name in () if self.given else ("compressed_held", "compressed_scoring"):
            self.__dict__.pop(name, None)

    def revised(self, change: Callable[[list[Slot], CodeSpec], CodeSpec]) -> tuple[Plan, list[Slot]]:
        """The plan with each code changed, and the slots that differ. `change` is given a code's slots."""
        codes, changed = [], []
        for layer, code in enumerate(self.plan.codes):
            key, value = both = self.slots[2 * layer : 2 * layer + 2]
            values = change(both if code.shared else [value], code.values)
            keys = values if code.shared else change([key], code.keys)
            codes.append(replace(code, keys=keys, values=values))
            changed += [key] * (keys != code.keys) + [value] * (values != code.values)
        return self.plan.with_codes(tuple(codes)), changed

    def start(self, codes: tuple[LayerCode, ...]) -> SequenceModel:
        """The model that distillation would start from."""
        if codes not in self._starts:
            model = self._starts[codes] = self._with_codes(codes)
            pools = (pool for layer, code in enumerate(codes) for pool in self.pools(layer, code))
            for slot, pool in zip(self.slots, pools, strict=True):
                slot.pool(model).load_state_dict(pool.state_dict())
        return self._starts[codes]

    def pools(self, layer: int, code: LayerCode) -> tuple[Pool, Pool]:
        """For a layer's keys, and its values."""
        if (layer, code) not in self._pools:
            key, value = Slot(layer, "key"), Slot(layer, "value")
            values = self.ladders[value].pool(code.values)
            if code.shared:
                keys = Pool(code.keys, self.config.width).requires_grad_(False)
                sample = LayerSample(self.fitting[key], self.fitting[value])
                fit_shared_keys(keys, values, sample, None if layer else catalogue_vectors(self.full))
            else:
                keys = self.ladders[key].pool(code.keys)
            self._pools[layer, code] = keys, values
        return self._pools[layer, code]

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
        seen = torch.cat([batch.items[batch.valid] for batch in self.panels["fitting"]])
        centres = fit_stage(vectors[seen[:: -(-len(seen) // _CLASSED_EVENTS)]], count, self.seed)
        return assign(vectors[items], centres)

    def _enough(self, users: NDArray[np.int64], events: float) -> NDArray[np.int64]:
        return users[: np.searchsorted(self._lengths[users].cumsum(), events) + 1]

    def _with_codes(self, codes: tuple[LayerCode, ...] | None) -> SequenceModel:
        model = SequenceModel(replace(self.config, codes=codes)).eval().requires_grad_(False)
        weights = self.bundle.model.state_dict()
        shared = {
            name: weight for name, weight in weights.items() if not {"keys", "values"} & {*name.split(".")}
        }
        model.load_state_dict(shared, strict=False)
        return model


def _default_codes(config: ModelConfig, options: StudyOptions) -> tuple[LayerCode, ...]:
    """What `ckv compress` would choose within the budget, held to a `max_pool` that the user has lowered."""
    codes = choose_codes(config, "default", options.budgets[0] / (4 * config.width))
    if options.max_pool >= StudyOptions.max_pool:
        return codes

    def capped(spec: CodeSpec) -> CodeSpec:
        return replace(spec, pool_size=min(spec.pool_size, options.max_pool))

    codes = (codes[-1],) * len(codes) if options.max_pool <= 256 else codes
    return tuple(replace(code, keys=capped(code.keys), values=capped(code.values)) for code in codes)


def specs_of(codes: tuple[LayerCode, ...]) -> tuple[CodeSpec, ...]:
    """In the order of `StudyContext.slots`."""
    return tuple(spec for code in codes for spec in (code.keys, code.values))


def codes_of(specs: tuple[CodeSpec, ...]) -> tuple[LayerCode, ...]:
    return tuple(map(LayerCode, specs[0::2], specs[1::2]))
