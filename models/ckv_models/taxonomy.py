"""Placing an item by its category paths: tags such as `home/kitchen/knives` or `Home > Kitchen`."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from torch import Tensor


def path_keys(tag: str) -> list[int]:
    """A hash of each category from the root down, which float32 holds exactly."""
    levels = (f"/{level}" for part in re.split("[/>]", tag) if (level := part.strip()))
    return [zlib.crc32(path.encode()) % (1 << 24) for path in accumulate(levels)]


@dataclass(frozen=True)
class Taxonomy:
    nodes: Tensor  # [categories]: their keys.
    points: Tensor  # [categories, dimensions], in the Poincaré ball.

    def place(self, tags: Iterable[str]) -> Tensor:
        """The mean over its paths of the deepest category that training saw. The origin, if there is none."""
        known = ([self._rows[key] for key in path_keys(tag) if key in self._rows] for tag in tags)
        deepest = sorted({rows[-1] for rows in known if rows})
        return self.points[deepest].sum(0) / max(len(deepest), 1)

    def tensors(self) -> dict[str, Tensor]:
        return {"nodes": self.nodes, "points": self.points}

    @cached_property
    def _rows(self) -> dict[int, int]:
        return {key: row for row, key in enumerate(self.nodes.long().tolist())}
