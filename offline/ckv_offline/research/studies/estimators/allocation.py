"""Spending a number of bytes across slots, given what each code would cost in each."""

from collections.abc import Mapping, Sequence

from ckv_kernels.layout import CodeSpec

Choice = tuple[CodeSpec, ...]
"""A code for each slot: the first layer's keys, its values, the second layer's keys, and so on."""

Costs = Sequence[Mapping[CodeSpec, float]]


def with_size(cost: float, choice: Choice) -> float:
    """Breaks ties, so that bytes and pool rows that buy nothing are not spent."""
    return cost + sum(1e-5 * spec.nbytes + 1e-9 * spec.entries for spec in choice)


def cheapest(costs: Costs, total_bytes: int, count: int) -> list[Choice]:
    """The `count` choices with the least summed cost, by dynamic programming over the bytes spent."""
    best: dict[int, list[tuple[float, Choice]]] = {0: [(0.0, ())]}
    for options in costs:
        grown: dict[int, list[tuple[float, Choice]]] = {}
        for spent, partial in best.items():
            for spec, cost in options.items():
                if spent + spec.nbytes <= total_bytes:
                    extended = [
                        (total + with_size(cost, (spec,)), (*so_far, spec)) for total, so_far in partial
                    ]
                    grown.setdefault(spent + spec.nbytes, []).extend(extended)
        best = {spent: sorted(found, key=lambda pair: pair[0])[:count] for spent, found in grown.items()}
    ranked = sorted((pair for found in best.values() for pair in found), key=lambda pair: pair[0])
    return [choice for _, choice in ranked[:count]]


def cheapest_uniform(costs: Costs, layer_bytes: int, count: int) -> list[Choice]:
    """The same search among choices that give every layer one key code and one value code."""
    sides = [{spec: sum(slot[spec] for slot in costs[side::2]) for spec in costs[side]} for side in (0, 1)]
    return [choice * (len(costs) // 2) for choice in cheapest(sides, layer_bytes, count)]
