"""Every code for one layer's keys or values, fitted as `ckv compress` starts them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ckv_kernels.layout import MAX_PRIVATE, CodeSpec
from ckv_models.pool import Pool
from ckv_offline.compression.pool_start import assign, fit_private, fit_stage, set_private
from ckv_offline.research.studies.sampling.trace import decode

TINY = 1e-9  # Keeps a ratio finite where a slot's vectors never vary.


@dataclass(frozen=True)
class _Rung:
    rows: Tensor
    fitted: Tensor  # Each fitting vector's row.
    held: Tensor  # Each held-out vector's row.


class Ladder:
    """Codes with the same pool size share their first stages, so each stage is fitted and searched once.

    Held-out event e has the vector `held[events[e]]`, which lets a first layer keep one for each item.
    """

    def __init__(
        self, fitting: Tensor, held: Tensor, events: Tensor, catalogue: Tensor | None, seed: int
    ) -> None:
        self.fitting, self._held, self._events = fitting, held, events
        self._catalogue, self._seed = catalogue, seed
        self._rungs: dict[int, list[_Rung]] = {}
        self._private: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self.variance = float((held - fitting.mean(0)).square().sum(1)[events].mean()) + TINY

    def stage(self, size: int, stage: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """A stage's rows, and the row of each fitting event and each held-out event."""
        rung = self._climb(size, stage + 1)[stage]
        return rung.rows, rung.fitted, rung.held[self._events]

    def pool(self, spec: CodeSpec) -> Pool:
        pool = Pool(spec, self.fitting.shape[1]).requires_grad_(False)
        for rows, rung in zip(pool.rows, self._climb(spec.pool_size, spec.stages), strict=True):
            rows.copy_(rung.rows)
        if spec.private:
            key = (spec.pool_size, spec.stages)
            if key not in self._private:
                self._private[key] = fit_private(self._residuals(*key)[0], self.fitting, MAX_PRIVATE)
            set_private(pool, *self._private[key])
        return pool

    def parts(self, spec: CodeSpec) -> tuple[Tensor, Tensor]:
        """The pooled and the private part of each row of `held`."""
        return decode(self.pool(spec), self.codes(spec))

    def codes(self, spec: CodeSpec) -> Tensor:
        """Of each row of `held`."""
        return self.pool(spec).encode(self._held, lambda stage, _: self._rungs[spec.pool_size][stage].held)

    def restored(self, spec: CodeSpec) -> Tensor:
        """`held`, after a round trip through the code."""
        return torch.add(*self.parts(spec))

    def error(self, spec: CodeSpec) -> float:
        """The held-out squared error, as a share of the variance."""
        errors = self.restored(spec).sub_(self._held).square_().sum(1)
        return float(errors[self._events].mean()) / self.variance

    def _climb(self, size: int, stages: int) -> list[_Rung]:
        rungs = self._rungs.setdefault(size, [])
        while len(rungs) < stages:
            fitting, held = self._residuals(size, len(rungs))
            rows = fit_stage(fitting, size, self._seed, None if rungs else self._catalogue)
            rungs.append(_Rung(rows, assign(fitting, rows), assign(held, rows)))
        return rungs[:stages]

    def _residuals(self, size: int, stages: int) -> tuple[Tensor, Tensor]:
        fitting, held = self.fitting, self._held
        for rung in self._climb(size, stages):
            fitting, held = fitting - rung.rows[rung.fitted], held - rung.rows[rung.held]
        return fitting, held
