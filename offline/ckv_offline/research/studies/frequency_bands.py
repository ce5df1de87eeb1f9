"""Whether compression smooths away quick changes in what attention returns."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.fft import dct
from torch import Tensor

from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Finding, Lines, NoChange, Setting, listed, spread
from ckv_offline.research.studies.sampling.ladder import TINY

QUESTION = "Does compression smooth away changes of interest?"

_LENGTHS = (64, 32, 16, 8)
_LEAST_WINDOWS = 30
_BANDS = 4
_POORLY_KEPT = 0.25
_WEIGHT = 0.1


def run(context: StudyContext) -> Finding:
    rows = _windows(context.held.lengths)
    if rows is None:
        return Finding.inconclusive(
            f"Fewer than {_LEAST_WINDOWS} runs of {_LENGTHS[-1]} events were sampled.",
            "This study needs longer histories.",
        )
    keys = torch.rand(rows.shape, generator=torch.Generator().manual_seed(context.seed))
    shuffled, figures, control = rows.gather(1, keys.argsort(1)), {}, {}
    for layer in range(context.config.layers):
        full, ours = (
            trace[layer, "attended"].chunk(context.config.heads, 1)
            for trace in (context.held, context.compressed_held)
        )
        for head, (exact, restored) in enumerate(zip(full, ours, strict=True)):
            name, error = f"layer {layer + 1} head {head + 1}", restored - exact
            energy = band_energy(exact[rows])
            figures[name] = {
                "error": (band_energy(error[rows]) / energy).tolist(),
                "energy_share": (energy / energy.sum()).tolist(),
            }
            control[name] = {
                "shuffled_error": (band_energy(error[shuffled]) / band_energy(exact[shuffled])).tolist()
            }
    errors = {name: found["error"] for name, found in figures.items()}
    poor = [name for name, error in errors.items() if error[-1] > max(_POORLY_KEPT, 1.5 * error[0])]
    return Finding(
        (
            f"Over runs of {rows.shape[1]} events, compression's error is "
            f"{spread(error[0] for error in errors.values())} of the attention output's energy in the "
            f"slowest band and {spread(error[-1] for error in errors.values())} in the fastest.",
            "With events shuffled (dashed) the bands are alike, so a rising line means that quick changes "
            "suffer most.",
        ),
        {"window": rows.shape[1], "heads": figures},
        control,
        Lines(
            "band, from slowest to fastest",
            "error over energy",
            {name: (range(1, _BANDS + 1), error) for name, error in errors.items()},
            {name: (range(1, _BANDS + 1), found["shuffled_error"]) for name, found in control.items()},
        ),
        Setting(
            f"Distil with a loss on quick changes, which are poorly kept in {listed(poor)}.",
            context.plan.with_settings({"methods.high_band": _WEIGHT}),
        )
        if poor
        else NoChange("No band needs protecting."),
    )


def band_energy(windows: Tensor) -> NDArray[np.float64]:
    """[windows, events, width] as the energy in four equal bands of the cosine transform along events.

    A window's mean is left out: it is the user's lasting taste, and would swamp the slowest band.
    """
    windows = windows - windows.mean(1, keepdim=True)
    energy = np.square(dct(windows.numpy(), axis=1, norm="ortho")).sum((0, 2), dtype=np.float64)
    return energy.reshape(_BANDS, -1).sum(1) + TINY


def _windows(lengths: Tensor) -> Tensor | None:
    """[windows, events] rows: each user's newest events, in the longest runs of which there are enough."""
    for length in _LENGTHS:
        counts = lengths // length
        if counts.sum() >= _LEAST_WINDOWS:
            back = torch.cat([torch.arange(1, count + 1) for count in counts.tolist()])
            return (lengths.cumsum(0).repeat_interleave(counts) - back * length)[:, None] + torch.arange(
                length
            )
    return None
