"""Measures the chosen cells, and reports on all that the work folder holds."""

import io
import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from ckv_models.errors import InputError
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.experiment import Experiment
from ckv_offline.research.quality.cells import Cell, Results, Suite

log = logging.getLogger(__name__)


def choose_cells(suites: Sequence[Suite], patterns: Sequence[str]) -> list[Cell]:
    """In the order of the shell-style `patterns`. With none, every cell."""
    chosen: dict[str, Cell] = {}
    for pattern in patterns or ["*"]:
        found = {c.name: c for suite in suites for c in suite.cells if fnmatchcase(c.name, pattern)}
        if not found:
            raise InputError(f"no cell's name matches {pattern!r}; --list shows them")
        chosen |= found
    return list(chosen.values())


class QualityBenchmark(Experiment):
    name = "quality"

    def __init__(self, suites: Sequence[Suite], out: Path, docs: Path | None = None) -> None:
        super().__init__(out, docs)
        self._suites, self._names = suites, [cell.name for suite in suites for cell in suite.cells]

    def run(self, cells: Sequence[Cell], artifacts: ArtifactCache) -> Results:
        """Skips the data sets that are absent, unless all are."""
        wanted = {cell.data for cell in cells}
        absent = {name for name in wanted if not (artifacts.data / name).is_dir()}
        if absent:
            message = f"{artifacts.data} has no folder named {' or '.join(sorted(absent))}"
            if absent == wanted:
                raise InputError(message)
            log.warning(f"warning: {message}, so those cells are skipped")
        self.measure(
            {cell.name: partial(cell.measure, artifacts) for cell in cells if cell.data not in absent}
        )
        return self.gather(self._names)

    def merge(self, published: Results, results: Results) -> Results:
        known = published | results
        return {name: known[name] for name in self._names if name in known}

    def tables(self, results: Results) -> dict[str, str]:
        return {
            name: draw(_own(suite, results)) for suite in self._suites for name, draw in suite.tables.items()
        }

    def plot(self, results: Results) -> bytes | None:
        if not (suites := [suite for suite in self._suites if suite.plot]):
            return None
        figure = Figure(figsize=(9, 4.5 * len(suites)), layout="constrained")
        for suite, axes in zip(suites, figure.subplots(len(suites), squeeze=False)[:, 0], strict=True):
            axes.set(xscale="log", xlim=(0.25, 150), xlabel="code bytes, in percent of fp16 K and V")
            axes.set_xticks([0.4, 0.8, 2, 5, 10, 25, 50, 100])
            axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.set_title(suite.task.replace("-", " ").capitalize())
            axes.grid(color="#e4e4e4")
            if suite.plot and (own := _own(suite, results)):
                suite.plot(axes, own)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=110)
        return image.getvalue()


def _own(suite: Suite, results: Results) -> Results:
    return {cell.name: results[cell.name] for cell in suite.cells if cell.name in results}
