"""What a task gives the benchmark: cells to measure, and a way to show their results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes

from ckv_offline.research.artifacts import ArtifactCache

Result = dict[str, Any]
Results = dict[str, Result]  # By the cell's name. A cell that has not been measured is absent.


@dataclass(frozen=True)
class Cell:
    """`measure` runs every time, so it leaves what is slow to the artifact cache."""

    name: str  # Such as `next-item/ml-1m/sasrec/collective`. The second part is the data set's folder.
    measure: Callable[[ArtifactCache], Result]

    @property
    def data(self) -> str:
        return self.name.split("/")[1]


@dataclass(frozen=True)
class Suite:
    task: str  # The first part of its cells' names.
    cells: Sequence[Cell]
    tables: Mapping[str, Callable[[Results], str]]  # Markdown, by the name of its marker on the page.
    plot: Callable[[Axes, Results], None] | None  # Quality against code bytes, in percent of fp16 K and V.
