"""Distillation with the losses and disturbances that the `[methods]` table turns on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_offline.tasks.next_item.batches import TrainingBatch
from ckv_offline.tasks.next_item.methods.bottleneck import Bottleneck
from ckv_offline.tasks.next_item.methods.high_band import HighBandTerm
from ckv_offline.tasks.next_item.methods.popularity import PopularityTerm
from ckv_offline.tasks.next_item.methods.structure import StructureTerm
from ckv_offline.tasks.next_item.methods.term import LossTerm, Pass
from ckv_offline.tasks.next_item.objectives import Distillation
from ckv_offline.training.methods import Methods
from ckv_offline.training.missing_inputs import withheld

TERMS: dict[str, type[LossTerm]] = {
    "structure": StructureTerm,
    "high_band": HighBandTerm,
    "popularity": PopularityTerm,
}
"""By the setting that gives each its weight."""


@dataclass
class _Features:
    attended: list[Tensor] = field(default_factory=list)  # For each layer.
    output: list[Tensor] = field(default_factory=list)


@contextmanager
def _watching(model: SequenceModel) -> Iterator[_Features]:
    """What a forward pass within the block computes, so that no loss needs a second one."""
    seen = _Features()
    with ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(
                block.output.register_forward_pre_hook(lambda _, x: seen.attended.append(x[0]))
            )
        hooks.enter_context(model.norm.register_forward_hook(lambda _, __, y: seen.output.append(y)))
        yield seen


class ExtendedDistillation(nn.Module):
    """With every method off it is `plain`, to the bit. Its own parameters never enter a bundle."""

    def __init__(self, plain: Distillation, student: SequenceModel, methods: Methods, counts: Tensor) -> None:
        super().__init__()
        self._plain, self._methods = plain, methods
        self.terms = nn.ModuleDict(
            {n: term(student, counts) for n, term in TERMS.items() if getattr(methods, n)}
        )
        self.bottlenecks = nn.ModuleDict(
            {
                f"{side}_{layer}": Bottleneck(pool.spec, methods.bottleneck_prior == "index")
                for layer, block in enumerate(student.blocks)
                for side, pool in (("keys", block.keys), ("values", block.values))
                if methods.bottleneck and isinstance(pool, Pool) and pool.spec.private
            }
        )
        self.to(counts.device)

    def forward(self, model: SequenceModel, batch: TrainingBatch) -> Tensor:
        methods, teacher = self._methods, self._plain.teacher
        terms: list[Tensor] = []
        # A history loses all its private values or none.
        present = withheld(batch.real.new_ones(len(batch.real), 1, 1), methods.private_dropout)

        def through(layer: int, side: str, exact: Tensor) -> Tensor:
            pool = getattr(model.blocks[layer], side)
            indices, pooled, private = pool.parts(exact)
            if (name := f"{side}_{layer}") in self.bottlenecks:
                private, rates = self.bottlenecks[name](private, indices)
                terms.append(methods.bottleneck * rates[batch.real.flatten()].mean())
            return pooled.view(exact.shape) + present * ((private * pool.step) @ pool.basis).view(exact.shape)

        def stored(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            return through(layer, "keys", key), through(layer, "values", value)

        with _watching(model) as ours, _watching(teacher) as theirs:
            loss = self._plain(model, batch, stored if self.bottlenecks or methods.private_dropout else None)
            if self.terms and not theirs.attended:
                with torch.no_grad():
                    teacher(batch.items, batch.times, batch.target_times)
        seen = Pass(model, batch, [*zip(ours.attended, theirs.attended, strict=False)], ours.output[0])
        return sum(
            [*terms, *(getattr(methods, name) * term(seen) for name, term in self.terms.items())], loss
        )
