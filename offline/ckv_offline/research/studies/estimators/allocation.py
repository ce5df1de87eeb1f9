"""Spending a number of bytes across slots, given what each code would cost in each."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ckv_kernels.layout import CodeSpec
from ckv_models.config import LayerCode

Choice = tuple[CodeSpec, ...]
"""A code for each slot: the first layer's keys, its values, the second layer's keys, and so on."""

Costs = Sequence[Mapping[CodeSpec, float]]


Code = TypeVar("Code", bound=CodeSpec | LayerCode)


def with_size(cost: float, choice: Sequence[CodeSpec | LayerCode]) -> float:
    """Breaks ties, so that bytes and pool rows that buy nothing are not spent."""
    return cost + sum(1e-5 * code.nbytes + 1e-9 * _rows(code) for code in choice)


def _rows(code: CodeSpec | LayerCode) -> int:
    return code.entries if isinstance(code, CodeSpec) else code.keys.entries + code.values.entries


def cheapest(costs: Sequence[Mapping[Code, float]], total_bytes: int, count: int) -> list[tuple[Code, ...]]:
    """The `count` choices with the least summed cost, by dynamic programming over the bytes spent."""
    best: dict[int, list[tuple[float, tuple[Code, ...]]]] = {0: [(0.0, ())]}
    for options in costs:
        grown: dict[int, list[tuple[float, tuple[Code, ...]]]] = {}
        for spent, partial in best.items():
            for code, cost in options.items():
                if spent + code.nbytes <= total_bytes:
                    sized = with_size(cost, (code,))
                    extended = [(total + sized, (*so_far, code)) for total, so_far in partial]
                    grown.setdefault(spent + code.nbytes, []).extend(extended)
        best = {spent: sorted(found, key=lambda pair: pair[0])[:count] for spent, found in grown.items()}
    ranked = sorted((pair for found in best.values() for pair in found), key=lambda pair: pair[0])
    return [choice for _, choice in ranked[:count]]


def cheapest_uniform(costs: Costs, layer_bytes: int, count: int) -> list[Choice]:
    """The same search among choices that give every layer one key code and one value code."""
    sides = [{spec: sum(slot[spec] for slot in costs[side::2]) for spec in costs[side]} for side in (0, 1)]
    return [choice * (len(costs) // 2) for choice in cheapest(sides, layer_bytes, count)]
