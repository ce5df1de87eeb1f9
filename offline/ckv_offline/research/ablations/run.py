"""Runs the ablations, and writes what they found."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ckv_models.bundle import MANIFEST, Bundle
from ckv_models.errors import InputError
from ckv_offline.metrics.seeds import SeededRow
from ckv_offline.research.ablations import categories, distilling, probes, retraining, spending
from ckv_offline.research.ablations.context import AblationContext
from ckv_offline.research.ablations.row import Row
from ckv_offline.research.ablations.table import draw
from ckv_offline.research.experiment import Experiment, Results

FORMAT_VERSION = 1
Ablation = Callable[[AblationContext], Iterator[Row | SeededRow]]
ABLATIONS: dict[str, Ablation] = {
    "noise": distilling.noise,
    "structure": distilling.structure,
    "bottleneck": distilling.bottleneck,
    "popularity": distilling.popularity,
    "users": distilling.users,
    "hard-events": spending.hard_events,
    "sinks": spending.sinks,
    "private-dropout": distilling.private_dropout,
    "category-dropout": categories.category_dropout,
    "private-clip": distilling.private_clip,
    "automata": probes.automata,
    "lookalikes": probes.lookalikes,
    "rare-signals": probes.rare_signals,
    "pool-merging": probes.pool_merging,
    "taxonomy": retraining.taxonomy,
    "augment": retraining.augment,
}


class Ablations(Experiment):
    """Its results are by data set."""

    name = "methods"

    def __init__(
        self, full: Bundle, only: Collection[str], out: Path, docs: Path | None, more: dict[str, Ablation]
    ) -> None:
        """`more` are those that need the server, which offline code may not import."""
        self._all = ABLATIONS | more
        if unknown := set(only) - self._all.keys():
            raise InputError(
                f"there is no ablation called {min(unknown)!r}; choose from {', '.join(self._all)}"
            )
        if full.config.codes is not None:
            raise InputError("this bundle is already compressed; give one trained with --kv full")
        if (out / MANIFEST).exists():
            raise InputError(f"{out} holds a model bundle; choose another --out")
        super().__init__(out, docs)
        self._chosen = [name for name in self._all if not only or name in only]
        out.mkdir(parents=True, exist_ok=True)

    def run(self, context: AblationContext, test: bool) -> Results:
        """One data set's results. Without `test`, no test figure is in them."""

        def rows(name: str) -> list[dict[str, Any]]:
            added = {"model_version": context.full.version} | ({} if test else {"test": None})
            return [asdict(row) | added for row in self._all[name](context)]

        self.measure({name: partial(rows, name) for name in self._chosen})
        return {
            "format_version": FORMAT_VERSION,
            "model_version": context.full.version,
            "validation_cases": len(context.cases["validation"]),
            "distill_epochs": context.settings.distill_epochs,
            "contests": self.gather(self._chosen),
        }

    def merge(self, published: Results, results: Results) -> Results:
        for data, found in results.items():
            earlier: Results = published.get(data) or found
            # The keys beside `contests` describe the one-seed rows. Each of the others names its own model.
            seeded = all("setup" in row for rows in found["contests"].values() for row in rows)
            published[data] = (earlier if seeded else found) | {
                "contests": earlier["contests"] | found["contests"]
            }
        return published

    def tables(self, results: Results) -> dict[str, str]:
        return draw(results, ABLATIONS)
