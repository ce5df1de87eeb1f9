"""Synthetic users against independent columns. Both are made from half of the users."""

from collections.abc import Iterator

import numpy as np

from ckv_loadtest import synthesis
from ckv_models.bundle import Bundle
from ckv_offline.data.histories import Histories
from ckv_offline.metrics.seeds import SEEDS, Figures, SeededRow

_USERS = 10_000


def synthesize(_: Bundle, log: Histories) -> Iterator[SeededRow]:
    """The aim is what a server feels: the mean history of a request, among the other half."""
    errors: list[list[float]] = []
    for rng in map(np.random.default_rng, SEEDS):
        known, held = np.array_split(rng.permutation(synthesis.user_table(log)), 2)
        ours = synthesis.synthesize(known, _USERS, rng)
        real, *made = (np.average(t[:, 0], weights=t[:, 1]) for t in (held, ours, rng.permuted(ours, axis=0)))
        errors.append([float(abs(each / real - 1)) for each in made])
    dependent, independent = zip(*errors, strict=True)
    aim = Figures("error in a request's mean history", dependent, independent, lower_is_better=True)
    yield SeededRow("`--synthesize`", "independent columns", "held-out users", aim)
