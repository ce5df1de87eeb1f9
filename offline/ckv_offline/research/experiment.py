"""A resumable set of measurements, and its report: JSON, Markdown tables and perhaps a plot."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from ckv_models.errors import InputError
from ckv_offline.research.artifacts import write_whole
from ckv_offline.research.markdown import MARKED, filled

log = logging.getLogger(__name__)

Results = dict[str, Any]


class Experiment(ABC):
    """A measurement runs every time, so it leaves what is slow to an `ArtifactCache`."""

    name: ClassVar[str]  # Of its files in `out`, and the start of its pages' names under `docs`.

    def __init__(self, out: Path, docs: Path | None = None) -> None:
        """Finds now what would otherwise fail only after the runs."""
        self.out, self._docs = out, docs
        pages = sorted(docs.rglob(f"{self.name}*.md")) if docs else []
        self._pages = [page for page in pages if MARKED.search(page.read_text("utf-8"))]
        if docs and not self._pages:
            raise InputError(f"{docs} holds no {self.name}.md with a marked table to fill in")

    @abstractmethod
    def tables(self, results: Results) -> dict[str, str]:
        """Markdown, by the name of its marker on the page."""

    def plot(self, results: Results) -> bytes | None:
        return None

    def merge(self, published: Results, results: Results) -> Results:
        """What was not measured again keeps its figures."""
        return published | results

    def measure(self, cells: Mapping[str, Callable[[], object]]) -> None:
        for name, measure in cells.items():
            log.info(f"{self.name}: {name}")
            write_whole(self._cell(name), json.dumps(measure(), allow_nan=False).encode())

    def gather(self, names: Iterable[str]) -> Results:
        """Those of the cells that this run or an earlier one has measured."""
        return {name: json.loads(path.read_bytes()) for name in names if (path := self._cell(name)).exists()}

    def report(self, results: Results, stored: Results | None = None) -> str:
        """Writes the report, fills in the page, and returns the Markdown. The JSON has `stored`, if given."""
        tables = self.tables(results)
        text = "\n\n".join(
            body if len(tables) == 1 else f"## {name}\n\n{body}" for name, body in tables.items()
        )
        shown = f"\n![Plot]({self.name}.png)\n" if self._write_plot(results, self.out) else ""
        write_whole(self.out / f"{self.name}.json", _json(stored or results))
        write_whole(self.out / f"{self.name}.md", f"{text}\n{shown}".encode())
        if self._docs:
            self._publish(results, self._docs)
        return text

    def _publish(self, results: Results, docs: Path) -> None:
        kept = docs / "benchmarks" / f"{self.name}.json"
        results = self.merge(json.loads(kept.read_bytes()) if kept.exists() else {}, results)
        tables = self.tables(results)

        write_whole(kept, _json(results))
        for page in self._pages:
            write_whole(page, filled(page.read_text("utf-8"), tables.get).encode())
        self._write_plot(results, self._pages[0].parent)

    def _write_plot(self, results: Results, folder: Path) -> bool:
        if image := self.plot(results):
            write_whole(folder / f"{self.name}.png", image)
        return bool(image)

    def _cell(self, name: str) -> Path:
        return self.out / "cells" / f"{name}.json"


@contextmanager
def file_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot use {error.filename}: {error.strerror}") from error


def _json(results: Results) -> bytes:
    """One entry to a line."""
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()
