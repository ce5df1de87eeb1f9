"""The plan that `gray-wyner` proposes: each layer keeps its code, or has one that K and V share."""

from ckv_kernels.layout import CodeSpec
from ckv_models.config import LayerCode
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.estimators.allocation import cheapest
from ckv_offline.research.studies.rate_distortion import candidates, swap_for
from ckv_offline.research.studies.sampling.probe import Probe
from ckv_offline.research.studies.sampling.trace import Slot, decode
from ckv_offline.research.studies.validation import SLACK

LayerCosts = list[dict[LayerCode, float]]

_MOST_BYTES = 8
_EXACT = 1e-6


def costs_alone(context: StudyContext) -> LayerCosts:
    """KL on the held users with one layer compressed."""
    probe, costs = Probe(context.full, context.panels["held"], context.scored_items), []
    for layer in range(context.config.layers):
        found = dict.fromkeys(
            (context.default.codes[layer], context.plan.codes[layer], *_shared(context, layer)), 0.0
        )
        for code in found:
            key, value = slots = Slot(layer, "key"), Slot(layer, "value")
            values = context.ladders[value].codes(code.values)
            stored = values if code.shared else context.ladders[key].codes(code.keys), values
            swaps = {
                slot: swap_for(context, layer, pooled + private)
                for slot, (pooled, private) in zip(
                    slots, map(decode, context.pools(layer, code), stored), strict=True
                )
            }
            found[code] = float(probe.divergence(swaps).mean())
        costs.append(found)
    return costs


def chosen(context: StudyContext, costs: LayerCosts) -> tuple[LayerCode, ...]:
    """The least KL within the budget, or else the fewest bytes that match the default code."""

    def total(codes: tuple[LayerCode, ...]) -> float:
        return sum(found[code] for found, code in zip(costs, codes, strict=True))

    sizes = range(1, context.budget + 1)
    best = [codes for size in sizes for codes in cheapest(costs, size, 1)]
    # Half of the slack is left for the error of adding up layers, and of measuring on other users.
    allowed = total(context.default.codes) + SLACK / 2
    return (
        next(codes for codes in best if total(codes) <= allowed) if context.options.fewest_bytes else best[-1]
    )


def _shared(context: StudyContext, layer: int) -> list[LayerCode]:
    """At each size, the code with the least squared error in V, of small pools and of large ones."""
    ladder, most = context.ladders[Slot(layer, "value")], min(_MOST_BYTES, context.budget)
    most = min(most, context.default.codes[layer].nbytes) if context.options.fewest_bytes else most
    own = [plan.codes[layer].values for plan in (context.default, context.plan)]
    best: dict[tuple[int, int], tuple[float, CodeSpec]] = {}
    exact = most + 1
    for spec in sorted([*own, *candidates(context)], key=lambda spec: (spec.nbytes, spec.entries)):
        if spec.stages and spec.nbytes < exact:
            error, kind = ladder.error(spec), (spec.nbytes, spec.index_bytes)
            if kind not in best or error < best[kind][0] - _EXACT:
                best[kind] = error, spec
            exact = spec.nbytes + 1 if error <= _EXACT else exact
    specs = dict.fromkeys([*own, *(spec for _, spec in best.values())])
    return [LayerCode(spec, spec, shared=True) for spec in specs]
