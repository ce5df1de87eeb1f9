"""The ablations between variable and fixed rates, at equal bytes. No side is distilled.

The first layer of a deeper model stays exact, as the default code keeps it. Pools are fitted to one group of
users, thresholds are set on a second, and the bytes spent are counted on a third.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from ckv_kernels.layout import CodeSpec
from ckv_models.blocks import Block
from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_offline.research.ablations.context import AblationContext, Outcome
from ckv_offline.research.ablations.row import Row, ranking_row
from ckv_offline.research.ablations.variable_rate import ExactSinks, HardEvents
from ckv_offline.research.ablations.verdict import FORMAT_MARGIN
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.sampling.trace import Slot, record

_SIDES = ("key", "value")
_Recode = Callable[[StudyContext, int, Block], float]
"""Replaces one block's cache format, and returns the bytes that an event then takes in it."""


def hard_events(context: AblationContext) -> Iterator[Row]:
    for extra, rich, fixed in (
        ("2 private values", CodeSpec(private=2), CodeSpec(private=1)),
        ("2 more stages", CodeSpec(stages=3), CodeSpec(stages=2)),
        ("3 more stages", CodeSpec(stages=4), CodeSpec(stages=2)),
    ):
        ours = _recoded(context, f"hard-{rich.stages}-{rich.private}", _hard(CodeSpec(), rich, fixed.nbytes))
        yield _row(context, f"{extra} for hard events", ours, fixed)


def sinks(context: AblationContext) -> Iterator[Row]:
    """An exact event is so large that the budget must be doubled to afford one in a hundred or so."""
    lean, fixed = CodeSpec(stages=2), CodeSpec(stages=4)

    def recode(study: StudyContext, layer: int, block: Block) -> float:
        keys, values = _pools(study, layer, lean)
        kept = ExactSinks(block, keys, values, 2 * fixed.nbytes, study.held[layer, "norm"])
        return kept.mean_bytes(record(study.full, study.panels["scoring"], ("norm",))[layer, "norm"])

    yield _row(context, "Sink events exact", _recoded(context, "sinks", recode), fixed)


def _hard(lean: CodeSpec, rich: CodeSpec, nbytes: int) -> _Recode:
    def recode(study: StudyContext, layer: int, block: Block) -> float:
        counted, spent = record(study.full, study.panels["scoring"], _SIDES), 0.0
        for side, small, large in zip(
            _SIDES, _pools(study, layer, lean), _pools(study, layer, rich), strict=True
        ):
            store = HardEvents(small, large, nbytes, study.held[layer, side])
            setattr(block, f"{side}s", store)
            spent += store.mean_bytes(counted[layer, side])
        return spent

    return recode


def _row(context: AblationContext, method: str, ours: Outcome, fixed: CodeSpec) -> Row:
    def recode(study: StudyContext, layer: int, block: Block) -> float:
        block.keys, block.values = _pools(study, layer, fixed)
        return 2 * fixed.nbytes

    control = _recoded(context, f"fixed-{fixed.stages}-{fixed.private}", recode)
    code = "paper" if fixed.private else f"{fixed.stages} stages"
    names = f"{method} ({ours.facts['bytes']:.2f} bytes)", f"a fixed {2 * fixed.nbytes} bytes", code
    return ranking_row(context, names, ours, control, margin=FORMAT_MARGIN)


def _recoded(context: AblationContext, name: str, recode: _Recode) -> Outcome:
    def run() -> tuple[SequenceModel, dict[str, Any]]:
        model = copy.deepcopy(context.full.model)
        layers = range(1, len(model.blocks)) or range(1)
        spent = [recode(context.study, layer, model.blocks[layer]) for layer in layers]
        return model, {"bytes": sum(spent) / len(spent)}

    return context.outcome(name, {"seed": context.settings.seed}, run)


def _pools(study: StudyContext, layer: int, spec: CodeSpec) -> tuple[Pool, Pool]:
    keys, values = (study.ladders[Slot(layer, side)].pool(spec) for side in _SIDES)
    return keys, values
