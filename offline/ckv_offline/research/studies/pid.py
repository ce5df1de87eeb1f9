"""Partial information decomposition: what a private value adds to the index about the next item."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import entropy
from torch import Tensor

from ckv_kernels.layout import CodeSpec
from ckv_offline.metrics.intervals import SHUFFLES
from ckv_offline.research.studies.context import StudyContext, specs_of
from ckv_offline.research.studies.finding import Bars, Finding, NoChange, Outcome, Setting, listed, spread
from ckv_offline.research.studies.sampling.trace import Slot
from ckv_offline.research.studies.svd import spectrum

QUESTION = "Do private values add anything?"

_ENTRIES, _BINS, _CLASSES = 32, 8, 4  # Larger tables show synergy in pure noise.
_ROUNDS = 300
_LEAST_BITS = 0.005

Table = NDArray[np.float64]
"""Counts or chances, by index, private value and outcome."""


class Decomposition(NamedTuple):
    """In bits."""

    redundant: float
    index_only: float
    private_only: float
    synergy: float


def run(context: StudyContext) -> Finding:
    outcome, figures, control = context.item_classes(context.held.next_item, _CLASSES), {}, {}
    for slot, ladder in context.ladders.items():
        rows, fitted, index = ladder.stage(_ENTRIES)
        private = (context.held[slot] - rows[index]) @ spectrum(ladder.fitting - rows[fitted])[1][:, 0]
        bins = torch.bucketize(private, private.quantile(torch.arange(1, _BINS) / _BINS))
        parts = decompose(count(index, bins, outcome))
        null = null_added_bits(index, bins, outcome, context.rng())
        added = parts.private_only + parts.synergy - float(null.mean())
        adds = added > max(_LEAST_BITS, 2 * (null.max() - null.mean()))
        figures[str(slot)] = {**parts._asdict(), "added_beyond_null": added, "adds": bool(adds)}
        control[str(slot)] = {"null_mean": float(null.mean()), "null_max": float(null.max())}
    idle = [slot for slot in context.slots if not figures[str(slot)]["adds"]]
    indexed = spread((found["redundant"] + found["index_only"] for found in figures.values()), ".3f")
    columns = {name: name.replace("_", " ") for name in Decomposition._fields} | {"null_mean": "null"}
    return Finding(
        (
            f"An index of {_ENTRIES} entries holds {indexed} bits about the next item's class, and one "
            f"private value adds {spread((found['added_beyond_null'] for found in figures.values()), '.3f')} "
            "beyond the null.",
            "So coarse an index flatters the private value, which is why the plan weighs it against a "
            "further stage by KL.",
        ),
        figures,
        control,
        Bars.of("bits", {name: figures[name] | control[name] for name in figures}, columns),
        _outcome(context, idle),
    )


def _outcome(context: StudyContext, idle: list[Slot]) -> Outcome:
    def without_private(slots: list[Slot], spec: CodeSpec) -> CodeSpec:
        return replace(spec, private=0) if spec.stages and set(slots) <= set(idle) else spec

    plan, changed = context.revised(without_private)
    if changed:
        return Setting(f"Drop the private values of {listed(map(str, changed))}, which say nothing.", plan)
    if any(spec.private for spec in specs_of(plan.codes)):
        return NoChange("Each of the plan's private values says something about the next item.")
    return NoChange("The plan has no private values.")


def count(index: Tensor, private: Tensor, outcome: Tensor) -> Table:
    table = np.zeros([int(column.max()) + 1 for column in (index, private, outcome)])
    np.add.at(table, (index.numpy(), private.numpy(), outcome.numpy()), 1)
    return table


def decompose(table: Table) -> Decomposition:
    """Finds the least joint information among tables that keep each source's relation to the outcome."""
    table = table / table.sum()
    by_index, by_private = table.sum(1, keepdims=True), table.sum(0, keepdims=True)
    closest = np.ones_like(table)
    for _ in range(_ROUNDS):
        closest = np.repeat(closest.sum(2, keepdims=True), table.shape[2], axis=2) + 1e-300
        for _ in range(20):
            closest *= by_index / (closest.sum(1, keepdims=True) + 1e-300)
            closest *= by_private / (closest.sum(0, keepdims=True) + 1e-300)
    index, private, least, both = map(_information, (by_index, by_private, closest, table))
    return Decomposition(index + private - least, least - private, least - index, both - least)


def null_added_bits(index: Tensor, private: Tensor, outcome: Tensor, rng: np.random.Generator) -> Table:
    """Unique and synergistic bits once private values are moved among the events with the same index.

    They are rotated, not shuffled, so that they still come in runs from one user.
    """
    order, sizes = index.argsort(stable=True), index.bincount().tolist()
    added = []
    for _ in range(SHUFFLES):
        moved = [run.roll(int(rng.uniform(0.1, 0.9) * len(run))) for run in private[order].split(sizes)]
        table = count(index[order], torch.cat(moved), outcome[order])
        added.append(_information(table) - _information(table.sum(1, keepdims=True)))
    return np.array(added)


def _information(table: Table) -> float:
    """Between the first two axes together and the last."""
    sources, outcome, joint = (entropy(p.ravel(), base=2) for p in (table.sum(2), table.sum((0, 1)), table))
    return float(sources + outcome - joint)
