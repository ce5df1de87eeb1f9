"""Measures the chosen cells, and reports on all that the work folder holds."""

import json
import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ckv_models.errors import InputError
from ckv_offline.research.artifacts import ArtifactCache, write_whole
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


def measure(cells: Sequence[Cell], artifacts: ArtifactCache) -> None:
    """Skips the data sets that are absent, unless all are."""
    wanted = {cell.data for cell in cells}
    absent = {name for name in wanted if not (artifacts.data / name).is_dir()}
    if absent:
        message = f"{artifacts.data} has no folder named {' or '.join(sorted(absent))}"
        if absent == wanted:
            raise InputError(message)
        log.warning(f"warning: {message}, so those cells are skipped")
    for cell in cells:
        if cell.data not in absent:
            log.info(f"quality: {cell.name}")
            result = json.dumps(cell.measure(artifacts), allow_nan=False)
            write_whole(artifacts.out / "cells" / f"{cell.name}.json", result.encode())


def gather(suites: Sequence[Suite], artifacts: ArtifactCache) -> Results:
    paths = {c.name: artifacts.out / "cells" / f"{c.name}.json" for suite in suites for c in suite.cells}
    return {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}
