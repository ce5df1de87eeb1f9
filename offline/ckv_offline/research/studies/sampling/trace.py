"""Everything that a model computes on a panel, one row to an event."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ckv_models.banded import attend_banded
from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_offline.research.studies.sampling.panel import Panel

EVERYTHING = (
    *("norm", "query", "key", "value", "attended", "output"),
    *("key_code", "value_code", "key_error", "value_error"),
)


class Slot(NamedTuple):
    """One layer's keys or values: what one pool replaces."""

    layer: int
    side: str  # "key" or "value"

    def __str__(self) -> str:
        return f"layer {self.layer + 1} {self.side[0].upper()}"

    def pool(self, model: SequenceModel) -> Pool:
        block = model.blocks[self.layer]
        pool = block.keys if self.side == "key" else block.values
        assert isinstance(pool, Pool)
        return pool

    def encode(self, model: SequenceModel, key: Tensor, value: Tensor) -> Tensor:
        """The codes that index this slot's pool. Where K and V share a code, it is V's."""
        block = model.blocks[self.layer]
        return (
            block.values.encode(value)
            if block.shares_code or self.side == "value"
            else block.keys.encode(key)
        )


@dataclass(frozen=True)
class Trace:
    """Each user's events are together, oldest first. Users are numbered from 0 in that order."""

    user: Tensor
    item: Tensor
    next_item: Tensor
    time: Tensor
    next_time: Tensor
    predicts: Tensor
    recorded: dict[tuple[int, str], Tensor]  # By layer and name; keys and values are as attention sees them.

    def __getitem__(self, layer_and_name: tuple[int, str]) -> Tensor:
        return self.recorded[layer_and_name]

    def codes(self, slot: Slot) -> Tensor:
        return self[slot.layer, f"{slot.side}_code"]

    @property
    def output(self) -> Tensor:
        return self[-1, "output"]

    @property
    def lengths(self) -> Tensor:
        return self.user.bincount()


def decode(pool: Pool, codes: Tensor) -> tuple[Tensor, Tensor]:
    """The pooled and the private part of each vector. The vector is their sum."""
    indices, private = pool.spec.unpack(codes)
    pooled = torch.zeros(len(codes), pool.basis.shape[1])
    for rows, index in zip(pool.rows, indices.T, strict=True):
        pooled += rows[index]
    return pooled, (private * pool.step) @ pool.basis


@torch.no_grad()
def record(model: SequenceModel, panel: Panel, names: Collection[str], share: float = 1.0) -> Trace:
    """Keeps the named activations, for a random `share` of the events."""
    generator = torch.Generator().manual_seed(0)
    columns, recorded, users = [], defaultdict(list), 0
    for batch in panel:
        kept = batch.valid & (torch.rand(batch.valid.shape, generator=generator) < share)
        facts = (batch.items, batch.next_items, batch.times, batch.next_times, batch.predicts)
        columns.append((users + kept.nonzero()[:, 0], *(fact[kept] for fact in facts)))
        users += len(kept)
        hidden = model.embed(batch.items)
        for layer, block in enumerate(model.blocks):
            query, key, value, gate = block.project(hidden)
            hidden = hidden if layer else model.with_types(hidden, batch.numbers)
            found = {"norm": hidden.norm(dim=-1), "query": query}
            for side, store, exact in (("key", block.keys, key), ("value", block.values, value)):
                if isinstance(store, Pool):
                    codes = Slot(layer, side).encode(model, key.flatten(0, 1), value.flatten(0, 1))
                    found[f"{side}_code"] = codes.unflatten(0, kept.shape)
                    found[side] = torch.add(*decode(store, codes)).view(exact.shape)
                else:
                    found[side] = store(exact)
                if f"{side}_error" in names:
                    found[f"{side}_error"] = (found[side] - exact).square().sum(-1)
            found["attended"] = attend_banded(
                block,
                *(query, found["key"], found["value"]),
                query_times=batch.next_times if block is model.blocks[-1] else batch.times,
                key_times=batch.times,
                valid=batch.valid,
            )
            hidden = block.finish(hidden, found["attended"], gate)
            for name in found.keys() & set(names):
                recorded[layer, name].append(found[name][kept])
        if "output" in names:
            recorded[-1, "output"].append(model.norm(hidden[kept]))
    user, item, next_item, time, next_time, predicts = map(torch.cat, zip(*columns, strict=True))
    joined = {name: torch.cat(recorded.pop(name)) for name in list(recorded)}
    return Trace(user, item, next_item, time, next_time, predicts, joined)
